"""Hands a dataset to transformers' `Trainer` or to one of TRL's trainers, or checks a trainer that is built."""

import functools
from dataclasses import dataclass
from typing import Any

import varprep
from varprep.errors import UsageError
from varprep.integrations.trainer import (
    arguments,
    checks,
    evaluation,
    forms,
    guards,
    leaks,
    loss,
    running,
    saving,
    tokenizer,
)
from varprep.integrations.trainer.datasets import LazyRows
from varprep.model.manifest import VALIDATION, Manifest
from varprep.pipeline.dataset import DatasetLike
from varprep.store.reader import Reader
from varprep.targets import advice


def trainer_inputs(
    dataset: DatasetLike, model: Any, args: Any = None, *, new_tokenizer: bool = False
) -> dict[str, Any]:
    """The keyword arguments with which a trainer follows a dataset's plan, on however many ranks are running.

    `args` is the trainer's own config, such as `TrainingArguments` or `SFTConfig`; the result holds a completed copy.
    `new_tokenizer=True` says that the model is meant to learn other ids than its own tokenizer's.
    Raises `VarprepError`, with the remedy, if a setting contradicts the plan or the model would train wrongly. What
    only the trainer knows is checked when that is built.
    """
    rows = varprep.open(dataset)
    manifest = rows._manifest
    _check_rows(manifest)
    if isinstance(model, str):
        raise UsageError(f"{model!r} is a name, and the model itself is tested for leaks. Load it, and pass that.")
    args = arguments.defaults(manifest, model) if args is None else args
    arguments.check_method(manifest, args)
    used = tokenizer.DatasetTokenizer.of(rows)
    own_vocabulary = checks.check_model(model, args, manifest, used.tokenizer, new_tokenizer=new_tokenizer)

    inputs = {"model": model, "args": arguments.planned(args, manifest, model), "train_dataset": LazyRows.of(rows)}
    if advice.has_validation(manifest):
        inputs["eval_dataset"] = LazyRows.of(varprep.open(dataset, VALIDATION))
    if arguments.method_of(args):
        inputs["processing_class"] = used.tokenizer
    collator = weighted = None
    if advice.rows_of(manifest).loss_weights:
        loss.check_weights_apply(args)
        inputs["compute_loss_func"] = weighted = loss.WeightedLoss()
    if manifest.sides_in_row > 1 or not manifest.is_preference:  # TRL pads preference data for itself
        inputs["data_collator"] = collator = forms.Collator(manifest)
        collator.fit_if_ready(model, args)
    handoff = _Handoff(rows, arguments.given_layout(args), used, own_vocabulary, new_tokenizer, collator, weighted)
    return inputs | {"callbacks": [running.WhenBuilt(handoff.finish)]}


@dataclass(frozen=True)
class _Handoff:
    """The part of `trainer_inputs` that needs the trainer: for its ranks, and for the model as it has wrapped it."""

    rows: Reader
    given_layout: dict[str, int]
    used: tokenizer.DatasetTokenizer
    own_vocabulary: dict[int, str] | None
    new_tokenizer: bool
    collator: forms.Collator | None
    weighted: loss.WeightedLoss | None

    def finish(self, trainer: Any) -> None:
        manifest, ranks = self.rows._manifest, running.data_parallel_ranks(trainer)
        arguments.follow_ranks(trainer, self.given_layout, manifest, ranks)
        if self.own_vocabulary:
            used = tokenizer.vocabulary(self.used.tokenizer)
            tokenizer.check_new_tokens_train(trainer.model, self.own_vocabulary, used)
        if collator := self.collator:
            collator.fit_if_ready(trainer.model, trainer.args)
            trainer.add_callback(running.WhenTrainingBegins(lambda: collator.fit(trainer.model, trainer.args)))
        if self.weighted:
            self.weighted.attach(trainer)
        loss.keep_float32(trainer, manifest)
        loss.average_by_step(trainer, manifest)
        evaluation.average_by_token(trainer, manifest)
        saving.complete(trainer, self.used, new_tokenizer=self.new_tokenizer)
        guards.add(trainer, self.rows)


def check_trainer(trainer: Any, dataset: DatasetLike, *, new_tokenizer: bool = False) -> None:
    """Raise `VarprepError`, with the setting to change, if this trainer would not train the dataset as planned.

    Call it on every rank. It compares the trainer's steps and its loader's first batches with the plan, and tests the
    model for leaks with the trainer's collator. It changes neither the model nor the random state. From then on the
    trainer checks its first step, and resumes only a checkpoint of the same steps.
    """
    rows, model, args = varprep.open(dataset), trainer.model, trainer.args
    manifest = rows._manifest
    _check_rows(manifest, other_targets=("axolotl", "llama-factory"))  # which have the columns of hf
    checks.check_tokenizers(trainer, tokenizer.DatasetTokenizer.of(rows).tokenizer, manifest, new_tokenizer)
    ranks = running.data_parallel_ranks(trainer)
    with leaks.undisturbed(model):
        loader = trainer.get_train_dataloader()
        checks.check_steps(trainer, loader, rows, ranks)
    check = functools.partial(_check_running, trainer, loader, rows, ranks)
    if forms.is_ready(model, args):
        check()
    else:
        trainer.add_callback(running.WhenTrainingBegins(check))
    guards.add(trainer, rows)


def _check_running(trainer: Any, loader: Any, rows: Reader, ranks: int) -> None:
    manifest, model, args = rows._manifest, trainer.model, trainer.args
    with leaks.undisturbed(model):
        checks.check_batches(trainer, loader, rows, ranks)
        if manifest.sides_in_row > 1 or not manifest.is_preference:  # or else each answer has a row to itself
            batch, piece = checks.made_up_batch(trainer, loader, manifest)
            checks.check_leaks(model, args, batch, piece, manifest)
            if advice.rows_of(manifest).loss_weights:
                loss.check_weights_apply(args)
                checks.check_weights(trainer, batch)


def _check_rows(manifest: Manifest, other_targets: tuple[str, ...] = ()) -> None:
    if manifest.rows is None:
        raise UsageError("these are examples, and a trainer takes rows. Run `varprep pack` or `varprep pad` on them.")
    if not advice.takes_one_call(manifest) and (manifest.is_preference or manifest.rows.target not in other_targets):
        raise UsageError(
            f"these rows are for the target {manifest.rows.target}. "
            f"Make them with --target {'trl' if manifest.is_preference else 'hf'}."
        )

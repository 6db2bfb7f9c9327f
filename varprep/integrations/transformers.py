"""Hands a dataset to transformers' `Trainer` or to one of TRL's trainers, or checks a trainer that is built."""

import dataclasses
import functools
from typing import Any

import numpy as np

from varprep import reader
from varprep.errors import UsageError
from varprep.integrations.trainer import arguments, checks, forms, leaks, loss
from varprep.integrations.trainer.datasets import LazyRows, tokenizer_of
from varprep.model.manifest import VALIDATION, Manifest
from varprep.pipeline.dataset import DatasetLike
from varprep.targets import advice
from varprep.targets.carried import LOSS_WEIGHTS


def trainer_inputs(dataset: DatasetLike, model: Any, args: Any = None) -> dict[str, Any]:
    """The keyword arguments with which a trainer follows a dataset's plan, on however many ranks are running.

    `args` is the trainer's own config, such as `TrainingArguments` or `SFTConfig`; the result holds a completed copy.
    Raises `VarprepError`, with the remedy, if a setting contradicts the plan or the model would train wrongly.
    """
    rows = reader.open(dataset)
    manifest = rows._manifest
    _check_rows(manifest)
    if isinstance(model, str):
        raise UsageError(f"{model!r} is a name, and the model itself is tested for leaks. Load it, and pass that.")
    args = arguments.defaults(manifest, model) if args is None else args
    arguments.check_method(manifest, args)
    checks.check_model(model, args, manifest)
    ranks = arguments.data_parallel_ranks(args, model)
    args = arguments.planned(args, manifest, ranks)

    step_rows = arguments.step_rows(manifest) if manifest.run else None
    inputs = {"model": model, "args": args, "train_dataset": LazyRows.of(rows, step_rows)}
    if advice.has_validation(manifest):
        inputs["eval_dataset"] = _evaluation(reader.open(dataset, VALIDATION), args)
    if arguments.method_of(args):
        inputs["processing_class"] = tokenizer_of(dataset, manifest)
    callbacks = []
    if not manifest.is_preference and (step_loss := _step_loss(manifest, model, args, ranks)):
        inputs["compute_loss_func"] = step_loss
        callbacks.append(step_loss)
    if advice.rows_of(manifest).packed:
        inputs["data_collator"] = collator = forms.Collator(manifest)
        callbacks += forms.when_ready(model, args, collator.fit)
    elif not manifest.is_preference:  # TRL pads preference data for itself
        inputs["data_collator"] = forms.Form()
    return inputs | ({"callbacks": callbacks} if callbacks else {})


def check_trainer(trainer: Any, dataset: DatasetLike) -> None:
    """Raise `VarprepError`, with the setting to change, if this trainer would not train the dataset as planned.

    Call it on every rank. It compares the trainer's steps and its loader's first batches with the plan, and tests the
    model for leaks with the trainer's collator. It changes neither the model nor the random state.
    """
    rows, model, args = reader.open(dataset), trainer.model, trainer.args
    manifest = rows._manifest
    _check_rows(manifest, other_targets=("axolotl", "llama-factory"))  # which have the columns of hf
    checks.check_model(model, args, manifest)
    ranks = arguments.data_parallel_ranks(args, model)
    with leaks.undisturbed(model):
        loader = trainer.get_train_dataloader()
        checks.check_steps(trainer, loader, rows, ranks)
    for callback in forms.when_ready(model, args, functools.partial(_check_running, trainer, loader, rows, ranks)):
        trainer.add_callback(callback)


def _check_running(trainer: Any, loader: Any, rows: reader.Reader, ranks: int, model: Any, args: Any) -> None:
    manifest = rows._manifest
    with leaks.undisturbed(model):
        checks.check_batches(trainer, loader, rows, ranks)
        if manifest.packs_pairs or not manifest.is_preference:  # or else each answer has a row to itself
            batch, piece = checks.made_up_batch(trainer, loader, manifest)
            checks.check_leaks(model, args, batch, piece, manifest)
            if advice.rows_of(manifest).loss_weights:
                checks.check_weights(trainer, batch)


def _check_rows(manifest: Manifest, other_targets: tuple[str, ...] = ()) -> None:
    if manifest.rows is None:
        raise UsageError("these are examples, and a trainer takes rows. Run `varprep pack` or `varprep pad` on them.")
    if not advice.takes_one_call(manifest) and (manifest.is_preference or manifest.rows.target not in other_targets):
        raise UsageError(
            f"these rows are for the target {manifest.rows.target}. "
            f"Make them with --target {'trl' if manifest.is_preference else 'hf'}."
        )


def _evaluation(rows: reader.Reader, args: Any) -> Any:
    """The validation rows. With source ids they go by source, and a trainer reports each `eval_NAME_loss`."""
    manifest = rows._manifest
    if not advice.rows_of(manifest).source_ids or len(manifest.sources) == 1:
        return LazyRows.of(rows)
    named = {}
    if args.metric_for_best_model in ("loss", "eval_loss"):  # which the trainer would no longer report
        named["all"], args.metric_for_best_model = LazyRows.of(rows), "eval_all_loss"
    sources = rows._provenance.row_sources()
    for number in sorted(set(() if sources is None else sources.tolist())):
        chosen = reader.Reader(dataclasses.replace(rows._facts, chosen=np.flatnonzero(sources == number)))
        name = manifest.sources[number].name
        named[f"{name}_{number}" if name in named else name] = LazyRows.of(chosen)
    return named


def _step_loss(manifest: Manifest, model: Any, args: Any, ranks: int) -> loss.StepLoss | None:
    """Our loss function, where the trainer's own would not give a step its loss."""
    other = loss.other_loss(args)
    if not advice.rows_of(manifest).loss_weights:
        is_right = loss.averages_by_step(model) or ranks * args.gradient_accumulation_steps == 1
        return None if is_right or other else loss.StepLoss(is_weighted=False)
    if other:
        raise UsageError(f"{other}={getattr(args, other)!r} would ignore the rows' {LOSS_WEIGHTS}. Leave it out.")
    if not manifest.run:
        raise UsageError(
            f"{LOSS_WEIGHTS} are divided by their sum over a step, and these rows have no steps yet. "
            "Plan them with `varprep repeat-epochs`."
        )
    return loss.StepLoss(is_weighted=True)

"""Hands a dataset to transformers' `Trainer` or to one of TRL's trainers, or checks a trainer that is built."""

from typing import Any

import varprep
from varprep.errors import UsageError
from varprep.integrations.images.pixels import Pixels
from varprep.integrations.trainer import arguments, hooks, model_checks, run_guard, step_loss, trainer_checks
from varprep.integrations.trainer.dataset_tokenizer import DatasetTokenizer
from varprep.integrations.trainer.handoff import HANDOFFS, Handoff
from varprep.integrations.trainer.input_formats import collator_for
from varprep.integrations.trainer.lazy_dataset import LazyDataset
from varprep.model.manifest import VALIDATION, Manifest, RowsManifest
from varprep.pipeline.dataset import DatasetLike
from varprep.targets import TARGETS, advice


def trainer_inputs(
    dataset: DatasetLike, model: Any, args: Any = None, *, new_tokenizer: bool = False
) -> dict[str, Any]:
    """The keyword arguments with which a trainer follows a dataset's plan, on however many ranks are running.

    `args` is the trainer's own config, such as `TrainingArguments` or `SFTConfig`; the result holds a completed copy.
    `new_tokenizer=True` says that the model is meant to learn other ids than its own tokenizer's.
    Raises `VarprepError`, with the remedy, if a setting contradicts the plan or the model would train wrongly. What
    only the trainer knows is checked when that is built.
    """
    reader = varprep.open(dataset)._for_pixels()
    manifest = _trainable_rows(reader._manifest)
    if isinstance(model, str):
        raise UsageError(f"{model!r} is a name, and the model itself is tested for leaks. Load it, and pass that.")
    args = arguments.defaults(manifest, model) if args is None else args
    arguments.check_method(manifest, args)
    pixels = Pixels.of(reader)
    tokenizer = DatasetTokenizer.of(reader, pixels)
    vocabulary = model_checks.check_model(model, args, manifest, tokenizer.tokenizer, new_tokenizer=new_tokenizer)
    if manifest.rows.loss_weights:
        step_loss.check_weights_apply(args)

    completed, rows = arguments.complete(args, manifest, model), LazyDataset.of(reader)
    inputs = {"model": model, "args": completed, "train_dataset": rows}
    if advice.has_validation(manifest):
        inputs["eval_dataset"] = LazyDataset.of(varprep.open(dataset, VALIDATION)._for_pixels())
    if arguments.method_of(args):
        inputs["processing_class"] = tokenizer.to_save(None)
    if collator := collator_for(manifest, pixels, args):
        inputs["data_collator"] = collator
        collator.fit_if_ready(model, args)
    sizes = arguments.given_sizes(args), arguments.batch_sizes(completed)
    handoff = Handoff(reader, manifest, *sizes, tokenizer, vocabulary, new_tokenizer, collator)
    hooks.when_built(handoff.finish, rows, completed)
    return inputs


def check_trainer(trainer: Any, dataset: DatasetLike, *, new_tokenizer: bool = False) -> None:
    """Raise `VarprepError`, with the setting to change, if this trainer would not train the dataset as planned.

    Call it on every rank. It compares the trainer's steps and its loader's first batches with the plan, and tests the
    model for leaks with the trainer's collator. It changes neither the model nor the random state. From then on the
    trainer checks its first step, and resumes only a checkpoint of the same steps. `new_tokenizer` is as for
    `trainer_inputs`, and a trainer from there has it already.
    """
    reader = varprep.open(dataset)._for_pixels()
    manifest = _trainable_rows(
        reader._manifest, other_targets=("axolotl", "llama-factory")
    )  # which have the columns of hf
    if trainer in HANDOFFS:
        new_tokenizer = new_tokenizer or HANDOFFS[trainer].new_tokenizer
    model, tokenizer = trainer.model, DatasetTokenizer.of(reader, Pixels.of(reader))
    if own := model_checks.check_model(model, trainer.args, manifest, tokenizer.tokenizer, new_tokenizer=new_tokenizer):
        model_checks.check_new_tokens_train(model, own, tokenizer.tokenizer)
    tokenizer.check_saved(trainer.processing_class)
    trainer_checks.check_steps(trainer, reader)
    trainer_checks.check_batches_and_loss(trainer, reader, manifest, tokenizer.pixels)
    run_guard.add(trainer, reader)


def _trainable_rows(manifest: Manifest, other_targets: tuple[str, ...] = ()) -> RowsManifest:
    if not isinstance(manifest, RowsManifest):
        raise UsageError("these are examples, and a trainer takes rows. Run `varprep pack` or `varprep pad` on them.")
    if not TARGETS["trl"].takes(manifest.example_kind):
        raise UsageError(
            f"this is for language models, not for {manifest.example_kind.noun}. Follow the dataset's card."
        )
    if not advice.takes_one_call(manifest) and (manifest.is_preference or manifest.rows.target not in other_targets):
        raise UsageError(
            f"these rows are for the target {manifest.rows.target}. "
            f"Make them with --target {'trl' if manifest.is_preference else 'hf'}."
        )
    return manifest

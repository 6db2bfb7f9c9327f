"""The part of `trainer_inputs` that needs the trainer: for its ranks, and for the model as it has wrapped it."""

import weakref
from collections.abc import Callable
from typing import Any

from varprep.base.frozen import frozen
from varprep.errors import UsageError
from varprep.integrations.torch.token_loss import unwrap_model
from varprep.integrations.trainer import (
    arguments,
    evaluation,
    hooks,
    model_checks,
    run_guard,
    saving,
    step_loss,
    trainer_checks,
)
from varprep.integrations.trainer.dataset_tokenizer import DatasetTokenizer
from varprep.integrations.trainer.input_formats import ModelCollator
from varprep.model.manifest import RowsManifest
from varprep.store.reader import Reader

HANDOFFS: "weakref.WeakKeyDictionary[Any, Handoff]" = weakref.WeakKeyDictionary()
"""That of each trainer which was built from `trainer_inputs`."""


@frozen
class Handoff:
    reader: Reader
    manifest: RowsManifest
    given_sizes: dict[str, int]
    """The batch sizes and the accumulation that the user set."""
    completed_sizes: dict[str, int]
    """All of them, as `trainer_inputs` returned them."""
    tokenizer: DatasetTokenizer
    model_vocabulary: dict[int, str] | None
    new_tokenizer: bool
    collator: ModelCollator | None

    def finish(self, trainer: Any) -> None:
        manifest = self.manifest
        self._check_class(trainer)
        set_since = dict(arguments.batch_sizes(trainer.args).items() - self.completed_sizes.items())
        arguments.follow_ranks(trainer, self.given_sizes | set_since, manifest, hooks.data_parallel_ranks(trainer))
        if self.model_vocabulary:
            model_checks.check_new_tokens_train(trainer.model, self.model_vocabulary, self.tokenizer.tokenizer)
        if collator := self.collator:
            collator.fit_if_ready(trainer.model, trainer.args)
            hooks.when_training_begins(trainer, lambda: collator.fit(trainer.model, trainer.args))
            if manifest.is_preference:
                _check_reference_before_use(trainer, collator)
            elif manifest.rows.packed or manifest.images:
                step_loss.require_inputs(trainer, manifest)
        if manifest.rows.loss_weights:
            step_loss.apply_weights(trainer)
        step_loss.keep_float32(trainer, manifest)
        step_loss.average_by_step(trainer, manifest)
        evaluation.average_by_token(trainer, manifest)
        saving.save_whole_models(trainer, self.tokenizer, new_tokenizer=self.new_tokenizer)
        run_guard.add(trainer, self.reader)

        def train(original: Callable[..., Any], *given: Any, **options: Any) -> Any:
            self._check_changes(trainer)
            return original(*given, **options)

        hooks.wrap(trainer, "train", train)
        HANDOFFS[trainer] = self

    def _check_class(self, trainer: Any) -> None:
        """Any other trainer would fail on preference data, or train the next token of both answers."""
        manifest, method = self.manifest, arguments.method_of(trainer.args)
        arguments.check_method(manifest, trainer.args)
        if manifest.is_preference and getattr(trainer, "stored_rows_method", None) != method:
            raise UsageError(
                f"{type(trainer).__name__} can't train {manifest.example_kind.noun} with a {method}Config. "
                f"Use varprep.integrations.trl.{method}Trainer."
            )

    def _check_changes(self, trainer: Any) -> None:
        """What the user has changed since `trainer_inputs` gets the tests of `check_trainer`."""
        manifest = self.manifest
        arguments.check_unchanged(trainer, manifest)
        saving.use_dataset_tokenizer(trainer, self.tokenizer)
        collator = getattr(trainer.data_collator, "inner", trainer.data_collator)
        has_own_collator = self.collator is not None and collator is not self.collator
        has_own_loss = manifest.rows.loss_weights and not step_loss.is_known_to_apply_weights(trainer)
        if has_own_collator or has_own_loss:
            trainer_checks.check_batches_and_loss(trainer, self.reader, manifest, self.tokenizer.pixels)


def _check_reference_before_use(trainer: Any, collator: ModelCollator) -> None:
    """TRL prepares its reference model last, so that is ready only when a loss is asked for."""

    def compute_loss(original: Callable[..., Any], *given: Any, **options: Any) -> Any:
        collator.check_reference(unwrap_model(trainer.ref_model), trainer.args)
        return original(*given, **options)

    hooks.wrap(trainer, "compute_loss", compute_loss)

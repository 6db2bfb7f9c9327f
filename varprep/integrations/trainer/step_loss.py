"""A step's loss is one mean over all its micro-batches and ranks: of trained tokens, by their weights, or of pairs."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from varprep.base.arrays import IGNORE
from varprep.errors import UsageError
from varprep.integrations.torch.token_loss import router_factor_of, weighted_token_loss
from varprep.integrations.trainer import arguments, hooks, packed_pairs
from varprep.model.manifest import Manifest, RowsManifest
from varprep.targets.extra_columns import LOSS_WEIGHTS

_PLAIN_LOSS = {"label_smoothing_factor": 0.0, "loss_type": "nll", "use_liger_kernel": False}
_BOUNDARIES = ("position_ids", "attention_mask", "cu_seq_lens_q", "seq_idx")
"""The inputs by which a model may know the examples of a packed row."""
_OF_IMAGES = ("pixel_values", "token_type_ids", "mm_token_type_ids")
"""The inputs for images without which a model still runs."""


def weight_of(batch: Mapping[str, Any], manifest: Manifest) -> torch.Tensor:
    """What the loss of this batch is a mean over: the number of its trained tokens or examples, or their weight."""
    ids = batch["input_ids"]
    if manifest.is_preference:
        count = packed_pairs.count(batch) if manifest.sides_in_row > 1 else len(ids) // len(manifest.example_kind.sides)
        return torch.tensor(float(count), device=ids.device)
    if LOSS_WEIGHTS in batch:
        return batch[LOSS_WEIGHTS].sum()
    labels = batch["shift_labels"] if "shift_labels" in batch else batch["labels"][:, 1:]
    return (labels != IGNORE).sum().float()


def average_by_step(trainer: Any, manifest: RowsManifest) -> None:
    step = _StepMean(trainer, manifest)
    for name in ("get_batch_samples", "training_step", "compute_loss"):
        hooks.wrap(trainer, name, getattr(step, name))


class _StepMean:
    """A trainer that counts a step's tokens divides by that count. Otherwise it averages the micro-batches' means, as
    for Qwen-VL, Ulysses and DPO. Then each mean is scaled here by its micro-batch's share of the step."""

    def __init__(self, trainer: Any, manifest: RowsManifest) -> None:
        self._trainer, self._manifest = trainer, manifest
        self._factors: list[torch.Tensor] = []
        self._factor: torch.Tensor | None = None

    def get_batch_samples(self, original: Callable[..., Any], *given: Any) -> Any:
        batches, count = original(*given)
        self._factors = []
        if batches and LOSS_WEIGHTS in batches[0]:
            count = self._weights(batches).sum() / self._processes_per_rank()
        elif batches and (count is None or self._manifest.sides_in_row > 1):
            weights = self._weights(batches)
            own = weights[self._trainer.args.process_index // self._processes_per_rank()]
            self._factors = list(own / weights.mean().clamp(min=torch.finfo().tiny))
        return batches, count

    def training_step(self, original: Callable[..., Any], *given: Any, **options: Any) -> Any:
        self._factor = self._factors.pop(0) if self._factors else None
        try:
            return original(*given, **options)
        finally:
            self._factor = None

    def compute_loss(self, original: Callable[..., Any], *given: Any, **options: Any) -> Any:
        loss = original(*given, **options)
        return loss if self._factor is None else loss * self._factor.to(loss.device)

    def _processes_per_rank(self) -> int:
        return int(self._trainer.args.world_size) // hooks.data_parallel_ranks(self._trainer)

    def _weights(self, batches: list[Mapping[str, Any]]) -> torch.Tensor:
        """For each data-parallel rank, the weight of each of its micro-batches, summed over the rank's processes."""
        own = torch.stack([weight_of(batch, self._manifest) for batch in batches]).to(self._trainer.args.device)
        return self._trainer.accelerator.gather(own).view(-1, self._processes_per_rank(), len(batches)).sum(1)


def check_weights_apply(args: Any) -> None:
    for name, plain in _PLAIN_LOSS.items():
        if getattr(args, name, plain) != plain:
            raise UsageError(f"{name}={getattr(args, name)!r} would ignore the rows' {LOSS_WEIGHTS}. Leave it out.")
    if kind := arguments.sequence_parallelism(args):
        raise UsageError(
            f"with {kind}, the trainer would ignore the rows' {LOSS_WEIGHTS}. Train without it, or make rows that have "
            "no weights."
        )


def keep_float32(trainer: Any, manifest: RowsManifest) -> None:
    """DeepSpeed would cast weights and token columns to the model's 16 bits, as it does pixels or sound."""
    names = [column.name for column in manifest.token_columns]
    if manifest.rows.loss_weights:
        names.append(LOSS_WEIGHTS)

    def prepare_inputs(original: Callable[..., Any], inputs: Mapping[str, Any]) -> Any:
        return original(inputs) | {name: inputs[name].to(trainer.args.device) for name in names if name in inputs}

    if names:
        hooks.wrap(trainer, "_prepare_inputs", prepare_inputs)


def apply_weights(trainer: Any) -> None:
    if trainer.compute_loss_func is not None:
        raise UsageError(
            f"a compute_loss_func is not given the rows' {LOSS_WEIGHTS}, so it would ignore them. Leave it out, or "
            f"override `compute_loss` in a subclass, where they are inputs[{LOSS_WEIGHTS!r}]."
        )
    factor = getattr(trainer.args, "router_aux_loss_coef", None)
    trainer.compute_loss_func = loss = _WeightedLoss(router_factor_of(trainer.model) if factor is None else factor)
    hooks.wrap(trainer, "compute_loss", loss.compute_loss)
    trainer.model.register_forward_pre_hook(_drop_weights, with_kwargs=True)


def is_known_to_apply_weights(trainer: Any) -> bool:
    """False where the user has put a loss of their own in place of that of `apply_weights`."""
    return not _overrides_compute_loss(trainer) and isinstance(trainer.compute_loss_func, _WeightedLoss)


def _overrides_compute_loss(trainer: Any) -> bool:
    return type(trainer).compute_loss.__module__.partition(".")[0] not in ("transformers", "trl")


def require_inputs(trainer: Any, manifest: RowsManifest) -> None:
    """A subclass's `compute_loss` may pick the model's inputs by name, and so drop pixels or boundaries."""
    required, checked = _OF_IMAGES + (_BOUNDARIES if manifest.rows.packed else ()), set[str]()

    def compute_loss(original: Callable[..., Any], model: Any, inputs: Any, *given: Any, **options: Any) -> Any:
        needed, calls = [name for name in required if name in inputs], []
        if checked.issuperset(needed):
            return original(model, inputs, *given, **options)

        def watch(module: Any, positional: Any, named: Mapping[str, Any]) -> None:
            by_name = dict(zip(inspect.signature(module.forward).parameters, positional, strict=False)) | dict(named)
            calls.append([name for name in needed if by_name.get(name) is None])

        with trainer.model.register_forward_pre_hook(watch, with_kwargs=True):
            loss = original(model, inputs, *given, **options)
        if calls and all(calls):  # it may also run the model on something else
            raise UsageError(
                f"{type(trainer).__name__}.compute_loss doesn't give the model the batch's {calls[0][0]}, so the "
                "examples of a row would not be trained as if alone. Call `model(**inputs)`."
            )
        checked.update(needed)
        return loss

    if _overrides_compute_loss(trainer):
        hooks.wrap(trainer, "compute_loss", compute_loss)


class _WeightedLoss:
    """A trainer's `compute_loss_func`. Such a function is given only the labels, so this keeps the batch's weights."""

    def __init__(self, router_factor: float) -> None:
        self._weights, self._router_factor = torch.zeros(0), router_factor

    def compute_loss(self, original: Callable[..., Any], model: Any, inputs: Any, *given: Any, **options: Any) -> Any:
        if LOSS_WEIGHTS in inputs:
            self._weights = inputs[LOSS_WEIGHTS]
        elif model.training:
            raise UsageError(f"this batch has lost its {LOSS_WEIGHTS}. Keep the `train_dataset` of `trainer_inputs`.")
        else:  # an evaluation set of the user's own
            self._weights = inputs["labels"] != IGNORE
        return original(model, inputs, *given, **options)

    def __call__(self, outputs: Any, labels: torch.Tensor, num_items_in_batch: Any = None) -> torch.Tensor:
        """`num_items_in_batch` is the weight of the whole step."""
        total = self._weights[:, 1:].sum() if num_items_in_batch is None else num_items_in_batch
        return weighted_token_loss(outputs, labels, self._weights, total, self._router_factor)


def _drop_weights(model: Any, positional: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Some models take no input that they don't know."""
    return positional, {name: value for name, value in inputs.items() if name != LOSS_WEIGHTS}

"""A step's loss is one mean over all its micro-batches and ranks: of trained tokens, by their weights, or of pairs."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from varprep.base.arrays import IGNORE
from varprep.errors import UsageError
from varprep.integrations.trainer import arguments, pairs, running
from varprep.model.manifest import Manifest
from varprep.targets import advice
from varprep.targets.extra_columns import LOSS_WEIGHTS

_PLAIN_LOSS = {"label_smoothing_factor": 0.0, "loss_type": "nll", "use_liger_kernel": False}


def weight_of(batch: Mapping[str, Any], manifest: Manifest) -> torch.Tensor:
    """What the loss of this batch is a mean over: the number of its trained tokens or examples, or their weight."""
    ids = batch["input_ids"]
    if manifest.is_preference:
        count = pairs.count(batch) if manifest.sides_in_row > 1 else len(ids) // len(manifest.examples.sides)
        return torch.tensor(float(count), device=ids.device)
    if LOSS_WEIGHTS in batch:
        return batch[LOSS_WEIGHTS].sum()
    labels = batch["shift_labels"] if "shift_labels" in batch else batch["labels"][:, 1:]
    return (labels != IGNORE).sum().float()


def average_by_step(trainer: Any, manifest: Manifest) -> None:
    step = _StepMean(trainer, manifest)
    for name in ("get_batch_samples", "training_step", "compute_loss"):
        running.wrap(trainer, name, getattr(step, name))


class _StepMean:
    """A trainer that counts a step's tokens divides by that count. Otherwise it averages the micro-batches' means, as
    for Qwen-VL, Ulysses and DPO. Then each mean is scaled here by its micro-batch's share of the step."""

    def __init__(self, trainer: Any, manifest: Manifest) -> None:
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
        return int(self._trainer.args.world_size) // running.data_parallel_ranks(self._trainer)

    def _weights(self, batches: list[Mapping[str, Any]]) -> torch.Tensor:
        """For each data-parallel rank, the weight of each of its micro-batches, summed over the rank's processes."""
        own = torch.stack([weight_of(batch, self._manifest) for batch in batches]).to(self._trainer.args.device)
        return self._trainer.accelerator.gather(own).view(-1, self._processes_per_rank(), len(batches)).sum(1)


def check_weights_apply(args: Any) -> None:
    for name, plain in _PLAIN_LOSS.items():
        if getattr(args, name, plain) != plain:
            raise UsageError(f"{name}={getattr(args, name)!r} would ignore the rows' {LOSS_WEIGHTS}. Leave it out.")
    if kind := arguments.row_splitting(args):
        raise UsageError(
            f"with {kind}, the trainer would ignore the rows' {LOSS_WEIGHTS}. Train without it, or make rows that have "
            "no weights."
        )


def keep_float32(trainer: Any, manifest: Manifest) -> None:
    """DeepSpeed would cast weights and token columns to the model's 16 bits, as it does pixels or sound."""
    names = [column.name for column in manifest.token_columns]
    if advice.rows_of(manifest).loss_weights:
        names.append(LOSS_WEIGHTS)

    def prepare_inputs(original: Callable[..., Any], inputs: Mapping[str, Any]) -> Any:
        return original(inputs) | {name: inputs[name].to(trainer.args.device) for name in names if name in inputs}

    if names:
        running.wrap(trainer, "_prepare_inputs", prepare_inputs)


class WeightedLoss:
    """A trainer's `compute_loss_func`. Such a function is given only the labels, so `attach` gets it the weights."""

    def __init__(self) -> None:
        self._weights: torch.Tensor | None = None
        self._balance_factor = 0.0

    def attach(self, trainer: Any) -> None:
        factor = getattr(trainer.args, "router_aux_loss_coef", None)
        config = trainer.model.config.get_text_config()
        self._balance_factor = getattr(config, "router_aux_loss_coef", 0.0) if factor is None else factor
        running.wrap(trainer, "compute_loss", self._with_weights)
        trainer.model.register_forward_pre_hook(_without_weights, with_kwargs=True)

    def _with_weights(self, original: Callable[..., Any], model: Any, inputs: Any, *given: Any, **options: Any) -> Any:
        self._weights = inputs.get(LOSS_WEIGHTS)
        return original(model, inputs, *given, **options)

    def __call__(self, outputs: Any, labels: torch.Tensor, num_items_in_batch: Any = None) -> torch.Tensor:
        """`num_items_in_batch` is the weight of the whole step."""
        if self._weights is None:
            raise UsageError("the loss would ignore the rows' weights. Keep the `callbacks` of `trainer_inputs`.")
        logits = outputs["logits"][:, -labels.shape[1] :]  # prompt tuning puts tokens of its own first
        targets = _next(labels, IGNORE).to(logits.device)
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets, reduction="none")
        weights = _next(self._weights, 0).to(losses)
        loss = (losses * weights).sum()
        if torch.is_tensor(balance := outputs.get("aux_loss")):  # of a model with experts
            loss = loss + self._balance_factor * balance.to(loss.device) * weights.sum()
        total = weights.sum() if num_items_in_batch is None else torch.as_tensor(num_items_in_batch).to(losses)
        return loss / total.clamp(min=torch.finfo(total.dtype).tiny)


def _without_weights(model: Any, positional: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Some models take no input that they don't know."""
    return positional, {name: value for name, value in inputs.items() if name != LOSS_WEIGHTS}


def _next(values: torch.Tensor, last: int) -> torch.Tensor:
    """For each position, row after row, the value of the token that it predicts."""
    return torch.nn.functional.pad(values[:, 1:], (0, 1), value=last).flatten()

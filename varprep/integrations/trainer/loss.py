"""A step's loss: the sum of weight × token loss over all its rows and ranks, divided by the sum of their weights."""

import inspect
from typing import Any

import torch
import transformers

from varprep.base.arrays import IGNORE
from varprep.errors import UsageError
from varprep.targets.carried import LOSS_WEIGHTS

_OTHER_LOSSES = {"label_smoothing_factor": 0.0, "loss_type": "nll"}


def averages_by_step(model: Any) -> bool:
    """Whether `Trainer` tells this model how many tokens a step trains. If not, it averages micro-batches' means."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    parameters = inspect.signature(inner.forward).parameters.values()
    return getattr(inner, "accepts_loss_kwargs", any(entry.kind is entry.VAR_KEYWORD for entry in parameters))


def other_loss(args: Any) -> str | None:
    """The setting by which the user chose a loss other than plain cross-entropy, if any."""
    if args.use_liger_kernel:
        return "use_liger_kernel"
    return next((name for name, plain in _OTHER_LOSSES.items() if getattr(args, name, plain) != plain), None)


class StepLoss(transformers.TrainerCallback):  # type: ignore[misc]
    """A trainer's `compute_loss_func`, and one of its callbacks.

    Trainers give such a function only the labels, so the callback takes the weights from the model's inputs.
    """

    def __init__(self, is_weighted: bool) -> None:
        self._is_weighted, self._weights = is_weighted, None
        self._model: Any = None
        self._args: Any = None

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any, **others: Any) -> None:
        self._model, self._args = model, args
        if self._is_weighted:
            # In front of the hook of an earlier trainer of this model, which then finds nothing to take.
            model.register_forward_pre_hook(self._take_weights, with_kwargs=True, prepend=True)

    def _take_weights(self, model: Any, positional: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._weights = inputs.get(LOSS_WEIGHTS)
        return positional, {name: value for name, value in inputs.items() if name != LOSS_WEIGHTS}

    def __call__(self, outputs: Any, labels: torch.Tensor, num_items_in_batch: Any = None) -> torch.Tensor:
        if self._model is None or (self._is_weighted and self._weights is None):
            raise UsageError("the loss would ignore the rows' weights. Keep the `callbacks` of `trainer_inputs`.")
        logits = outputs["logits"]
        targets = _next(labels, IGNORE).to(logits.device)
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets, reduction="none")
        trained = (targets != IGNORE).sum()
        if self._weights is not None:
            weights = _next(self._weights, 0).to(losses)
            if not self._model.training:  # training rows come scaled, by their step
                weights = weights * trained / weights.sum().clamp(min=torch.finfo(weights.dtype).tiny)
            losses = losses * weights
        count = trained if num_items_in_batch is None else torch.as_tensor(num_items_in_batch).to(losses.device)
        loss = losses.sum() / count.clamp(min=1)
        if torch.is_tensor(balance := outputs.get("aux_loss")):  # of a model with experts
            factor = getattr(self._args, "router_aux_loss_coef", None)
            if factor is None:
                factor = getattr(self._model.config.get_text_config(), "router_aux_loss_coef", 0)
            loss = loss + factor * balance.to(loss.device) * trained / count.clamp(min=1)
        return loss


def _next(values: torch.Tensor, last: int) -> torch.Tensor:
    """For each position, row after row, the value of the token that it predicts."""
    return torch.nn.functional.pad(values[:, 1:], (0, 1), value=last).flatten()

"""The next-token loss with a weight for each token, for a trainer and for a loop alike."""

from typing import Any

import torch

from varprep.base.arrays import IGNORE


def weighted_token_loss(
    outputs: Any, labels: torch.Tensor, weights: torch.Tensor, total_weight: Any, router_factor: float
) -> torch.Tensor:
    """This micro-batch's share of the mean loss of a step, whose weights add up to `total_weight`.

    `labels` and `weights` are unshifted. `router_factor` scales the load-balancing loss of a model with experts.
    """
    logits = outputs["logits"][:, -labels.shape[1] :]  # prompt tuning puts tokens of its own first
    targets = _next_values(labels, IGNORE).to(logits.device)
    losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets, reduction="none")
    weights = _next_values(weights, 0).to(losses)
    loss = (losses * weights).sum()
    if torch.is_tensor(router_loss := outputs.get("aux_loss")):
        loss = loss + router_factor * router_loss.to(loss.device) * weights.sum()
    total = torch.as_tensor(total_weight).to(losses)
    return loss / total.clamp(min=torch.finfo(total.dtype).tiny)


def unwrap_model(model: Any) -> Any:
    """DDP and DeepSpeed hold the model as `module`."""
    return getattr(model, "module", model)


def router_factor_of(model: Any) -> float:
    config = getattr(unwrap_model(model), "config", None)
    if hasattr(config, "get_text_config"):
        config = config.get_text_config()  # type: ignore[union-attr]
    return getattr(config, "router_aux_loss_coef", 0.0)


def _next_values(values: torch.Tensor, last: int) -> torch.Tensor:
    """For each position, row after row, the value of the token that it predicts."""
    return torch.nn.functional.pad(values[:, 1:], (0, 1), value=last).flatten()

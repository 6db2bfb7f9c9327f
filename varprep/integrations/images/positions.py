"""The positions of models such as Qwen-VL, which number an image's tokens by row and column."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import torch


class ImagePositions:
    """Asks the model's own `get_rope_index` for each example of a packed row, as if that were alone.

    It holds the model's class and config, and no weight, so it can be sent to a loader's workers.
    """

    def __init__(self, kind: type, config: Any) -> None:
        self._kind, self._config = kind, config

    @classmethod
    def of(cls, model: Any) -> "ImagePositions | None":
        """None for a model that numbers an image's tokens like any others."""
        owner = next((module for module in model.modules() if hasattr(type(module), "get_rope_index")), None)
        if owner is None:
            return None
        # FSDP gives a module a class of its own, which can't be made without it.
        kind = next(kind for kind in type(owner).__mro__ if "get_rope_index" in vars(kind))
        return cls(kind, copy.deepcopy(owner.config))

    def __reduce__(self) -> tuple[Any, ...]:
        return ImagePositions, (self._kind, self._config)

    @functools.cached_property
    def _weightless(self) -> Any:
        with torch.device("meta"):
            return self._kind(self._config)

    def of_batch(
        self, batch: Mapping[str, Any], per_token: Mapping[str, Any], of_images: Mapping[str, Any], places: Any
    ) -> torch.Tensor:
        """The batch's `position_ids` with those of images. `places` are its placeholders, counted row after row.

        The plain positions come before the model's own sets, since it finds the examples' boundaries by them.
        """
        ids = batch["input_ids"]
        plain = batch["position_ids"].flatten()[: ids.numel()]
        starts = (plain == 0).nonzero().flatten()
        lengths = starts.diff(append=torch.tensor([len(plain)]))
        with_images = (torch.searchsorted(starts, torch.as_tensor(places), right=True) - 1).unique()
        offsets = torch.arange(int(lengths[with_images].max()))
        is_token = offsets < lengths[with_images, None]
        cells = torch.where(is_token, starts[with_images, None] + offsets, 0)
        padded = {name: values.flatten()[cells] for name, values in {"input_ids": ids, **per_token}.items()}
        layout = {name: value for name, value in of_images.items() if not name.startswith("pixel_values")}
        own = self._weightless.get_rope_index(**padded, **layout, attention_mask=is_token.long())[0]
        sets = plain.repeat(1 + len(own), 1)
        sets[1:, cells[is_token]] = own[:, is_token]
        return sets.view(-1, *ids.shape)

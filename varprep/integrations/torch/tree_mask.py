"""The attention mask of rows that share prefixes, and the way by which the models of transformers get it.

transformers hands a model's `attention_mask` to a function that builds the mask for the model's kernel, together with
the rule of each kind of layer, such as a sliding window. Those functions are extended here to take a `TreeMask`. So
the model itself says which layers have which window, and the mask is built on its device, for one forward pass.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

MaskFunction = Callable[[Any, Any, Any, Any], torch.Tensor]
"""Whether a query sees a key, from the indexes of the row, the head, the query and the key: a `mask_mod` of torch."""

KERNELS = ("sdpa", "flex_attention", "eager")
"""The values of `attn_implementation` that take any mask."""


class TreeMask:
    """Stands for a mask of the shape (rows, 1, width, width), in which a token sees only itself and its ancestors.

    It is no tensor, so code that doesn't know it fails, where it would have read a tensor as a mask of padding.
    """

    ndim = 4

    def __init__(self, subtree_ends: torch.Tensor, position_ids: torch.Tensor) -> None:
        self.subtree_ends, self.position_ids = subtree_ends, position_ids
        count, width = subtree_ends.shape
        self.shape = torch.Size((count, 1, width, width))
        if "transformers" in sys.modules:
            _extend_mask_builders()

    @staticmethod
    def of_packed(position_ids: torch.Tensor) -> "TreeMask":
        """For ordinary packed rows, where each piece is a tree with no branches."""
        pieces = (position_ids == 0).cumsum(-1)
        return _PieceMask(torch.searchsorted(pieces, pieces, right=True), position_ids)

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader's worker makes the mask, and the model's process must have the builders too."""
        return type(self), (self.subtree_ends, self.position_ids)

    def to(self, device: Any, non_blocking: bool = False) -> "TreeMask":
        moved = (values.to(device, non_blocking=non_blocking) for values in (self.subtree_ends, self.position_ids))
        return type(self)(*moved)

    def mask_function(self, by_position: MaskFunction | None = None) -> MaskFunction:
        """`by_position` is a further rule, such as a window. It gets the tokens' positions, not their indexes."""
        ends, positions = self.subtree_ends, self.position_ids

        def sees(row: Any, head: Any, query: Any, key: Any) -> torch.Tensor:
            is_ancestor = (key <= query) & (query < ends[row, key])
            if by_position is None:
                return is_ancestor
            return is_ancestor & by_position(row, head, positions[row, query], positions[row, key])

        return sees

    def dense(self, by_position: MaskFunction | None = None) -> torch.Tensor:
        """The booleans that `scaled_dot_product_attention` takes."""
        rows, heads, queries, keys = (torch.arange(size, device=self.subtree_ends.device) for size in self.shape)
        return self.mask_function(by_position)(rows.view(-1, 1, 1, 1), heads, queries[:, None], keys)

    # TRL counts a batch's tokens by `mask.sum()`, and models with experts balance those of `mask.reshape(-1)`.
    # Llama 4 looks for left padding. As in packed rows, which have no mask, they find that every cell is a token.

    def sum(self) -> torch.Tensor:
        return self.reshape(-1).sum()

    def reshape(self, size: int) -> torch.Tensor:
        return torch.ones_like(self.subtree_ends).reshape(size)

    def cumsum(self, dim: int) -> torch.Tensor:
        return torch.ones_like(self.subtree_ends).cumsum(dim)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return torch.zeros_like(args[0].subtree_ends) if function is torch.zeros_like else NotImplemented


class _PieceMask(TreeMask):
    """The model's own rule, within each piece. That may let a token see later ones, as Gemma's does within an image.

    The rule gets indexes, since it looks a token's type up by them. In a piece, they are as far apart as positions.
    """

    def mask_function(self, by_position: MaskFunction | None = None) -> MaskFunction:
        if by_position is None:
            return super().mask_function()
        ends = self.subtree_ends
        return lambda row, head, query, key: (ends[row, query] == ends[row, key]) & by_position(row, head, query, key)


@functools.cache
def _extend_mask_builders() -> None:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS as builders

    for kernel in KERNELS:
        builders.register(kernel, _taking_trees(builders[kernel]))


def _taking_trees(build: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(build)
    def build_mask(*given: Any, **options: Any) -> Any:
        if isinstance(tree := options.get("attention_mask"), TreeMask):
            options["mask_function"] = tree.to(options["device"]).mask_function(options["mask_function"])
            options.update(attention_mask=None, allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        return build(*given, **options)

    return build_mask

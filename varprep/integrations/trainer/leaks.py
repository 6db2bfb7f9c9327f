"""Tests whether a model treats each piece of a batch as if it were alone.

`args` are a trainer's arguments, or None in a loop of the user's own.
"""

import contextlib
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from varprep.base.arrays import IGNORE, ramps
from varprep.integrations.trainer import arguments
from varprep.model.manifest import RowsManifest
from varprep.model.row_schema import SUBTREE_ENDS, TREE_IDS

Row = dict[str, Any]


_NARROWEST, _WIDEST = 16, 160
"""The width of synthetic rows. The widest shows models such as DeepSeek-V4, which leak only after 128 tokens."""
_WATCHED = 7
"""The length of the piece whose logits are watched."""
_PREFIX, _BRANCH = 3, 5
"""In a tree, the lengths of the watched piece's two parts. Another branch lies between them."""
_ROUNDING = {torch.float32: 0.01, torch.float64: 0.01}
_ROUNDING_IN_16_BITS = 0.2
"""How far, relative to their size, a piece's logits may be from those that it gets alone. Leaks are found exactly."""


class Watched(NamedTuple):
    """The ids of the piece whose logits are watched."""

    prefix: list[int]
    """Those that it shares, which lie earlier in its row."""
    own: list[int]


class Images(NamedTuple):
    """For a batch whose pieces have images."""

    alone: Mapping[str, Any]
    """What the processor gives for the watched piece, besides its ids."""
    others_changed: Mapping[str, Any]
    """The same batch, with other pixels in the other pieces."""
    others_moved: Mapping[str, Any]
    """The same batch, with the other pieces' images a few tokens later."""


def synthetic_rows(manifest: RowsManifest, count: int = 2) -> tuple[list[Row], Watched]:
    """One or two short rows with the columns of every target that `Trainer` reads, and the piece to watch."""
    shape, tokenizer = manifest.rows, manifest.tokenizer
    width = min(max(shape.width // 8 * 8, _NARROWEST), _WIDEST) if shape.packed else _NARROWEST
    low, high = tokenizer.vocab_size // 4, 3 * tokenizer.vocab_size // 4 + 1  # special tokens are at the ends
    random_ids = np.random.default_rng(0).integers(low, high, (2, width))
    if manifest.has_trees:
        rows, watched = _synthetic_trees(random_ids)
        return rows[-count:], watched
    # The lengths of each row's pieces. The watched piece is in the last row.
    pieces = ([4, width - 9, 5], [width - _WATCHED - 3, _WATCHED, 3]) if shape.packed else ([12], [_WATCHED])
    rows = []
    for lengths, tokens in zip(pieces, random_ids, strict=True):
        is_token, positions = np.arange(width) < sum(lengths), ramps(np.array([*lengths, width - sum(lengths)]))
        numbers = np.where(is_token, np.cumsum(positions == 0), 0)
        ids = np.where(is_token, tokens, tokenizer.pad_id)
        row = {"input_ids": ids, "labels": np.where(is_token & (positions > 0), ids, IGNORE), "attention_mask": numbers}
        rows.append(row | {"position_ids": positions, "seq_lengths": np.array(lengths)} if shape.packed else row)
    return rows[-count:], Watched([], ids[numbers == 1 + lengths.index(_WATCHED)].tolist())


def _synthetic_trees(random_ids: Any) -> tuple[list[Row], Watched]:
    """Each row has a piece that shares nothing, and a prefix with three branches. The second is watched."""
    width, rows = random_ids.shape[1], []
    for ids, alone in zip(random_ids, (3, 2), strict=True):
        lengths = np.array([alone, _PREFIX, width - alone - _PREFIX - _BRANCH - 2, _BRANCH, 2])
        stops, offsets = lengths.cumsum(), ramps(lengths)
        row = {
            "labels": np.where(offsets > 0, ids, IGNORE),
            "position_ids": offsets + np.repeat([0, 0, _PREFIX, _PREFIX, _PREFIX], lengths),
            SUBTREE_ENDS.name: np.repeat([stops[0], width, *stops[2:]], lengths),
        }
        rows.append(row | {TREE_IDS.name: ids, "input_ids": ids})  # a user may have renamed the column
    return rows, Watched(ids[stops[0] : stops[1]].tolist(), ids[stops[2] : stops[3]].tolist())


def find_ids(ids: Sequence[int] | Any, piece: Sequence[int] | Any, start: int = 0) -> int | None:
    """Where `piece` first lies in `ids`, from `start` on."""
    # Searching bytes is quick. A match counts only if it begins at an id's first byte.
    haystack, needle = (np.asarray(values, np.int64).tobytes() for values in (ids, piece))
    place = haystack.find(needle, 8 * start)
    while place > 0 and place % 8:
        place = haystack.find(needle, place + 1)
    return None if place < 0 else place // 8


def find_leak(
    model: Any, args: Any, batch: Mapping[str, Any], piece: Watched, images: Images | None = None
) -> str | None:
    """What is wrong with the logits that `piece` gets in this batch, if anything."""
    ids, device = batch["input_ids"].flatten(), model.get_input_embeddings().weight.device
    prefix, own = (_span_of(ids, part) for part in piece)
    if prefix is None or own is None:
        return "the collator changes the tokens of a row"
    is_other = torch.ones(len(ids), dtype=torch.bool, device=device)
    is_other[prefix] = is_other[own] = False
    inputs = _inputs_on(device, batch)
    with preserving_state(model), autocast(args, device):
        with torch.no_grad():
            whole = {"input_ids": torch.tensor([piece.prefix + piece.own], device=device), "use_cache": False}
            whole |= _inputs_on(device, images.alone if images else {})
            alone, together = _logits(model, whole, slice(len(piece.prefix), None)), _logits(model, inputs, own)

            def is_same_in(other: Mapping[str, Any]) -> bool:
                return bool(torch.equal(together, _logits(model, _inputs_on(device, other), own)))

            def is_same_with(name: str, cells: Any, value: int) -> bool:
                changed = inputs[name].clone()
                changed.view(-1)[cells] = value
                return is_same_in(inputs | {name: changed})

            if piece.prefix and is_same_with("input_ids", prefix, piece.own[0]):
                return "an example doesn't see the prefix that it shares"
            # ALiBi, for one, would count the other branches as distance. In 16 bits that could pass for rounding.
            if piece.prefix and ("position_ids" not in inputs or is_same_with("position_ids", own, len(piece.prefix))):
                return "a token's position is taken from its place in the row"
            # A backward pass would disturb a sharded model's engine, so there it is the last resort.
            if images:  # with their many tokens, it would also take much memory
                is_isolated = is_same_in(images.others_changed)
                if is_isolated and not is_same_in(images.others_moved):
                    return "an example's logits depend on where the others have their images"
            else:
                is_isolated = (args is None or is_sharded(args)) and is_same_with("input_ids", is_other, piece.own[0])
        if not is_isolated and _depends_on(model, inputs, own, is_other):
            return "attention or state crosses from one example to the next"
    dtype = torch.bfloat16 if _has_mixed_precision(args) else model.dtype
    if _distance(together, alone) > _ROUNDING.get(dtype, _ROUNDING_IN_16_BITS):
        return "an example's logits depend on where it lies in its row"
    return None


def _inputs_on(device: torch.device, batch: Mapping[str, Any]) -> dict[str, Any]:
    inputs = {name: value.to(device) if hasattr(value, "to") else value for name, value in batch.items()}
    inputs.pop("labels", None)
    return inputs


def _span_of(ids: torch.Tensor, part: list[int]) -> slice | None:
    start = find_ids(ids, part)
    return None if start is None else slice(start, start + len(part))


def is_sharded(args: Any) -> bool:
    """Whether DeepSpeed or FSDP will take the model over. It is ready to run only once training begins."""
    return bool(args.deepspeed_plugin) or arguments.uses_fsdp(args)


def _has_mixed_precision(args: Any) -> bool:
    return args is not None and bool(args.bf16 or args.fp16)


def autocast(args: Any, device: torch.device) -> Any:
    if not _has_mixed_precision(args):
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, torch.float16 if args.fp16 else torch.bfloat16)


@contextlib.contextmanager
def preserving_state(model: Any) -> Iterator[None]:
    """Turn dropout off. Afterwards, each module's mode and every random generator are as they were."""
    modes = [(module, module.training) for module in model.modules()]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    on_gpus = {weight.device.index for weight in model.parameters() if weight.is_cuda}
    try:
        with torch.random.fork_rng(sorted(on_gpus)):
            model.eval()
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for module, mode in modes:
            module.training = mode


def _logits(model: Any, inputs: Mapping[str, Any], span: slice) -> torch.Tensor:
    """The model's logits at a span of positions, counted row after row."""
    width = inputs["input_ids"].shape[1]  # prompt tuning puts tokens of its own first
    return model(**inputs).logits[:, -width:].flatten(0, 1)[span].float()


def _depends_on(model: Any, inputs: Mapping[str, Any], span: slice, is_other: torch.Tensor) -> bool:
    """Whether a piece's logits have a gradient at any other token's embedding.

    Where nothing leaks that gradient is exactly 0, in any precision. Comparing logits would need a tolerance, since
    experts round differently with the number of tokens that they get, and a faint leak could hide within it.
    """
    embeddings = []

    def watch(module: Any, ids: Any, output: torch.Tensor) -> torch.Tensor:
        if output.shape[:-1] != inputs["input_ids"].shape:  # a model may also look up a token of its own
            return output
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()  # some models scale it in place

    with model.get_input_embeddings().register_forward_hook(watch), torch.enable_grad():
        gradient = torch.autograd.grad(_logits(model, inputs, span).square().mean(), embeddings[0])[0].flatten(0, 1)
    return bool(gradient[is_other].nan_to_num().any())


def _distance(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """The median over tokens, since rounding may send one token to another expert."""
    logits, expected = (values - values.mean(-1, keepdim=True) for values in (logits, expected))
    return float(((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median())

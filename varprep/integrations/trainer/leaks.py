"""Tests whether a model treats each piece of a batch as if it were alone."""

import contextlib
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from varprep.base.arrays import IGNORE, ramps
from varprep.integrations.trainer import arguments
from varprep.model.manifest import Manifest
from varprep.targets import advice

Row = dict[str, Any]


_NARROWEST, _WIDEST = 16, 160
"""The width of synthetic rows. The widest shows models such as DeepSeek-V4, which leak only after 128 tokens."""
_WATCHED = 7
"""The length of the piece whose logits are watched."""
_ROUNDING = {torch.float32: 0.01, torch.float64: 0.01}
_ROUNDING_IN_16_BITS = 0.2
"""How far, relative to their size, a piece's logits may be from those that it gets alone. Leaks are found exactly."""


def synthetic_rows(manifest: Manifest, count: int = 2) -> tuple[list[Row], list[int]]:
    """One or two short rows with the columns of every target that `Trainer` reads, and the piece to watch."""
    shape, tokenizer = advice.rows_of(manifest), manifest.tokenizer
    width = min(max(shape.width // 8 * 8, _NARROWEST), _WIDEST) if shape.packed else _NARROWEST
    # The lengths of each row's pieces. The watched piece is in the last row.
    pieces = ([4, width - 9, 5], [width - _WATCHED - 3, _WATCHED, 3]) if shape.packed else ([12], [_WATCHED])
    low, high = tokenizer.vocab_size // 4, 3 * tokenizer.vocab_size // 4 + 1  # special tokens are at the ends
    rows = []
    for lengths, tokens in zip(pieces, np.random.default_rng(0).integers(low, high, (2, width)), strict=True):
        is_token, positions = np.arange(width) < sum(lengths), ramps(np.array([*lengths, width - sum(lengths)]))
        numbers = np.where(is_token, np.cumsum(positions == 0), 0)
        ids = np.where(is_token, tokens, tokenizer.pad_id)
        row = {"input_ids": ids, "labels": np.where(is_token & (positions > 0), ids, IGNORE), "attention_mask": numbers}
        rows.append(row | {"position_ids": positions, "seq_lengths": np.array(lengths)} if shape.packed else row)
    return rows[-count:], ids[numbers == 1 + lengths.index(_WATCHED)].tolist()


def find_ids(ids: Sequence[int] | Any, piece: Sequence[int] | Any, start: int = 0) -> int | None:
    """Where `piece` first lies in `ids`, from `start` on."""
    # Searching bytes is quick. A match counts only if it begins at an id's first byte.
    haystack, needle = (np.asarray(values, np.int64).tobytes() for values in (ids, piece))
    place = haystack.find(needle, 8 * start)
    while place > 0 and place % 8:
        place = haystack.find(needle, place + 1)
    return None if place < 0 else place // 8


def find_leak(model: Any, args: Any, batch: Mapping[str, Any], piece: list[int]) -> str | None:
    """What is wrong with the logits that `piece` gets in this batch, if anything."""
    start = find_ids(batch["input_ids"].flatten(), piece)
    if start is None:
        return "the collator changes the tokens of a row"
    span, device = slice(start, start + len(piece)), model.get_input_embeddings().weight.device
    inputs = {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}
    inputs.pop("labels", None)
    with preserving_state(model), autocast(args, device):
        with torch.no_grad():
            alone = _logits(model, {"input_ids": torch.tensor([piece], device=device), "use_cache": False})
            together = _logits(model, inputs, span)
            # A backward pass would disturb a sharded model's engine, so there it is the last resort.
            is_isolated = is_sharded(args) and torch.equal(
                together, _logits(model, _others_changed(inputs, span), span)
            )
        if not is_isolated and _depends_on_others(model, inputs, span):
            return "attention or state crosses from one example to the next"
    dtype = torch.bfloat16 if args.bf16 or args.fp16 else model.dtype
    if _distance(together, alone) > _ROUNDING.get(dtype, _ROUNDING_IN_16_BITS):
        return "an example's logits depend on where it lies in its row"
    return None


def is_sharded(args: Any) -> bool:
    """Whether DeepSpeed or FSDP will take the model over. It is ready to run only once training begins."""
    return bool(args.deepspeed_plugin) or arguments.uses_fsdp(args)


def autocast(args: Any, device: torch.device) -> Any:
    return torch.autocast(device.type, torch.float16 if args.fp16 else torch.bfloat16, enabled=args.bf16 or args.fp16)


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


def _logits(model: Any, inputs: Mapping[str, Any], span: slice = slice(None)) -> torch.Tensor:
    """The model's logits at a span of positions, counted row after row."""
    width = inputs["input_ids"].shape[1]  # prompt tuning puts tokens of its own first
    return model(**inputs).logits[:, -width:].flatten(0, 1)[span].float()


def _others_changed(inputs: Mapping[str, Any], span: slice) -> dict[str, Any]:
    ids = inputs["input_ids"].flatten()
    changed = torch.full_like(ids, ids[span.start])
    changed[span] = ids[span]
    return {**inputs, "input_ids": changed.view_as(inputs["input_ids"])}


def _depends_on_others(model: Any, inputs: Mapping[str, Any], span: slice) -> bool:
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
    gradient[span] = 0
    return bool(gradient.nan_to_num().any())


def _distance(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """The median over tokens, since rounding may send one token to another expert."""
    logits, expected = (values - values.mean(-1, keepdim=True) for values in (logits, expected))
    return float(((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median())

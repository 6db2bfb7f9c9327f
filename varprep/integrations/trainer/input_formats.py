"""The formats in which a model can be told where the pieces of a packed row begin, and the choice among them."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from varprep.errors import UsageError, VarprepError
from varprep.integrations.torch.collators import Rows, collate, collate_flat
from varprep.integrations.trainer import arguments, leaks
from varprep.model.manifest import Manifest, Stage
from varprep.store.card import command_line
from varprep.targets import advice


@dataclass(frozen=True)
class InputFormat:
    """A collator. The default gives stacked rows with their `position_ids`, which most models understand."""

    flat: bool = False
    """One row, with cumulative lengths and `seq_idx`: for flash attention and the kernels of recurrent layers."""
    position_axes: int = 0
    """Qwen-VL takes its boundaries from the first of four sets of positions."""
    mask_dtype: torch.dtype | None = None
    """The type of a 4-D mask, for models that look at no positions."""
    adds_positions: bool = False
    """Padded rows have none, and a rank that gets only a part of a row needs them."""

    def __call__(self, rows: Rows) -> dict[str, Any]:
        batch = collate_flat(rows, seq_idx=True) if self.flat else collate(rows)
        batch.pop("seq_lengths", None)
        if self.adds_positions:
            count, width = batch["input_ids"].shape
            batch["position_ids"] = torch.arange(width).repeat(count, 1)
        if self.mask_dtype:
            pieces = (batch["position_ids"] == 0).cumsum(-1)
            visible = (pieces[:, :, None] == pieces[:, None, :]).tril()[:, None]
            blocked = torch.finfo(self.mask_dtype).min
            batch["attention_mask"] = torch.zeros(visible.shape, dtype=self.mask_dtype).masked_fill(~visible, blocked)
        if self.position_axes:
            batch["position_ids"] = batch["position_ids"].repeat(self.position_axes, 1, 1)
        return batch | {"use_cache": False}  # with a cache, transformers looks for no boundaries


def _candidates(model: Any) -> Iterator[InputFormat]:
    """The cheapest first: without flash attention, flattened rows cost the square of their joint length."""
    for axes in (0, 4):
        yield InputFormat(position_axes=axes)
        yield InputFormat(flat=True, position_axes=axes)
    # A 4-D mask replaces the model's own, and rows as short as the test's would not show a lost window.
    config = model.config.get_text_config().to_dict()
    if not any(value for name, value in config.items() if "window" in name or "chunk_size" in name):
        yield InputFormat(mask_dtype=model.dtype)


def choose_format(model: Any, args: Any, manifest: Manifest) -> InputFormat:
    """The first format in which this model keeps pieces apart. Raises `VarprepError` if there is none."""
    rows, piece = leaks.synthetic_rows(manifest)
    rows = [{name: row[name] for name in ("input_ids", "labels", "position_ids")} for row in rows]
    reason, cause = untestable_fault(model, args, manifest), None
    candidates = [] if reason else _candidates(model)
    for candidate in candidates:
        try:
            fault = leaks.find_leak(model, args, candidate(rows), piece)
        except Exception as error:  # models reject an input that they don't know with any type of error
            fault = f"it raises {type(error).__name__} on them"
            if candidate in (InputFormat(), InputFormat(flat=True)):  # it may name a kernel to install
                cause = cause or error
        if fault is None:
            return candidate
        reason = reason or fault
    name = model.config.model_type
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        name = "a learned prompt, for which PEFT drops the positions,"
    raise VarprepError(f"{name} can't train on packed rows here: {reason}. {_padding_remedy(manifest)}") from cause


def untestable_fault(model: Any, args: Any, manifest: Manifest) -> str | None:
    """What is wrong with packed rows that a short test in one process can't show."""
    if name := arguments.sequence_parallelism(args):
        return f"{name} drops the mask between examples"
    chunk = getattr(model.config.get_text_config(), "attention_chunk_size", None)
    if chunk and chunk < advice.rows_of(manifest).width:
        return f"its attention restarts every {chunk:,} positions of a row, in the middle of examples"
    return None


def _padding_remedy(manifest: Manifest) -> str:
    """The sentence that gives the commands for the same data in padded rows."""
    options = next(stage.options for stage in reversed(manifest.all_stages) if stage.name == "pack")
    target = "trl" if manifest.is_preference else advice.rows_of(manifest).target
    commands = [Stage("pad", {**options, "target": target})]
    if run := manifest.run:
        kept = ("batch_size", "world_size", "grad_accum")
        layout = {name: value for name, value in dataclasses.asdict(run).items() if name in kept}
        commands.append(Stage("repeat-epochs", {"epochs": float(f"{run.epochs:.3g}"), **layout}))
    line = " | ".join(map(command_line, commands)).replace("varprep pad", "varprep pad EXAMPLES")
    return f"Pad the examples that `pack` was given instead: `{line} -o padded`."


class ModelCollator:
    """Collates rows in the format that `fit` found for the model."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._model_id = manifest, 0
        self._format: InputFormat | None = None

    def fit(self, model: Any, args: Any) -> None:
        if advice.rows_of(self._manifest).packed:
            self._format = choose_format(model, args, self._manifest)
        else:
            self._format = InputFormat(adds_positions=bool(arguments.sequence_parallelism(args)))
        self._model_id = id(model)

    def fit_if_ready(self, model: Any, args: Any) -> None:
        """So that a refusal comes early, and a trainer can evaluate before it trains."""
        needs_model = advice.rows_of(self._manifest).packed and not untestable_fault(model, args, self._manifest)
        if id(model) != self._model_id and (not needs_model or is_ready(model, args)):
            self.fit(model, args)

    def __call__(self, rows: Rows) -> dict[str, Any]:
        if self._format is None:
            raise UsageError(
                "the model has not been tested for leaks, since it was not ready to run. Build the trainer first, and "
                "with DeepSpeed or FSDP train before you evaluate."
            )
        return self._format(rows)


def is_ready(model: Any, args: Any) -> bool:
    """Flash attention and other kernels run only on their device, and a sharded model only within its engine."""
    return bool(model.device.type == args.device.type) and not leaks.is_sharded(args)

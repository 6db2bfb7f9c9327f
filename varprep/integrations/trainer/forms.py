"""The forms in which a model can be told where the pieces of a packed row begin, and the choice among them."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from varprep.errors import UsageError, VarprepError
from varprep.integrations.torch import Rows, collate, collate_flat
from varprep.integrations.trainer import arguments, leaks
from varprep.model.manifest import Manifest, Stage
from varprep.store.card import command_line
from varprep.targets import advice


@dataclass(frozen=True)
class Form:
    """A collator. The default gives stacked rows with their `position_ids`, which most models understand."""

    flat: bool = False
    """One row, with cumulative lengths and `seq_idx`: for flash attention and the kernels of recurrent layers."""
    position_axes: int = 0
    """Qwen-VL takes its boundaries from the first of four sets of positions."""
    mask_dtype: torch.dtype | None = None
    """The type of a 4-D mask, for models that look at no positions."""

    def __call__(self, rows: Rows) -> dict[str, Any]:
        batch = collate_flat(rows, seq_idx=True) if self.flat else collate(rows)
        batch.pop("seq_lengths", None)
        if self.mask_dtype:
            pieces = (batch["position_ids"] == 0).cumsum(-1)
            sees = (pieces[:, :, None] == pieces[:, None, :]).tril()[:, None]
            blocked = torch.finfo(self.mask_dtype).min
            batch["attention_mask"] = torch.zeros(sees.shape, dtype=self.mask_dtype).masked_fill(~sees, blocked)
        if self.position_axes:
            batch["position_ids"] = batch["position_ids"].repeat(self.position_axes, 1, 1)
        return batch | {"use_cache": False}  # with a cache, transformers looks for no boundaries


def _forms(model: Any) -> Iterator[Form]:
    """The cheapest first: without flash attention, flattened rows cost the square of their joint length."""
    for axes in (0, 4):
        yield Form(position_axes=axes)
        yield Form(flat=True, position_axes=axes)
    # A 4-D mask replaces the model's own, and rows as short as the test's would not show a lost window.
    config = model.config.get_text_config().to_dict()
    if not any(value for name, value in config.items() if "window" in name or "chunk_size" in name):
        yield Form(mask_dtype=model.dtype)


def choose(model: Any, args: Any, manifest: Manifest) -> Form:
    """The first form in which this model keeps pieces apart. Raises `VarprepError` if there is none."""
    rows, piece = leaks.made_up_rows(manifest)
    rows = [{name: row[name] for name in ("input_ids", "labels", "position_ids")} for row in rows]
    reason, cause = unseen_fault(model, args, manifest), None
    for form in () if reason else _forms(model):
        try:
            fault = leaks.fault(model, args, form(rows), piece)
        except Exception as error:  # models reject an input that they don't know with any type of error
            fault = f"it raises {type(error).__name__} on them"
            if form in (Form(), Form(flat=True)):  # it may name a kernel to install
                cause = cause or error
        if fault is None:
            return form
        reason = reason or fault
    raise VarprepError(
        f"{model.config.model_type} can't train on packed rows here: {reason}. {pad_instead(manifest)}"
    ) from cause


def unseen_fault(model: Any, args: Any, manifest: Manifest) -> str | None:
    """What is wrong with packed rows that a short test in one process can't show."""
    if arguments.parallelism(args).cp_size > 1:
        return "context parallelism drops the mask between examples"
    chunk = getattr(model.config.get_text_config(), "attention_chunk_size", None)
    if chunk and chunk < advice.rows_of(manifest).width:
        return f"its attention restarts every {chunk:,} positions of a row, in the middle of examples"
    return None


def pad_instead(manifest: Manifest) -> str:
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


class Collator:
    """Collates packed rows in the form that `fit` found for the model."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self.form: Form | None = None

    def fit(self, model: Any, args: Any) -> None:
        self.form = choose(model, args, self._manifest)

    def __call__(self, rows: Rows) -> dict[str, Any]:
        if self.form is None:
            raise UsageError(
                "the model has not been tested for leaks, since it was not ready to run. Keep the `callbacks` of "
                "`trainer_inputs`, and with DeepSpeed or FSDP train before you evaluate."
            )
        return self.form(rows)


def when_ready(model: Any, args: Any, test: Callable[[Any, Any], None]) -> list[Any]:
    """Run a test of the model now, or give the callbacks that run it once the trainer has put the model in place.

    Flash attention and other kernels run only on their device, and a sharded model only within its engine.
    """
    if not _is_ready(model, args):
        return [_Later(test)]
    test(model, args)
    return []


def _is_ready(model: Any, args: Any) -> bool:
    return bool(model.device.type == args.device.type) and not leaks.is_sharded(args)


class _Later(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, test: Callable[[Any, Any], None]) -> None:
        self._waiting = [test]

    def on_init_end(self, args: Any, state: Any, control: Any, model: Any, **others: Any) -> None:
        if _is_ready(model, args):
            self.on_train_begin(args, state, control, model)

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **others: Any) -> None:
        if self._waiting:
            self._waiting[0](model, args)
            self._waiting.clear()

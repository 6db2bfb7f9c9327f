"""The formats in which a model can be told where the pieces of a packed row begin, and the choice among them."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from varprep.base import words
from varprep.base.frozen import frozen
from varprep.encode.images.processor import cause_of
from varprep.errors import UsageError, VarprepError
from varprep.integrations.images import model_test
from varprep.integrations.images.collator import ImageCollator
from varprep.integrations.images.pixels import Pixels
from varprep.integrations.images.positions import ImagePositions
from varprep.integrations.torch.collators import Rows, collate, collate_flat, collate_tree
from varprep.integrations.torch.tree_mask import KERNELS
from varprep.integrations.trainer import arguments, leaks
from varprep.model.manifest import RowsManifest, Stage
from varprep.model.row_schema import SUBTREE_ENDS, TREE_IDS
from varprep.store.card import command_line

_TESTED_COLUMNS = ("input_ids", "labels", "position_ids", TREE_IDS.name, SUBTREE_ENDS.name)
_MASKED_LAYERS = frozenset({"full_attention", "sliding_attention", "chunked_attention", "attention"})
"""The `layer_types` in which tokens meet only through attention under the model's mask."""


@frozen
class TrainerFormat:
    """A collator. The default gives stacked rows with their `position_ids`, which most models understand."""

    flat: bool = False
    """One row, with cumulative lengths and `seq_idx`: for flash attention and the kernels of recurrent layers."""
    position_axes: int = 0
    """Qwen-VL takes its boundaries from the first of four sets of positions."""
    masked: bool = False
    """With a `TreeMask`: for rows that share prefixes, and for models that look at no positions."""
    adds_positions: bool = False
    """Padded rows have none, and a rank that gets only a part of a row needs them."""

    def __call__(self, rows: Rows) -> dict[str, Any]:
        stack = collate_tree if self.masked else collate
        batch = collate_flat(rows, seq_idx=True) if self.flat else stack(rows)
        batch.pop("seq_lengths", None)
        if self.adds_positions:
            count, width = batch["input_ids"].shape
            batch["position_ids"] = torch.arange(width).repeat(count, 1)
        if self.position_axes:
            batch["position_ids"] = batch["position_ids"].repeat(self.position_axes, 1, 1)
        return batch | {"use_cache": False}  # with a cache, transformers looks for no boundaries


def _candidates(model: Any, manifest: RowsManifest, pixels: Pixels | None) -> Iterator[TrainerFormat]:
    """The cheapest first: without flash attention, flattened rows cost the square of their joint length."""
    # Token types that serve no positions serve a mask. Given positions alone, Gemma looks up those of other tokens.
    masks_images = pixels is not None and bool(pixels.dummy.per_token) and ImagePositions.of(model) is None
    if not (manifest.has_trees or (masks_images and _kernel_of(model) in KERNELS)):
        for axes in (0, 4):
            yield TrainerFormat(position_axes=axes)
            yield TrainerFormat(flat=True, position_axes=axes)
    yield TrainerFormat(masked=True)


def choose_format(model: Any, args: Any, manifest: RowsManifest, pixels: Pixels | None = None) -> TrainerFormat:
    """The first format in which this model keeps pieces apart. Raises `VarprepError` if there is none."""
    reason, cause = untestable_fault(model, args, manifest), None
    candidates = [] if reason else _candidates(model, manifest, pixels)
    for candidate in candidates:
        fault, error = _try_format(candidate, model, args, manifest, pixels)
        if fault is None:
            return candidate
        if not candidate.position_axes:
            cause = cause or error  # it may name a kernel to install
        reason = reason or fault
    name = model.config.model_type
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        name = "a learned prompt, for which PEFT drops the positions,"
    if isinstance(cause, NotImplementedError) and _kernel_of(model) == "flex_attention":  # as training on a CPU is
        raise VarprepError(
            f'flex attention can\'t train {name} here. Load it with attn_implementation="sdpa".'
        ) from cause
    if manifest.has_trees:
        remedy = _unshared_remedy(model, args, manifest)
        raise VarprepError(f"{name} can't train on rows that share prefixes here: {reason}. {remedy}") from cause
    raise VarprepError(f"{name} can't train on packed rows here: {reason}. {_padding_remedy(manifest)}") from cause


def _try_format(
    candidate: TrainerFormat, model: Any, args: Any, manifest: RowsManifest, pixels: Pixels | None
) -> tuple[str | None, Exception | None]:
    """What is wrong with the model on rows in this format, and the error if it raises one."""
    rows, piece = leaks.synthetic_rows(manifest)
    rows = [{name: row[name] for name in _TESTED_COLUMNS if name in row} for row in rows]
    try:
        fault = leaks.find_leak(model, args, candidate(rows), piece)
        if pixels and not fault:
            fault = model_test.find_fault(model, args, candidate, pixels, packed=True)
        return fault, None
    except Exception as error:  # models reject an input that they don't know with any type of error
        return f"it raises {type(error).__name__} on them ({cause_of(error)})", error


def check_images(model: Any, args: Any, pixels: Pixels) -> None:
    """Raises `VarprepError` unless the model is right on padded rows with images."""
    model_test.check_takes_images(model, pixels)
    if args is not None and (name := arguments.sequence_parallelism(args)):
        raise UsageError(f"{name} would part the tokens of an image from its pixels. Train without it.")
    try:
        fault, cause = model_test.find_fault(model, args, TrainerFormat(), pixels, packed=False), None
    except Exception as error:  # as in `_try_format`
        fault, cause = f"it raises {type(error).__name__} ({cause_of(error)})", error
    if fault:
        raise VarprepError(
            f"{model.config.model_type} can't take what the dataset's processor makes of an image: {fault}. Tokenize "
            'with this model, and only a --processor-arg that suits it. Load it with attn_implementation="sdpa".'
        ) from cause


def untestable_fault(model: Any, args: Any, manifest: RowsManifest) -> str | None:
    """What is wrong with packed rows that a short test in one process can't show, or can't explain."""
    config, width = model.config.get_text_config(), manifest.rows.width
    if args is not None and (name := arguments.sequence_parallelism(args)):
        return f"{name} drops the mask between examples"
    chunk = getattr(config, "attention_chunk_size", None)
    if chunk and chunk < width:
        return f"its attention restarts every {chunk:,} positions of a row, in the middle of examples"
    if getattr(config, "attn_temperature_tuning", False) and config.floor_scale < width:
        return f"its attention's temperature changes every {config.floor_scale:,} positions of a row"
    if getattr(config, "alibi", False):
        return "its ALiBi is counted along the row in bfloat16, which rounds the distances in later examples"
    if not manifest.has_trees:
        return None
    if others := sorted(set(getattr(config, "layer_types", None) or ()) - _MASKED_LAYERS):
        return f"no mask keeps examples apart in its {others[0]} layers"
    for name, value in config.to_dict().items():  # as in GPT-Neo, which applies its window outside the mask
        if name.endswith("window_size") and isinstance(value, int) and 0 < value < width:
            return f"its {name} of {value:,} is counted along the row, across other examples"
    if _kernel_of(model) not in KERNELS:
        return f"its attention, {_kernel_of(model)}, takes no mask"
    return None


def _kernel_of(model: Any) -> str:
    return str(model.config.get_text_config()._attn_implementation)


def _unshared_remedy(model: Any, args: Any, manifest: RowsManifest) -> str:
    """Ordinary packing if the model passes the test for that, and otherwise padding."""
    shape = dataclasses.replace(manifest.rows, share_prefixes=False)
    try:
        choose_format(model, args, dataclasses.replace(manifest, rows=shape))
    except VarprepError:
        remedy = _padding_remedy(manifest)
    else:
        remedy = "Build the run again as it was, with no --share-prefixes in any phase."
        if _is_one_pipe(manifest):
            remedy = f"Pack the examples without sharing: `{_commands('pack', shape.target, manifest)} -o packed`."
    if _kernel_of(model) in KERNELS:
        return remedy
    kernels = words.either(f'"{kernel}"' for kernel in KERNELS)
    return f"{remedy} Or load the model with attn_implementation={kernels}."


def _padding_remedy(manifest: RowsManifest) -> str:
    target = "trl" if manifest.is_preference else manifest.rows.target
    if not _is_one_pipe(manifest):
        return f"Build the run again as it was, with `varprep pad --target {target}` in place of every `pack`."
    return f"Pad the examples that `pack` was given instead: `{_commands('pad', target, manifest)} -o padded`."


def _is_one_pipe(manifest: RowsManifest) -> bool:
    """Whether `_commands` can say it all. It knows nothing of phases, or of a run that this one follows."""
    return len(manifest.phases) <= 1 and not any(stage.options.get("after") for stage in manifest.all_stages)


def _commands(stage: str, target: str, manifest: RowsManifest) -> str:
    """The pipe that makes other rows of the same examples, with `pack` or `pad`."""
    options = next(each.options for each in reversed(manifest.all_stages) if each.name == "pack")
    commands = [Stage(stage, {**options, "target": target, "share_prefixes": False})]
    if run := manifest.run:
        kept = ("batch_size", "world_size", "grad_accum")
        layout = {name: value for name, value in dataclasses.asdict(run).items() if name in kept}
        commands.append(Stage("repeat-epochs", {"epochs": float(f"{run.epochs:.3g}"), **layout}))
    return " | ".join(map(command_line, commands)).replace(f"varprep {stage}", f"varprep {stage} EXAMPLES", 1)


class ModelCollator:
    """Collates rows in the format that `fit` found for the model."""

    def __init__(
        self, manifest: RowsManifest, pixels: Pixels | None, collate_pairs: Callable[[Any], Any] | None = None
    ) -> None:
        """`collate_pairs` is TRL's, for padded pairs with images."""
        self._manifest, self._model_id, self._reference_id = manifest, 0, 0
        self._pixels, self._collate_pairs = pixels, collate_pairs
        self._format: TrainerFormat | None = None
        self._with_images: ImageCollator | None = None

    def fit(self, model: Any, args: Any, ranks: int | None = None) -> None:
        """Without a trainer, `args` is None and the number of `ranks` is given."""
        packed = self._manifest.rows.packed
        if self._pixels:
            check_images(model, args, self._pixels)
        if packed:
            text_format = choose_format(model, args, self._manifest, self._pixels)
        else:
            text_format = TrainerFormat(adds_positions=args is not None and bool(arguments.sequence_parallelism(args)))
        if self._pixels:
            positions, needs_dummy = ImagePositions.of(model) if packed else None, (ranks or args.world_size) > 1
            self._with_images = ImageCollator(self._collate_pairs or text_format, self._pixels, positions, needs_dummy)
        self._format, self._model_id = text_format, id(model)

    def fit_if_ready(self, model: Any, args: Any) -> None:
        """So that a refusal comes early, and a trainer can evaluate before it trains."""
        is_tested = self._manifest.rows.packed and not untestable_fault(model, args, self._manifest)
        needs_model = is_tested or self._pixels is not None
        if id(model) != self._model_id and (not needs_model or is_ready(model, args)):
            self.fit(model, args)

    def check_reference(self, reference: Any, args: Any) -> None:
        """DPO's reference model gets the same batches, and may be of another family or have another kernel."""
        if reference is None or self._format is None or id(reference) == self._reference_id:
            return
        if self._pixels:
            check_images(reference, args, self._pixels)
        fault, cause = None, None
        if self._manifest.rows.packed and not (fault := untestable_fault(reference, args, self._manifest)):
            fault, cause = _try_format(self._format, reference, args, self._manifest, self._pixels)
        if fault:
            raise VarprepError(
                f"ref_model can't score these rows as the model does: {fault}. Load it with the model's "
                "attn_implementation, or leave it out: the reference is then a copy of the model."
            ) from cause
        self._reference_id = id(reference)

    def __call__(self, rows: Rows) -> dict[str, Any]:
        if self._format is None:
            raise UsageError(
                "the model has not been tested for leaks, since it was not ready to run. Build the trainer first, and "
                "with DeepSpeed or FSDP train before you evaluate."
            )
        return (self._with_images or self._format)(rows)


def collator_for(manifest: RowsManifest, pixels: Pixels | None, args: Any) -> ModelCollator | None:
    """None for preference data without images, which TRL pads for itself."""
    if manifest.sides_in_row > 1 or not manifest.is_preference:
        return ModelCollator(manifest, pixels)
    if pixels is None:
        return None
    from varprep.integrations.trl import pair_collator

    return ModelCollator(manifest, pixels, pair_collator(pixels.pad_id, args))


def is_ready(model: Any, args: Any) -> bool:
    """Flash attention and other kernels run only on their device, and a sharded model only within its engine."""
    return bool(model.device.type == args.device.type) and not leaks.is_sharded(args)

"""A trainer's arguments, brought in line with a dataset's plan."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import accelerate
import transformers

from varprep.base import words
from varprep.errors import UsageError
from varprep.model.manifest import Manifest
from varprep.targets import advice

_METHODS = {"SFTConfig": "SFT", "DPOConfig": "DPO", "KTOConfig": "KTO", "RewardConfig": "Reward"}
_KINDS = {"DPO": "pairs", "Reward": "pairs", "KTO": "unpaired"}
_SIZE, _ACCUMULATION = "per_device_train_batch_size", "gradient_accumulation_steps"


class Setting(NamedTuple):
    name: str
    value: Any
    otherwise: str
    """What would go wrong with any other value, for the error message."""


def method_of(args: Any) -> str | None:
    """Which of TRL's trainers these arguments are for: SFT, DPO, KTO or Reward. None for transformers' own."""
    return next((_METHODS[kind.__name__] for kind in type(args).__mro__ if kind.__name__ in _METHODS), None)


def defaults(manifest: Manifest, model: Any) -> Any:
    """The arguments for a caller who gave none."""
    if advice.rows_of(manifest).target != "trl" and not manifest.is_preference:
        return transformers.TrainingArguments()
    import trl

    method = advice.trl_method(manifest) if is_language_model(model) else "Reward"
    return getattr(trl, f"{method}Config")(bf16=False)  # TRL's default fails on hardware without bfloat16


def is_language_model(model: Any) -> bool:
    return bool(model.can_generate() and not model.config.is_encoder_decoder)


def check_method(manifest: Manifest, args: Any) -> None:
    """Refuse the arguments of a trainer for another kind of data."""
    if _KINDS.get(method_of(args) or "") != (manifest.kind if manifest.is_preference else None):
        fitting = [f"{method}Config" for method, kind in _KINDS.items() if kind == manifest.kind]
        raise UsageError(
            f"{type(args).__name__} is not for {manifest.examples.noun}. "
            f"Pass {words.either(fitting or ['TrainingArguments', 'SFTConfig'])}."
        )
    if manifest.packs_pairs and method_of(args) == "Reward":
        raise UsageError("a reward model scores one answer a row, and these pairs are packed. Use `varprep pad`.")


def data_parallel_ranks(args: Any, model: Any) -> int:
    """The processes that get different rows. Those that share a model or a row count as one."""
    if args.n_gpu > 1:
        raise UsageError(
            f"one process sees {args.n_gpu} GPUs, so Trainer would multiply the batch size and cut batches apart. "
            "Launch with torchrun or `accelerate launch`, or set CUDA_VISIBLE_DEVICES to one GPU."
        )
    sizes = parallelism(args)
    sharing = (getattr(model, "tp_size", None) or sizes.tp_size) * sizes.cp_size * sizes.sp_size
    return int(args.world_size // sharing)


def parallelism(args: Any) -> Any:
    return args.parallelism_config or accelerate.ParallelismConfig()  # which reads what `accelerate launch` set


def step_rows(manifest: Manifest) -> int:
    """The rows of every step of a run. Raises `UsageError` if its phases differ in that."""
    if len(sizes := advice.step_sizes(manifest)) > 1:
        raise UsageError(
            f"Trainer has one step size, and this run's phases have {' and '.join(map(str, sizes))} rows a step. Plan "
            "them with the same number, train each as a run of its own, or use varprep.integrations.torch.loader."
        )
    return sizes[0]


def planned(args: Any, manifest: Manifest, ranks: int) -> Any:
    """A copy of `args` that follows the plan. A value that differs from its default and from the plan is refused."""
    changes: dict[str, Any] = {"remove_unused_columns": False}
    for name, value, otherwise in _settings(args, manifest, ranks):
        if _is_set(args, name) and getattr(args, name) != value:
            raise UsageError(f"{name}={getattr(args, name)!r} {otherwise}. Leave it out, or set it to {value!r}.")
        changes[name] = value
    for name in ("split_batches", "dispatch_batches"):
        if getattr(args.accelerator_config, name):
            raise UsageError(
                f"{name}=True would cut batches apart between the ranks. Take it out of accelerator_config."
            )
    if manifest.run:
        given = {name: getattr(args, name) for name in (_SIZE, _ACCUMULATION) if _is_set(args, name)}
        changes |= step_layout(given, manifest, ranks)
    if method := method_of(args):
        changes |= _lengths(args, manifest, method)
    if args.deepspeed:  # its "auto" values are derived when the arguments are made
        return dataclasses.replace(args, **changes)
    completed = copy.copy(args)  # making them anew would reset accelerate's state
    vars(completed).update(changes)
    return completed


def order_settings(manifest: Manifest, ranks: int) -> Iterator[Setting]:
    """The settings that matter only later in a run, or on resuming, so that its first batches don't show them."""
    if advice.has_order(manifest):
        yield Setting("dataloader_in_order", True, "would let the loader's workers change the order")
    if manifest.run:
        yield Setting("ignore_data_skip", False, "would train the first rows again after resuming")
        yield Setting("auto_find_batch_size", False, "could change the rows of a step")
    if ranks > 1 and not manifest.is_preference:
        yield Setting("average_tokens_across_devices", True, "would weigh a token by the rank that it falls on")


def _settings(args: Any, manifest: Manifest, ranks: int) -> Iterator[Setting]:
    yield from order_settings(manifest, ranks)
    if advice.has_order(manifest) or manifest.is_preference:
        yield Setting("train_sampling_strategy", "sequential", "would lose the planned order")
    if run := manifest.run:
        length = f"this run of {words.counted(run.steps, 'step')}, whose length `varprep repeat-epochs` sets"
        yield Setting("max_steps", run.steps, f"would not be one pass over {length}")
        yield Setting("num_train_epochs", 1, f"would not be one pass over {length}")
    if hasattr(args, "chat_template_path"):
        yield Setting("chat_template_path", None, "would not be the template that the rows were tokenized with")
    if manifest.packs_pairs:
        yield Setting("precompute_ref_log_probs", False, "stores one pair's scores for each row, and these are packed")
    if method_of(args) == "SFT":
        yield Setting("packing", False, "would pack rows that are ready")
        yield Setting("padding_free", False, "would replace the collator")
        yield Setting("assistant_only_loss", False, "needs text, and `varprep tokenize --train-on` has set the mask")
        yield Setting("shuffle_dataset", False, "would be ignored")


def _is_set(args: Any, name: str) -> bool:
    """Arguments don't record what their maker passed, so a value that equals its default counts as left out."""
    return bool(getattr(args, name) != type(args).__dataclass_fields__[name].default)


def step_layout(given: dict[str, int], manifest: Manifest, ranks: int) -> dict[str, int]:
    """A batch size and an accumulation that give each step its planned rows on this many ranks, keeping those given."""
    rows, fits_memory = step_rows(manifest), min(phase.batch_size for phase in manifest.phases)
    if rows % ranks:
        raise UsageError(
            f"a step of {words.counted(rows, 'row')} does not divide among {ranks} ranks. Launch a number that divides "
            f"it, or run `varprep repeat-epochs` again with --world-size {ranks}."
        )
    share = rows // ranks
    layouts = [{_SIZE: size, _ACCUMULATION: share // size} for size in range(share, 0, -1) if share % size == 0]
    fitting = [layout for layout in layouts if given.items() <= layout.items()]
    if not fitting:
        raise UsageError(
            f"{spelled(given)} can't make this run's step of {words.counted(rows, 'row')} on "
            f"{words.counted(ranks, 'rank')}. Leave both out, or set only {_SIZE}, to a divisor of {share}."
        )
    return next((layout for layout in fitting if layout[_SIZE] <= fits_memory), fitting[0])


def spelled(settings: dict[str, int]) -> str:
    return " and ".join(f"{name}={value}" for name, value in settings.items())


def _lengths(args: Any, manifest: Manifest, method: str) -> dict[str, Any]:
    """Keep TRL from cutting or dropping rows."""
    width = advice.rows_of(manifest).width
    if _is_set(args, "max_length") and args.max_length is not None and args.max_length < width:
        raise UsageError(
            f"max_length={args.max_length} is less than these rows' {width:,} tokens. Leave it out: --seq-len sets it."
        )
    if method == "SFT":
        return {"max_length": None, "dataset_kwargs": {**(args.dataset_kwargs or {}), "skip_prepare_dataset": True}}
    # TRL pads preference data for itself. Unless the user chose otherwise, all its batches get one shape.
    return {"max_length": None} | ({} if _is_set(args, "pad_to_multiple_of") else {"pad_to_multiple_of": width})

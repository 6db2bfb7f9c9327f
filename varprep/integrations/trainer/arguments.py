"""A trainer's arguments, brought in line with a dataset's plan."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import accelerate
import transformers

from varprep.base import words
from varprep.errors import UsageError
from varprep.integrations import least_versions
from varprep.model.manifest import Manifest, RowsManifest
from varprep.targets import advice

_METHODS = {"SFTConfig": "SFT", "DPOConfig": "DPO", "KTOConfig": "KTO", "RewardConfig": "Reward"}
_KINDS = {"DPO": "pairs", "Reward": "pairs", "KTO": "unpaired"}
_SIZE, _ACCUMULATION = "per_device_train_batch_size", "gradient_accumulation_steps"
_EVALUATION_SIZE = "per_device_eval_batch_size"


class Setting(NamedTuple):
    name: str
    value: Any
    otherwise: str
    """What would go wrong with any other value, for the error message."""


def method_of(args: Any) -> str | None:
    """Which of TRL's trainers these arguments are for: SFT, DPO, KTO or Reward. None for transformers' own."""
    return next((_METHODS[kind.__name__] for kind in type(args).__mro__ if kind.__name__ in _METHODS), None)


def defaults(manifest: RowsManifest, model: Any) -> Any:
    """The arguments for a caller who gave none."""
    if manifest.rows.target != "trl" and not manifest.is_preference:
        return transformers.TrainingArguments()
    least_versions.require("trl")
    import trl

    method = manifest.example_kind.method if is_language_model(model) else "Reward"
    return getattr(trl, f"{method}Config")(bf16=False)  # TRL's default fails on hardware without bfloat16


def is_language_model(model: Any) -> bool:
    return bool(model.can_generate() and not model.config.is_encoder_decoder)


def check_method(manifest: RowsManifest, args: Any) -> None:
    """Refuse the arguments of a trainer for another kind of data."""
    if method_of(args):
        least_versions.require("trl")
    if _KINDS.get(method_of(args) or "") != (manifest.kind if manifest.is_preference else None):
        fitting = [f"{method}Config" for method, kind in _KINDS.items() if kind == manifest.kind]
        raise UsageError(
            f"{type(args).__name__} is not for {manifest.example_kind.noun}. "
            f"Pass {words.either(fitting or ['TrainingArguments', 'SFTConfig'])}."
        )
    if manifest.images and method_of(args) == "Reward":
        raise UsageError("TRL's RewardTrainer takes no images, and these pairs have some. Train them with a DPOConfig.")
    if manifest.sides_in_row > 1 and method_of(args) == "Reward":
        raise UsageError("a reward model scores one answer a row, and these pairs are packed. Use `varprep pad`.")


def sequence_parallelism(args: Any) -> str | None:
    """The kind of parallelism by which ranks divide each row among themselves, if any."""
    sizes = args.parallelism_config or accelerate.ParallelismConfig()  # which reads what `accelerate launch` set
    if sizes.cp_size > 1:
        return "context parallelism"
    return "sequence parallelism" if sizes.sp_size > 1 else None


def uses_fsdp(args: Any) -> bool:
    return bool(args.fsdp or accelerate.utils.parse_flag_from_env("ACCELERATE_USE_FSDP"))


def step_rows(manifest: Manifest) -> int:
    """The rows of every step of a run. Raises `UsageError` if its phases differ in that."""
    if len(sizes := advice.step_sizes(manifest)) > 1:
        raise UsageError(
            f"Trainer has one step size, and this run's phases have {' and '.join(map(str, sizes))} rows a step. Plan "
            "them with the same number, train each as a run of its own, or use varprep.integrations.torch.loader."
        )
    return sizes[0]


def complete(args: Any, manifest: RowsManifest, model: Any) -> Any:
    """A copy of `args` that follows the plan. A value that differs from its default and from the plan is refused."""
    changes: dict[str, Any] = {"remove_unused_columns": False}
    for name, value, otherwise in _settings(args, manifest):
        if _is_set(args, name) and getattr(args, name) != value:
            raise UsageError(f"{name}={getattr(args, name)!r} {otherwise}. Leave it out, or set it to {value!r}.")
        changes[name] = value
    for name in ("split_batches", "dispatch_batches"):
        if getattr(args.accelerator_config, name):
            raise UsageError(
                f"{name}=True would cut batches apart between the ranks. Take it out of accelerator_config."
            )
    if manifest.run:
        changes["dataloader_drop_last"] = False  # it could only drop validation rows
        try:
            changes |= step_layout(given_sizes(args), manifest, args.world_size)
        except UsageError:
            if args.world_size == 1:  # of several processes, fewer may be data-parallel: `follow_ranks` will know
                raise
    if method := method_of(args):
        changes |= _length_settings(args, manifest, method)
    if _has_unused_weights(model, args):
        changes["ddp_find_unused_parameters"] = True
    completed = copy.copy(args)  # making them anew would reset accelerate's state
    vars(completed).update(changes)
    return completed


def _has_unused_weights(model: Any, args: Any) -> bool:
    """Text never reaches the image model of a multimodal checkpoint, and DDP would wait for its gradients.

    DDP can't look for such weights under reentrant checkpointing, so there the user must freeze them.
    """
    is_reentrant = (args.gradient_checkpointing_kwargs or {}).get("use_reentrant")
    is_multimodal = model.config.get_text_config() is not model.config
    return is_multimodal and args.ddp_find_unused_parameters is None and not is_reentrant


def batch_sizes(args: Any) -> dict[str, int]:
    """Those of training and of evaluation, and the accumulation."""
    return {name: getattr(args, name) for name in (_SIZE, _ACCUMULATION, _EVALUATION_SIZE)}


def given_sizes(args: Any) -> dict[str, int]:
    return {name: value for name, value in batch_sizes(args).items() if _is_set(args, name)}


def check_unchanged(trainer: Any, manifest: RowsManifest) -> None:
    """Refuse what was set on a trainer's arguments after `complete`, if that would have refused it."""
    args = trainer.args
    for name, value, otherwise in _settings(args, manifest):
        if getattr(args, name) != value:
            raise UsageError(
                f"{name}={getattr(args, name)!r} {otherwise}. `trainer_inputs` set it to {value!r}: keep that."
            )
    if args.train_batch_size != trainer._train_batch_size:
        raise UsageError(
            f"{_SIZE} was changed after the trainer was built, and Trainer would ignore that. "
            "Set it in the arguments that you pass to `trainer_inputs`."
        )


def follow_ranks(trainer: Any, given: dict[str, int], manifest: RowsManifest, ranks: int) -> None:
    """Give a trainer that is built the batch sizes and the accumulation for its data-parallel ranks."""
    args = trainer.args
    if manifest.run:
        vars(args).update(step_layout(given, manifest, ranks))
        trainer._train_batch_size = args.train_batch_size
    if _EVALUATION_SIZE not in given:
        args.per_device_eval_batch_size = args.per_device_train_batch_size
    if manifest.run and trainer.is_deepspeed_enabled:  # it has a copy of them, as transformers derives it
        size, accumulation = args.per_device_train_batch_size, args.gradient_accumulation_steps
        trainer.accelerator.state.deepspeed_plugin.hf_ds_config.config.update(
            train_micro_batch_size_per_gpu=size,
            gradient_accumulation_steps=accumulation,
            train_batch_size=size * accumulation * args.world_size,
        )


def order_settings(manifest: Manifest, ranks: int) -> Iterator[Setting]:
    """The settings that matter only later in a run, or on resuming, so that its first batches don't show them."""
    if advice.has_order(manifest):
        yield Setting("dataloader_in_order", True, "would let the loader's workers change the order")
    if manifest.run:
        yield Setting("ignore_data_skip", False, "would train the first rows again after resuming")
        yield Setting("auto_find_batch_size", False, "could change the rows of a step")
    if ranks > 1 and not manifest.is_preference:
        yield Setting("average_tokens_across_devices", True, "would weigh a token by the rank that it falls on")


def _settings(args: Any, manifest: RowsManifest) -> Iterator[Setting]:
    yield from order_settings(manifest, args.world_size)
    if advice.has_order(manifest) or manifest.is_preference:
        yield Setting("train_sampling_strategy", "sequential", "would lose the planned order")
    if run := manifest.run:
        length = f"this run of {words.counted(run.steps, 'step')}, whose length `varprep repeat-epochs` sets"
        yield Setting("max_steps", run.steps, f"would not be one pass over {length}")
        yield Setting("num_train_epochs", 1, f"would not be one pass over {length}")
    if hasattr(args, "chat_template_path"):
        yield Setting("chat_template_path", None, "would not be the template that the rows were tokenized with")
    if manifest.sides_in_row > 1:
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
    rows, planned_size = step_rows(manifest), min(phase.batch_size for phase in manifest.phases)
    if rows % ranks:
        raise UsageError(
            f"a step of {words.counted(rows, 'row')} does not divide among {ranks} ranks. Launch a number that divides "
            f"it, or run `varprep repeat-epochs` again with --world-size {ranks}."
        )
    share, given = rows // ranks, {name: value for name, value in given.items() if name != _EVALUATION_SIZE}
    layouts = [{_SIZE: size, _ACCUMULATION: share // size} for size in range(share, 0, -1) if share % size == 0]
    fitting = [layout for layout in layouts if given.items() <= layout.items()]
    if not fitting:
        raise UsageError(
            f"{format_settings(given)} can't make this run's step of {words.counted(rows, 'row')} on "
            f"{words.counted(ranks, 'rank')}. Leave both out, or set only {_SIZE}, to a divisor of {share}."
        )
    return next((layout for layout in fitting if layout[_SIZE] <= planned_size), fitting[0])


def format_settings(settings: dict[str, int]) -> str:
    return " and ".join(f"{name}={value}" for name, value in settings.items())


def _length_settings(args: Any, manifest: RowsManifest, method: str) -> dict[str, Any]:
    """Keep TRL from cutting or dropping rows."""
    width = manifest.rows.width
    if _is_set(args, "max_length") and args.max_length is not None and args.max_length < width:
        raise UsageError(
            f"max_length={args.max_length} is less than these rows' {width:,} tokens. Leave it out: --seq-len sets it."
        )
    if method == "SFT":
        return {"max_length": None, "dataset_kwargs": {**(args.dataset_kwargs or {}), "skip_prepare_dataset": True}}
    return {"max_length": None}

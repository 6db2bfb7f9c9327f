"""Reaching a trainer that is built: finding it, asking it how it runs, and adjusting its methods."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import transformers

from varprep.errors import UsageError


class WhenBuilt(transformers.TrainerCallback):  # type: ignore[misc]
    """Calls `action` with the trainer that is given this callback, at the end of `Trainer.__init__`."""

    def __init__(self, action: Callable[[Any], None]) -> None:
        self._action = action

    def on_init_end(self, *given: Any, **parts: Any) -> None:
        # Callbacks are given a trainer's parts but never the trainer, so it is looked up among the callers.
        frame = inspect.currentframe()
        while frame and not isinstance(frame.f_locals.get("self"), transformers.Trainer):
            frame = frame.f_back
        if frame is None:
            raise UsageError("the `callbacks` of `trainer_inputs` are for transformers' Trainer and its subclasses.")
        self._action(frame.f_locals["self"])


class WhenTrainingBegins(transformers.TrainerCallback):  # type: ignore[misc]
    """By then the model is on its device, with its final kernels, and DeepSpeed or FSDP have taken it over."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_train_begin(self, *given: Any, **parts: Any) -> None:
        self._action()


def wrap(trainer: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Put `wrapper` in place of one trainer's method. It gets that method first, and then the call's arguments."""
    setattr(trainer, name, functools.partial(wrapper, getattr(trainer, name)))


def data_parallel_ranks(trainer: Any) -> int:
    """The processes that train different rows. Those that share a model or a row count as one."""
    args = trainer.args
    if args.n_gpu > 1:
        raise UsageError(
            f"one process sees {args.n_gpu} GPUs, so Trainer would multiply the batch size and cut batches apart. "
            "Launch with torchrun or `accelerate launch`, or set CUDA_VISIBLE_DEVICES to one GPU."
        )
    return int(trainer.get_total_train_batch_size(args) // (args.train_batch_size * args.gradient_accumulation_steps))

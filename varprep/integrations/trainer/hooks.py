"""Reaching a trainer: being told when it is built, asking it how it runs, and adjusting its methods."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import transformers

from varprep.errors import UsageError

_ACTIONS: dict[int, Callable[[Any], None]] = {}
"""By the `id` of a dataset or of arguments, for as long as those exist."""


def when_built(action: Callable[[Any], None], train_dataset: Any, args: Any) -> None:
    """Call `action` with a trainer that is given this dataset or these arguments, at the end of `Trainer.__init__`.

    A callback would be lost, with no error, whenever a user passed `callbacks` of their own.
    """
    _extend_trainer_init()
    for part in (train_dataset, args):
        _ACTIONS[id(part)] = action
        weakref.finalize(part, _ACTIONS.pop, id(part), None)


@functools.cache
def _extend_trainer_init() -> None:
    original = transformers.Trainer.__init__

    @functools.wraps(original)
    def init(trainer: Any, *given: Any, **options: Any) -> None:
        original(trainer, *given, **options)
        by_args = _ACTIONS.pop(id(trainer.args), None)  # a later trainer may take these arguments for other data
        if action := _ACTIONS.get(id(trainer.train_dataset), by_args):
            action(trainer)

    transformers.Trainer.__init__ = init


def when_training_begins(trainer: Any, action: Callable[[], None]) -> None:
    """By then the model is on its device, with its final kernels, and DeepSpeed or FSDP have taken it over."""
    trainer.callback_handler.callbacks.append(_AtStart(action))  # `add_callback` warns of a second one of a class


class _AtStart(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def on_train_begin(self, *given: Any, **parts: Any) -> None:
        self._action()


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Put `wrapper` in place of one object's method. It gets that method first, and then the call's arguments."""
    setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))


def data_parallel_ranks(trainer: Any) -> int:
    """The processes that train different rows. Those that share a model or a row count as one."""
    args = trainer.args
    if args.n_gpu > 1:
        raise UsageError(
            f"one process sees {args.n_gpu} GPUs, so Trainer would multiply the batch size and cut batches apart. "
            "Launch with torchrun or `accelerate launch`, or set CUDA_VISIBLE_DEVICES to one GPU."
        )
    return int(trainer.get_total_train_batch_size(args) // (args.train_batch_size * args.gradient_accumulation_steps))

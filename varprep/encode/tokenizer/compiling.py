"""Compiles a tokenizer.json, once in each process.

That takes as long as importing the rest of varprep, and doesn't hold Python's lock. So a command starts it first.
"""

import contextlib
import functools
import os
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from varprep.encode.tokenizer.finding import TOKENIZER

IS_FAST = not tokenizers.__version__.startswith("0.")
_DROPOUT = re.compile(rb'"dropout":\s*[01]\.\d+')

_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Compiled(NamedTuple):
    core: Any
    """The library's tokenizer, set to neither cut nor pad."""
    normalizes: bool
    continuation: str
    is_bpe: bool
    saved_pad_token: str | None


def compile_tokenizer(definition: bytes, extra: Sequence[Any] = ()) -> Compiled:
    """`extra` are tokens to add, as named tuples of `AddedToken`'s arguments."""
    with _lock:
        return _compile(definition, tuple(extra))


def start(name: object) -> None:
    """Begin on a local tokenizer in the background. Whatever is wrong with it is reported when it is loaded."""

    def work() -> None:
        with contextlib.suppress(Exception):
            path = Path(str(name)).expanduser()
            compile_tokenizer((path / TOKENIZER if path.is_dir() else path).read_bytes())

    if os.path.isdir(str(name)) or os.path.isfile(str(name)):
        threading.Thread(target=work).start()


@functools.lru_cache(maxsize=8)
def _compile(definition: bytes, extra: tuple[Any, ...]) -> Compiled:
    # With dropout, the same text would get other ids on every run.
    steady = _DROPOUT.sub(b'"dropout":null', definition, count=1)
    editable: Any = tokenizers.Tokenizer.from_str(steady.decode("utf-8-sig"))
    if extra:
        editable.add_tokens([tokenizers.AddedToken(**token._asdict()) for token in extra])
    model, padding = editable.model, editable.padding
    pad_token = padding and (padding.pad_token if IS_FAST else padding["pad_token"])
    if IS_FAST:
        editable.truncation = editable.padding = None
    else:
        editable.no_truncation()
        editable.no_padding()
    return Compiled(
        editable.compile() if IS_FAST else editable,
        editable.normalizer is not None,
        getattr(model, "continuing_subword_prefix", None) or "",
        type(model).__name__ == "BPE",
        pad_token,
    )

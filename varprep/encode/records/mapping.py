"""`--map`: a function of the user's that reshapes each record before varprep reads it."""

import contextlib
import functools
import importlib
import inspect
import os
import pickle
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from varprep.base import digests, words
from varprep.base.frozen import frozen
from varprep.errors import RecordError, UsageError
from varprep.options.encoding import MapFunction

_Function = Callable[[Any], Any]
_printing = threading.RLock()


@dataclass
class MappedRecords:
    records: list[dict[str, Any]] = field(default_factory=list)
    origins: list[int] = field(default_factory=list)
    """For each record, the index of the one that it was made from."""
    bad: dict[int, RecordError] = field(default_factory=dict)
    left_out: int = 0

    def without(self, origins: set[int]) -> "MappedRecords":
        places = [place for place, origin in enumerate(self.origins) if origin not in origins]
        return MappedRecords(
            [self.records[at] for at in places], [self.origins[at] for at in places], self.bad, self.left_out
        )


@frozen
class RecordMap:
    """A file's code travels with it, so a worker needs no copy of the file, and runs exactly what the digest is of."""

    name: str
    digest: str
    path: str
    source: bytes | None = None
    given: _Function | None = None

    @classmethod
    def of(cls, option: str | _Function) -> "RecordMap":
        """Reads the file, and runs none of it."""
        assert isinstance(option, str)
        name = os.path.basename(option)
        if isinstance(option, MapFunction):
            path = getattr(getattr(option.function, "__code__", None), "co_filename", "")
            try:
                text = inspect.getsource(option.function)
            except (OSError, TypeError):
                text = ""
            return cls(name, digests.of_values(name, text), path, given=option.function)
        path, _, function = option.rpartition(":")
        try:
            source = Path(path).read_bytes()
        except OSError as error:
            raise UsageError(f"--map {path}: {error.strerror}. Check the path.") from None
        return cls(name, digests.of_bytes(function.encode(), b":", source), os.path.abspath(path), source)

    @property
    def is_repeatable(self) -> bool:
        """Whether the digest covers all that it does. A callable may depend on any variable of its program."""
        return self.given is None

    def __reduce__(self) -> tuple[Any, ...]:
        if self.given is None:
            return RecordMap, (self.name, self.digest, self.path, self.source)
        # Only a cluster pickles it, and Dask brings this package.
        cloudpickle = importlib.import_module("cloudpickle")

        return _unpickled, (self.name, self.digest, self.path, cloudpickle.dumps(self.given))

    def apply(self, records: Sequence[Mapping[str, Any]]) -> MappedRecords:
        mapped = MappedRecords()
        # Standard output may be the pipe that carries the examples.
        with _printing, contextlib.redirect_stdout(sys.stderr):
            function = self.given or _load(self.path, self.name.rpartition(":")[2], self.source)
            for index, record in enumerate(records):
                try:
                    made = self._records(function, record)
                except RecordError as error:
                    mapped.bad[index] = error
                    continue
                mapped.records += made
                mapped.origins += [index] * len(made)
                if not made:
                    mapped.left_out += 1
        return mapped

    def _records(self, function: _Function, record: Mapping[str, Any]) -> list[dict[str, Any]]:
        try:
            result = function(record)
            # A generator may yield one dict again and again, changing it in between.
            made = result if isinstance(result, list | tuple | Iterator) else [result]
            records = [dict(one) if isinstance(one, Mapping) else one for one in made if one is not None]
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:
            raise RecordError(
                "--map failed", f"{_failure(error, self.path)}. Fix the function or the record."
            ) from None
        for one in records:
            if not isinstance(one, dict) or not all(isinstance(key, str) for key in one):
                raise RecordError(
                    "--map failed",
                    f"{self.name} gave a value of the type {type(one).__name__}. "
                    "Return a dict with names for keys, a list of such dicts, or None.",
                )
        return records


def _unpickled(name: str, digest: str, path: str, function: bytes) -> RecordMap:
    return RecordMap(name, digest, path, given=pickle.loads(function))


@functools.lru_cache(maxsize=8)
def _load(path: str, name: str, source: bytes) -> _Function:
    module = types.ModuleType(f"_varprep_map_{digests.of_bytes(source)}")
    module.__file__ = path
    sys.modules[module.__name__] = module  # dataclasses look their module up
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise UsageError(f"--map: {_failure(error, path)}. Fix the file.") from None
    function: _Function | None = getattr(module, name, None)
    if not callable(function):
        raise UsageError(f"--map: {os.path.basename(path)} has no function {name!r}. Check the name.")
    return function


def _failure(error: BaseException, path: str) -> str:
    """The exception, and the last line of the user's file that it passed through."""
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code.co_filename == path]
    cause = str(error)
    if isinstance(error, SyntaxError) and error.filename == path:
        lines, cause = [error.lineno or 1], error.msg
    place = f"{os.path.basename(path)} line {lines[-1]}" if lines else "the function of --map"
    cause = words.printable(" ".join(cause.split())[:200]).rstrip(".")
    return f"{place} raised {type(error).__name__}{': ' if cause else ''}{cause}"

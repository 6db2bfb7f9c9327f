"""A NumPy array on which ordinary NumPy stays within `--memory`.

The long columns of a table are of this class. Arithmetic, comparisons, indexing and the functions in `_FUNCTIONS` give
NumPy's results, worked out a chunk at a time by `large`, and a long result is again of this class. Any other function
still gives NumPy's result, in memory, with a `MemoryLimitWarning`: users don't see that, and the tests of memory do.
"""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from varprep.base import large
from varprep.base.large import Array

_Value = TypeVar("_Value")
_PART_CHUNKS = 4  # what is worked on at once may be somewhat longer than a chunk, and is plain NumPy


class MemoryLimitWarning(ResourceWarning):
    pass


def is_long(count: int) -> bool:
    """Whether plain NumPy on so many entries could exceed the memory limit."""
    return count > _PART_CHUNKS * large.CHUNK and not large.fits(8 * count)


def as_large_array(values: _Value) -> _Value:
    """A long array of one dimension as a `LargeArray`. Anything else as it is."""
    return cast(Any, values).view(LargeArray) if _is_long_array(values) else values


def _is_long_array(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.ndim == 1 and is_long(len(values))


def _result(values: Array) -> Array:
    """`large` gives one value repeated as a read-only view, where NumPy's results can be written to."""
    return as_large_array(values if values.flags.writeable else large.copy(values))


def _plain(value: Any) -> Any:
    if isinstance(value, LargeArray):
        return value.view(np.ndarray)
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def _entry_by_entry(function: Callable[..., Array], *arguments: Any, **options: Any) -> Any:
    """For a function that treats each entry on its own. Its arguments are arrays of one length, and single values."""
    places = [place for place, argument in enumerate(arguments) if np.ndim(argument)]
    if len({np.shape(arguments[place]) for place in places}) > 1:
        return NotImplemented

    def of(*chunks: Array) -> Array:
        given = dict(zip(places, chunks, strict=True))
        return function(*(given.get(place, argument) for place, argument in enumerate(arguments)), **options)

    return large.compute(of, *(arguments[place] for place in places))


def _select(marks: Array, values: Array) -> Array:
    return large.compute(np.extract, marks, values)


def _sort(values: Array) -> Array:
    ordered = large.copy(values)
    ordered.sort()
    return ordered


def _argsort(values: Array, kind: str = "stable") -> Any:
    return large.argsort(values) if values.dtype.kind in "biu" else NotImplemented


def _concatenate(parts: list[Any]) -> Any:
    arrays = [np.atleast_1d(part) for part in parts]
    dtype = np.result_type(*arrays)
    if any(array.ndim > 1 for array in arrays):
        return NotImplemented
    return large.concatenate(np.array(some, dtype) for array in arrays for (some,) in large.each(array))


def _cumsum(values: Array, dtype: Any = np.int64) -> Any:
    return large.cumsum(values) if values.dtype.kind in "bi" and dtype == np.int64 else NotImplemented


def _isin(values: Array, among: Any) -> Any:
    among = np.asarray(among)
    if _is_long_array(among) and values.dtype.kind in "iu" and values.dtype == among.dtype:
        return large.isin(values, among)
    return large.compute(lambda some: np.isin(some, among), values)


def _bincount(values: Array, weights: Array | None = None, minlength: int = 0) -> Any:
    if weights is not None and weights.dtype.kind == "f":
        return NotImplemented
    counts = large.bincount(values, max(int(values.max()) + 1, minlength), weights)
    return counts if weights is None else large.copy(counts, np.float64)


def _searchsorted(ordered: Array, values: Any, side: Any = "left") -> Any:
    if not np.ndim(values):
        return ordered.searchsorted(values, side)
    return _entry_by_entry(ordered.searchsorted, np.asarray(values), side=side)


_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.append: lambda one, other: _concatenate([one, other]),
    np.argsort: _argsort,
    np.bincount: _bincount,
    np.clip: lambda values, low, high: _entry_by_entry(np.clip, values, low, high),
    np.concatenate: _concatenate,
    np.copy: large.copy,
    np.cumsum: _cumsum,
    np.diff: lambda values: large.compute(np.subtract, values[1:], values[:-1]),
    np.extract: _select,
    np.flatnonzero: lambda values: large.where(np.asarray, values),
    np.isin: _isin,
    np.repeat: lambda values, counts: large.repeat(values, np.broadcast_to(counts, len(values))),
    np.searchsorted: _searchsorted,
    np.sort: _sort,
    np.unique: large.unique,
    np.where: lambda marks, one, other: _entry_by_entry(np.where, marks, one, other),
    np.zeros_like: lambda values, dtype=None: large.zeros(len(values), dtype or values.dtype),
}
_NEED_NO_MEMORY = {
    np.all,
    np.any,
    np.argmax,
    np.argmin,
    np.count_nonzero,
    np.max,
    np.mean,
    np.min,
    np.ndim,
    np.shape,
    np.sum,
}


def _call(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    arguments, options = _plain(arguments), {name: _plain(value) for name, value in options.items()}
    given = (item for one in (*arguments, *options.values()) for item in (one if type(one) in (list, tuple) else [one]))
    if function in _NEED_NO_MEMORY or not any(map(_is_long_array, given)):
        return function(*arguments, **options)
    if (own := _FUNCTIONS.get(function)) and _takes(own, arguments, options):
        result = own(*arguments, **options)
        if result is not NotImplemented:
            return _result(result)
    _warn(function.__name__)
    return function(*arguments, **options)


def _takes(function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **options)
    except TypeError:
        return False
    return True


def _warn(name: str) -> None:
    remedy = "Use the table's `compute`, `filter`, `sort` or `group_by`, which work on a part at a time."
    warnings.warn(f"`{name}` holds a whole column in memory. {remedy}", MemoryLimitWarning, stacklevel=4)


class LargeArray(np.ndarray):
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        inputs, options = _plain(inputs), {name: _plain(value) for name, value in options.items()}
        function = getattr(ufunc, method)
        if method in ("reduce", "at") or not any(map(_is_long_array, inputs)):
            return function(*inputs, **options)
        if "out" in options:
            return as_large_array(function(*inputs, **options))
        if method == "__call__" and ufunc.nout == 1 and "where" not in options:
            result = _entry_by_entry(function, *inputs, **options)
            if result is not NotImplemented:
                return _result(result)
        _warn(f"{ufunc.__name__}.{method}")
        return function(*inputs, **options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return _call(function, *arguments, **options)

    def __getitem__(self, chosen: Any) -> Any:
        values, chosen = self.view(np.ndarray), _plain(chosen)
        if values.ndim == 1 and _is_long_array(chosen):
            return _result(_select(chosen, values) if chosen.dtype == np.bool_ else large.take(values, chosen))
        return as_large_array(values[chosen])

    def astype(self, dtype: Any, *_: Any, copy: bool = True) -> Any:  # type: ignore[override]
        return as_large_array(large.copy(_plain(self), dtype)) if copy or self.dtype != dtype else self

    def copy(self) -> Any:  # type: ignore[override]
        return _call(np.copy, self)

    def argsort(self, *arguments: Any, **options: Any) -> Any:
        return _call(np.argsort, self, *arguments, **options)

    def cumsum(self, *arguments: Any, **options: Any) -> Any:
        return _call(np.cumsum, self, *arguments, **options)

    def nonzero(self) -> Any:
        return (_call(np.flatnonzero, self),)

    def repeat(self, *arguments: Any, **options: Any) -> Any:
        return _call(np.repeat, self, *arguments, **options)

    def tolist(self) -> Any:
        if _is_long_array(self):
            _warn("tolist")
        return _plain(self).tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)

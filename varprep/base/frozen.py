"""`@frozen` declares a dataclass whose fields never change, in a fifth of the time of `@dataclass(frozen=True)`.

That one compiles six methods for each class, and a command declares nearly two hundred. Here only `__init__` is
compiled, and all classes share the rest. As with `Final`, it is mypy that refuses an assignment.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, overload

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):  # `typing` has it from Python 3.11, and only type checkers read it
        return lambda function: function


_Class = TypeVar("_Class", bound=type)


@overload
def frozen(cls: _Class, /) -> _Class: ...
@overload
def frozen(*, kw_only: bool = False, eq: bool = True) -> Callable[[_Class], _Class]: ...
@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(cls: type | None = None, /, *, kw_only: bool = False, eq: bool = True) -> Any:
    if cls is None:
        return functools.partial(frozen, kw_only=kw_only, eq=eq)
    cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` would work out a signature to put there
    shared: dict[str, object] = {"__repr__": _repr}
    if eq:
        shared |= {"__eq__": _equals, "__hash__": _hash}
    for name, method in shared.items():
        if vars(cls).get(name) is None:
            setattr(cls, name, method)
    return dataclasses.dataclass(cls, kw_only=kw_only, eq=False, repr=False)


@functools.cache
def _compared(cls: type) -> Callable[[object], object]:
    return operator.attrgetter("__class__", *(field.name for field in dataclasses.fields(cls) if field.compare))


def _equals(self: Any, other: object) -> Any:
    values = _compared(self.__class__)
    return values(self) == values(other) if type(other) is type(self) else NotImplemented


def _hash(self: Any) -> int:
    return hash(_compared(self.__class__)(self))


def _repr(self: Any) -> str:
    shown = (f"{field.name}={getattr(self, field.name)!r}" for field in dataclasses.fields(self) if field.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"

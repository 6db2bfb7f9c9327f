"""How an option is declared, and how a value from a flag, a recipe or a Python call is checked."""

import dataclasses
import json
import math
import operator
import os
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, TypeVar

from varprep.base.frozen import frozen
from varprep.errors import UsageError

PathLike = str | os.PathLike[str]


@frozen
class Kind:
    """A type of value. `convert` takes a flag's text or a Python value, and raises `ValueError` with what it wants."""

    metavar: str
    convert: Callable[[Any], Any]
    choices: tuple[str, ...] = ()
    is_flag: bool = False
    repeats: bool = False
    """The flag may be given several times."""
    is_path: bool = False
    """In a recipe it is relative to the recipe."""
    may_be_path: bool = False
    """In a recipe it is relative to the recipe if such a file exists, and otherwise a name on the Hub."""


def option(kind: Kind, help: str, default: Any = None, *, required: bool = False, alias: str | None = None) -> Any:
    """Declare a field of an `Options` class. `alias` is a second name; one letter makes a short flag."""
    return dataclasses.field(
        default=default, metadata={"kind": kind, "help": help, "required": required, "alias": alias}
    )


def flag_name(name: str) -> str:
    return f"-{name}" if len(name) == 1 else f"--{name.replace('_', '-')}"


@frozen(kw_only=True)
class Options:
    """A set of options whose values are checked and normalized when it is made. None stands for the default."""

    @classmethod
    def from_keywords(cls: type["Declared"], given: Mapping[str, Any]) -> "Declared":
        """Like calling the class, but an option may go by its second name."""
        named = dict(given)
        for field in dataclasses.fields(cls):
            if (alias := field.metadata["alias"]) in named:
                if field.name in named:
                    raise UsageError(f"{flag_name(field.name)} and {flag_name(alias)} are one option. Give it once.")
                named[field.name] = named.pop(alias)
        return cls(**named)

    def only(self, group: type["Declared"]) -> "Declared":
        """Those of these options that belong to `group`."""
        return group(**{field.name: getattr(self, field.name) for field in dataclasses.fields(group)})

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, kind = getattr(self, field.name), field.metadata["kind"]
            if value is None and field.metadata["required"]:
                raise UsageError(f"{flag_name(field.name)} is required. {field.metadata['help']}")
            try:
                object.__setattr__(self, field.name, field.default if value is None else kind.convert(value))
            except ValueError as wanted:
                raise UsageError(f"{flag_name(field.name)} takes {wanted}, not {value!r}.") from None


Declared = TypeVar("Declared", bound=Options)

_SCALES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_NUMBER = r"(-?\d[\d_]*(?:\.\d+)?(?:e\+?\d{1,2})?)"


def whole(least: int = 1, most: int = 2**62, metavar: str = "N", *, scaled: bool = False) -> Kind:
    """A whole number. With `scaled`, 1.5B means 1,500,000,000; a width is never scaled, since 32k could be either."""
    wanted = f"a whole number from {least:,}" + (f" to {most:,}" if most < 2**62 else " up")

    def convert(value: Any) -> int:
        number: Any = None
        if hasattr(value, "__index__") and not isinstance(value, bool):
            number = operator.index(value)
        elif (match := re.fullmatch(_NUMBER + "([kmbt]?)", str(value).strip().lower())) and (scaled or not match[2]):
            number = Decimal(match[1].replace("_", "")) * _SCALES[match[2]]
        if number is None or number != int(number) or not least <= number <= most:
            raise ValueError(wanted)
        return int(number)

    return Kind(metavar, convert)


def real(wanted: str, holds: Callable[[float], bool], metavar: str) -> Kind:
    def convert(value: Any) -> float:
        try:
            number = float(value)
        except (TypeError, ValueError):
            raise ValueError(wanted) from None
        if isinstance(value, bool) or not math.isfinite(number) or not holds(number):
            raise ValueError(wanted)
        return int(number) if number.is_integer() else number

    return Kind(metavar, convert)


def positive(metavar: str) -> Kind:
    return real("a number above 0", lambda number: number > 0, metavar)


def choice(*choices: str) -> Kind:
    def convert(value: Any) -> str:
        if value not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return str(value)

    return Kind("|".join(choices), convert, choices)


def text(metavar: str) -> Kind:
    def convert(value: Any) -> str:
        if not isinstance(value, str):
            raise ValueError("text")
        return value

    return Kind(metavar, convert)


def path(metavar: str, *, or_name: bool = False) -> Kind:
    def convert(value: Any) -> str:
        if not isinstance(value, str | os.PathLike) or not os.fspath(value):
            raise ValueError("a path")
        return os.path.expanduser(str(os.fspath(value)))

    return Kind(metavar, convert, is_path=not or_name, may_be_path=or_name)


def several(kind: Kind) -> Kind:
    """Any number of values: a flag given again and again, a list, or one value alone."""

    def convert(value: Any) -> tuple[Any, ...]:
        value = value.tolist() if hasattr(value, "tolist") else value  # a NumPy array
        return tuple(map(kind.convert, value if isinstance(value, list | tuple) else [value]))

    return dataclasses.replace(kind, convert=convert, repeats=True)


def comma_list(kind: Kind, metavar: str) -> Kind:
    def convert(value: Any) -> tuple[Any, ...]:
        try:
            return tuple(several(kind).convert(value.split(",") if isinstance(value, str) else value))
        except ValueError as wanted:
            raise ValueError(f"a list with commas, each {wanted}") from None

    return Kind(metavar, convert)


def parse_size(value: Any) -> int:
    """Bytes, from a number or from text such as 512MB (powers of 1,000) or 2GiB (powers of 1,024)."""
    match = re.fullmatch(_NUMBER + r"\s*(?:([kmgt])(i?))?b?", str(value).strip().lower())
    if match:
        scale = (1024 if match[3] else 1000) ** (" kmgt".index(match[2] or " "))
        if (count := int(Decimal(match[1].replace("_", "")) * scale)) > 0:
            return count
    raise ValueError("a size such as 512MB or 2GiB")


def _switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def _assignments(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    found = {}
    for item in value if isinstance(value, list | tuple) else [value]:
        key, equals, written = str(item).partition("=")
        if not key or not equals:
            raise ValueError("KEY=VALUE")
        try:
            # Left as text, Python's False would count as true in a template.
            found[key] = json.loads({"True": "true", "False": "false", "None": "null"}.get(written, written))
        except ValueError:
            found[key] = written
    return found


SIZE = Kind("SIZE", parse_size)
SWITCH = Kind("", _switch, is_flag=True)
ASSIGNMENTS = Kind("KEY=VALUE", _assignments, repeats=True)
FRACTION = real("a fraction from 0 to 1", lambda number: 0 <= number <= 1, "FRACTION")
WIDTH = whole(2, 2**24)

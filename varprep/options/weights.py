"""The forms that the weights of a mixture may take: in order or by name, in groups, and in passes."""

import collections
import re
from collections.abc import Mapping
from typing import Any

from varprep.options.declare import Kind, real

_LARGEST = 1e18
"""Sums and ratios of weights within this range neither overflow nor vanish."""
_NUMBER = real(
    "a number from 1e-18 to 1e18, or 0, or passes written as 2x",
    lambda number: number == 0 or 1 / _LARGEST <= number <= _LARGEST,
    "W",
)
_FORMS = (
    "numbers with commas, as in 7,3; names with numbers, as in web=7,math=3; or groups, as in "
    "{web: {weight: 7, of: {dclm: 3, fineweb: 1}}, math: 3}"
)

Amount = float | str
"""A weight, or passes written as "2x"."""
Weights = tuple[Amount, ...] | dict[str, Any]
"""In order, or by name. A group is `{"weight": amount, "of": {...}}`, and a weight of None in it is by size."""


def passes_in(amount: Amount | None) -> float | None:
    return float(amount[:-1]) if isinstance(amount, str) else None


def amount(value: Any) -> Amount:
    if isinstance(value, Mapping) and value.keys() in ({"passes"}, {"weight"}):
        value = f"{value['passes']}x" if "passes" in value else value["weight"]
    if isinstance(value, str) and (match := re.fullmatch(r"\s*(\S+?)\s*[xX]\s*", value)):
        return f"{_NUMBER.convert(match[1])}x"
    number: float = _NUMBER.convert(value)
    return number


def _entry(name: str, value: Any) -> Any:
    if value is None:
        raise ValueError(f"a weight for {name}")
    if not isinstance(value, Mapping) or "of" not in value:
        return amount(value)
    members, own = value["of"], {key: entry for key, entry in value.items() if key != "of"}
    if own.keys() not in ({"weight"}, {"passes"}):
        raise ValueError(f"either `weight` or `passes` beside `of` in the group {name}")
    if isinstance(members, list | tuple):
        members = dict.fromkeys(map(str, members))
    if not isinstance(members, Mapping) or not members:
        raise ValueError(f"a list of names, or names with weights, as the `of` of the group {name}")
    if all(entry is None for entry in members.values()):
        return {"weight": amount(own), "of": dict.fromkeys(map(str, members))}
    inner = _by_name(members)
    if any(isinstance(entry["weight"] if isinstance(entry, dict) else entry, str) for entry in inner.values()):
        raise ValueError("passes for a whole group or for a source outside the groups")
    return {"weight": amount(own), "of": inner}


def _by_name(weights: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(name): _entry(str(name), value) for name, value in weights.items()}


def _parse(text: str) -> Any:
    if text.lstrip().startswith(("{", "[")):
        import yaml

        try:
            return yaml.safe_load(text)
        except yaml.YAMLError:
            raise ValueError(_FORMS) from None
    items = [item.rpartition("=") for item in text.split(",")]
    names = [name.strip() for name, _, _ in items]
    if not any(equals for _, equals, _ in items):
        return [number for _, _, number in items]
    if "" in names:
        raise ValueError("a name with every weight, or with none")
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(f"one weight for {repeated[0]}")
    return {name: number for name, (_, _, number) in zip(names, items, strict=True)}


def _weights(value: Any) -> Weights:
    value = _parse(value) if isinstance(value, str) else value
    value = value.tolist() if hasattr(value, "tolist") else value  # a NumPy array
    if not isinstance(value, Mapping):
        return tuple(map(amount, value if isinstance(value, list | tuple) else [value]))
    if not value:
        raise ValueError(_FORMS)
    return _by_name(value)


WEIGHTS = Kind("W,W,...", _weights)
AMOUNT = Kind("W", amount)

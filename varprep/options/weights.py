"""The forms that the weights of a mixture may take: in order or by name, in groups, and in passes."""

import re
from collections.abc import Mapping
from typing import Any

from varprep.options.declare import Kind, real

_NUMBER = real("a number from 0 up", lambda number: number >= 0, "W")
_WANTED = (
    "numbers with commas, as in 7,3; names with numbers, as in web=7,math=3; or groups, as in "
    "{web: {weight: 7, of: {dclm: 3, fineweb: 1}}, math: 3}. 2x in place of a number means two passes"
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


def _entry(value: Any) -> Any:
    if not isinstance(value, Mapping) or "of" not in value:
        return amount(value)
    members = value["of"]
    inner = dict.fromkeys(map(str, members)) if isinstance(members, list | tuple) else _by_name(members, inner=True)
    return {"weight": amount({key: own for key, own in value.items() if key != "of"}), "of": inner}


def _by_name(value: Any, *, inner: bool = False) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not value:
        raise ValueError
    if inner and all(own is None for own in value.values()):
        return dict.fromkeys(map(str, value))
    entries = {str(name): _entry(own) for name, own in value.items()}
    if inner and any(isinstance(own["weight"] if isinstance(own, dict) else own, str) for own in entries.values()):
        raise _PassesInGroupError
    return entries


class _PassesInGroupError(ValueError):
    pass


def _parsed(text: str) -> Any:
    if text.lstrip().startswith(("{", "[")):
        import yaml

        try:
            return yaml.safe_load(text)
        except yaml.YAMLError:
            raise ValueError from None
    items = [item.rpartition("=") for item in text.split(",")]
    if not any(equals for _, equals, _ in items):
        return [number for _, _, number in items]
    named = {name.strip(): number for name, _, number in items}
    if "" in named or len(named) < len(items):
        raise ValueError
    return named


def _weights(value: Any) -> Weights:
    try:
        value = _parsed(value) if isinstance(value, str) else value
        value = value.tolist() if hasattr(value, "tolist") else value  # a NumPy array
        if isinstance(value, Mapping):
            return _by_name(value)
        return tuple(map(amount, value if isinstance(value, list | tuple) else [value]))
    except _PassesInGroupError:
        raise ValueError("passes for a whole group or for a source outside the groups") from None
    except ValueError:
        raise ValueError(_WANTED) from None


WEIGHTS = Kind("W,W,...", _weights)
AMOUNT = Kind("W", amount)

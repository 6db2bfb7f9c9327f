"""The columns that `--keep` carries along."""

from collections.abc import Mapping, Sequence
from typing import Any

from varprep.encode.encoded import Tally
from varprep.encode.records.field_values import Record, check_unicode, fold, key_for, list_names, value_of, wrong_type
from varprep.errors import RecordError, UsageError
from varprep.model.kinds import kind_named

OWN_COLUMNS = frozenset(
    ["input_ids", "labels", "length", "attention_mask", "position_ids", "token_weights", "_turns", "_provenance"]
    + [f"{part}_ids" for part in ("prompt", "chosen", "rejected", "completion")]
)
_TYPES = {str: "string", bool: "bool", int: "float64", float: "float64"}
_WANTED = {"string": "text", "bool": "true or false", "float64": "a number"}


def kept_types(names: Sequence[str], source_column: str | None, sample: Sequence[Record], kind: str) -> dict[str, str]:
    """The type of each kept column, from its first value."""
    types = {}
    for name in names:
        flag = f"--source-column {name}" if name == source_column else f"--keep {name}"
        if fold(name) in OWN_COLUMNS or any(fold(name) == own.name for own in kind_named(kind).example_columns):
            raise UsageError(f"{flag}: varprep writes a column of that name itself. Rename it in the input.")
        first = next((value for record in sample if (value := value_of(record, name)) is not None), None)
        if first is None and any(key_for(name, record) for record in sample):
            raise UsageError(f"{flag}: it is null in the first records, so its type is unknown. Fill one in.")
        if first is None:
            raise UsageError(f"{flag}: no such column. The first record has {list_names(sample[0])}.")
        if type(first) not in _TYPES:
            raise UsageError(f"{flag}: only text, numbers and booleans can be kept. Convert it in the input.")
        types[name] = _TYPES[type(first)]
    return types


def read_kept(
    types: Mapping[str, str], source_column: str | None, records: Sequence[Record], tally: Tally
) -> dict[str, list[Any]]:
    """Each kept column's value for every record. A record whose value doesn't fit the column is tallied as bad."""
    columns = {}
    for name, wanted in types.items():
        values, is_source = [value_of(record, name) for record in records], name == source_column
        for index, value in enumerate(values):
            try:
                if is_source and (value is None or (isinstance(value, str) and not value.strip())):
                    raise RecordError("no source", f"{name} is empty, so the record has no source. Fill it in.")
                values[index] = None if value is None else _convert(name, value, wanted)
            except RecordError as error:
                tally.bad.setdefault(index, error)
        columns[name] = values
    return columns


def _convert(name: str, value: Any, wanted: str) -> Any:
    if _TYPES.get(type(value)) != wanted:
        raise wrong_type(f"the column {name!r}", value, f"{_WANTED[wanted]} like its first value")
    if type(value) is int:
        if value.bit_length() > 1023 or float(value) != value:
            raise RecordError("inexact number", f"a float64 can't hold the kept {name!r} exactly. Write it as text.")
        return float(value)
    if wanted == "string" and not value.isascii():
        check_unicode(value)
    return value

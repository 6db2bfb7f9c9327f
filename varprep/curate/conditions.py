"""An SQL condition on pieces. DuckDB evaluates it, with no access to files or the network."""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from varprep.base import arrow
from varprep.base.arrays import Ints
from varprep.base.frozen import frozen
from varprep.errors import UsageError
from varprep.model.manifest import Manifest
from varprep.model.pieces import Pieces

FALSE, TRUE, NULL = range(3)
OWN_COLUMNS = ("length", "trained", "source", "file", "line", "split")

_SEALED: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "threads": 1,
    "lock_configuration": True,
}
_CLOCK = ("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp")
_PLAIN_TABLES = ("range", "generate_series", "unnest")
_ABSOLUTE_PATH = re.compile(r"\b(file|source)\"?\s*(=|==|!=|<>|(not\s+)?(in|like|ilike|glob)\b)\s*\(?\s*'/")
_UNKNOWN = re.compile(r'Referenced column "(.*)" (?:was )?not found')


@frozen
class Condition:
    where: str
    manifest: Manifest

    def check(self) -> None:
        """Refuse a condition that can't be evaluated, before any data is read."""
        named = _ABSOLUTE_PATH.search(self.where.lower())
        if named and named[1] not in hidden_columns(self.manifest):
            first = (self.manifest.sources if named[1] == "source" else self.manifest.inputs)[:1]
            raise UsageError(
                f"--where: a dataset holds no absolute path. Write the {named[1]} as `varprep show` does"
                + "".join(f", such as '{entry.name}'" for entry in first)
                + "."
            )
        kept = {name: pa.nulls(0, pa.type_for_alias(kind)) for name, kind in self.manifest.kept_columns.items()}
        self((Pieces.of(np.zeros(0, np.int32), pa.Table.from_arrays(list(kept.values()), list(kept))), ""))
        if changing := next(_changing_parts(self.where, [name.lower() for name in kept]), None):
            raise UsageError(
                f"--where: {changing} could keep other examples each time. Write out a date or a list, or take a "
                "sample with `hash(file, line) % 10 = 0`."
            )

    def __call__(self, given: tuple[Pieces, str]) -> Ints:
        """`TRUE`, `FALSE` or `NULL` for each of these pieces of this split."""
        columns = self._columns(*given)
        try:
            with _database().cursor() as connection:
                table = connection.from_arrow(_Stream(pa.Table.from_arrays(list(columns.values()), list(columns))))
                expression = duckdb.SQLExpression(self.where)
                table.filter(expression)  # refuses aggregates and windows, which would see only these pieces
                if (types := list(map(str, table.project(expression).types))) != ["BOOLEAN"]:
                    raise UsageError(f"--where gives {', '.join(types)}, not true or false. Compare it with a value.")
                coded = table.project(expression.alias("kept")).project(f"coalesce(kept::tinyint, {NULL})::tinyint")
                batches = [arrow.numbers(batch[0]) for batch in pa.RecordBatchReader.from_stream(coded)]
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            raise self._explained(error, list(columns)) from None
        return np.concatenate([np.zeros(0, np.int8), *batches])

    def _columns(self, pieces: Pieces, split: str) -> dict[str, pa.Array]:
        """A kept column hides one of varprep's own that has its name."""
        manifest = self.manifest
        columns = {name: arrow.flat(getattr(pieces, name).astype(np.int64)) for name in ("length", "trained", "line")}
        columns |= {
            "source": _names_column(pieces.source, [source.name for source in manifest.sources]),
            "file": _names_column(pieces.file, [entry.name for entry in manifest.inputs]),
            "split": _names_column(np.zeros(len(pieces), np.int32), [split]),
        }
        own = {name: columns[name] for name in OWN_COLUMNS if name not in hidden_columns(manifest)}
        return own if pieces.extras is None else {name: pieces.extras[name] for name in manifest.kept_columns} | own

    def _explained(self, error: Exception, known: list[str]) -> UsageError:
        cause = re.sub(r"^[\w ]*Error: ", "", str(error)).splitlines()[0].rstrip(".!")[:300]
        if unknown := _UNKNOWN.match(cause):
            name = unknown[1]
            remedy = f"Pass --keep {name} to `tokenize`"
            if self.manifest.rows:
                remedy += ", and filter before `pack` or `pad`"
            return UsageError(
                f"--where: there is no column {name}. The columns are {', '.join(known)}. {remedy}. "
                "Text goes in 'single quotes'."
            )
        if isinstance(error, duckdb.PermissionException):
            return UsageError("--where can't read files or the network. List the values, as in `line in (3, 17)`.")
        if "VARCHAR" in cause:
            return UsageError(f"--where: {cause}. To read text as a number, write `try_cast(COLUMN as double)`.")
        return UsageError(f"--where: {cause}. Write one SQL condition, as in `length > 64 and file = 'a.jsonl'`.")


@functools.cache
def _database() -> duckdb.DuckDBPyConnection:
    """A DuckDB connection without file or network access. It starts no thread, so the process may still fork."""
    return duckdb.connect(config=_SEALED)


def _changing_parts(expression: str, columns: Sequence[str] = ()) -> Iterator[str]:
    """The parts of an expression whose value may differ between two runs, as DuckDB itself parses it."""
    ((parsed,),) = _rows(f"select json_serialize_sql({_literal(f'select {expression}')})")
    try:
        tree = json.loads(parsed)
    except RecursionError:
        raise UsageError("--where is nested too deeply. List many values with `in (...)`.") from None
    for node in _nodes(tree):
        if node.get("sample"):
            yield "a sample"
        elif node.get("type") == "TABLE_FUNCTION":
            if (name := node["function"]["function_name"].lower()) not in _PLAIN_TABLES:
                yield name
        elif node.get("class") == "COLUMN_REF":
            if (name := node["column_names"][-1].lower()) in _CLOCK and name not in columns:
                yield name
        elif node.get("class") == "FUNCTION" and not node["is_operator"]:
            name = node["function_name"].lower()
            if _is_changing(name, len(node.get("arguments") or node.get("children") or ())):
                yield name


@functools.cache
def _is_changing(function: str, arguments: int) -> bool:
    """DuckDB marks what is random as volatile. It marks the clock only as it marks all that a time zone bears on."""
    query = "select stability, macro_definition from duckdb_functions() where function_name = "
    stabilities, macros = zip(*_rows(query + _literal(function)), (None, None), strict=True)
    reads_clock = not arguments and ("CONSISTENT_WITHIN_QUERY" in stabilities or function.startswith("current_"))
    if reads_clock or (function, arguments) == ("age", 1) or ("VOLATILE" in stabilities and function != "error"):
        return True
    return any(any(_changing_parts(macro)) for macro in macros if macro and f"{function}(" not in macro)


def _nodes(tree: Any) -> Iterator[dict[str, Any]]:
    waiting = [tree]
    while waiting:
        if isinstance(value := waiting.pop(), dict):
            yield value
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value


def _rows(query: str) -> list[tuple[Any, ...]]:
    with _database().cursor() as connection:
        return connection.execute(query).fetchall()


def _literal(text: str) -> str:
    """Given a parameter, DuckDB would import pandas."""
    return "'" + text.replace("'", "''") + "'"


def hidden_columns(manifest: Manifest) -> list[str]:
    return [name for name in OWN_COLUMNS if name in map(str.lower, manifest.kept_columns)]


@frozen
class _Stream:
    """Given a table itself, DuckDB would import pandas, which takes longer than most filters."""

    table: pa.Table

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.table.__arrow_c_stream__(requested_schema)


def _names_column(indexes: Ints, names: list[str]) -> pa.Array:
    texts = arrow.strings([name.encode(errors="replace") for name in names])
    return pa.DictionaryArray.from_arrays(arrow.flat(indexes), texts.view(pa.large_string()))

"""What `--after` reads of a run: a few columns of the provenance of its chosen steps, and what it remembers."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from varprep.base import arrow, files
from varprep.base.arrays import Ints
from varprep.data import history
from varprep.data.contents import Contents
from varprep.data.manifest import Manifest, Shard, read_manifest
from varprep.data.pieces import Pieces
from varprep.formats import folder
from varprep.formats.load import is_pipe, load
from varprep.options.steps import StepRange
from varprep.plan.coverage import Spans
from varprep.runtime.resources import Resources

_COLUMNS = ("row", "length", "hash", "full_length", "head", "offset", "plain")


@dataclass(frozen=True)
class EarlierRun:
    manifest: Manifest
    files: history.Files
    """Those of its own history."""
    read_from: tuple[str, ...]
    held: str | Contents

    @classmethod
    def open(cls, given: StepRange, resources: Resources, check: Callable[[Manifest], None]) -> "EarlierRun":
        if given.held or is_pipe(given.location):
            run: Contents = given.held or load(given.location, resources, tokens=False)
            check(run.manifest)
            return cls(run.manifest, run.attachments, run.read_from, run)
        manifest = read_manifest(given.location)
        check(manifest)
        location = given.location if files.is_url(given.location) else os.path.abspath(given.location)
        wanted = {path for steps in manifest.history for path in (steps.trained, steps.held_out)}
        stored = {
            f.path: folder.read_stored(location, f).to_pybytes() for f in manifest.other_files if f.path in wanted
        }
        return cls(manifest, stored, (files.redact(location),), location)

    def spans(self, split: str, rows: range | None = None) -> tuple[Spans, Ints] | None:
        """What these rows of a split hold, or all its rows, and the row of each span. None without that split."""
        if isinstance(self.held, Contents):
            if (held := self.held.splits.get(split)) is None or held.rows is None:
                return None
            rows = rows or range(len(held))
            chosen = held.rows.slice(rows.start, rows.stop)
            return history.spans_of(held.pieces).take(chosen.order), np.repeat(
                np.arange(len(rows)), chosen.counts
            ) + rows.start
        if (facts := self.manifest.splits.get(split)) is None:
            return None
        rows, parts, first = rows or range(facts.rows), list[tuple[Spans, Ints]](), 0
        for shard in facts.shards:
            if first < rows.stop and first + shard.rows > rows.start:
                parts += self._read(self.held, shard, rows)
            first += shard.rows
        return Spans.join([spans for spans, _ in parts]), np.concatenate([numbers for _, numbers in parts])

    def _read(self, location: str, shard: Shard, rows: range) -> Iterator[tuple[Spans, Ints]]:
        data = folder.read_stored(location, shard.provenance)
        try:
            names = pa.ipc.open_stream(data).schema.names
            only = pa.ipc.IpcReadOptions(included_fields=[n for n, name in enumerate(names) if name in _COLUMNS])
            for table in pa.ipc.open_stream(data, options=only):
                columns = {name: arrow.numbers(table[name]) for name in table.schema.names}
                numbers = columns.pop("row")
                if numbers[0] >= rows.stop:
                    return
                plain = columns.pop("plain", int(not self.manifest.is_preference))
                pieces = Pieces.of(columns.pop("length"), None, plain=plain, **columns)
                chosen = (numbers >= rows.start) & (numbers < rows.stop) & (pieces.length > 0)  # 0 is a row of padding
                yield history.spans_of(pieces).take(chosen), numbers[chosen]
        except (OSError, KeyError, IndexError, pa.ArrowException) as error:
            raise folder.damaged(files.join(location, shard.provenance.path), "is no provenance") from error

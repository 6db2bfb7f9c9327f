"""What `--after` reads of a run: a few columns of the provenance of its chosen steps, and what it remembers."""

import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import pyarrow as pa

from varprep.base import arrow, files, large
from varprep.base.arrays import Ints
from varprep.model import history
from varprep.model.contents import Contents
from varprep.model.manifest import Manifest, Shard, read_manifest
from varprep.model.pieces import DTYPES, Pieces
from varprep.options.steps import StepRange
from varprep.runtime.resources import Resources
from varprep.store import folder, provenance
from varprep.store.load import is_pipe, load, tokenizer_files

_COLUMNS = ("row", "length", "hash", "full_length", "offset", "plain", "segments", "head")


@dataclass(frozen=True)
class EarlierRun:
    manifest: Manifest
    files: history.Files
    """The history files that the earlier run itself carries."""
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
        return cls(manifest, folder.history_files(location, manifest), (files.redact(location),), location)

    def tokenizer(self) -> Mapping[str, bytes]:
        return tokenizer_files(self.held, self.manifest)

    def spans(self, split: str, rows: range | None = None) -> list[Ints] | None:
        """The hash, start, stop and row of each piece in these rows of a split, or in all. None without that split."""
        if isinstance(self.held, Contents):
            if (held := self.held.splits.get(split)) is None or held.rows is None:
                return None
            rows = rows or range(len(held))
            chosen, spans = held.rows.slice(rows.start, rows.stop), history.spans_of(held.pieces)
            columns = [large.take(column, chosen.order) for column in (spans.key, spans.start, spans.stop)]
            return [*columns, large.repeat(large.arange(len(rows), rows.start), chosen.counts)]
        if (facts := self.manifest.splits.get(split)) is None:
            return None
        location, wanted = self.held, rows or range(facts.rows)
        firsts = itertools.accumulate((shard.rows for shard in facts.shards), initial=0)
        shards = (s for s, row in zip(facts.shards, firsts, strict=False) if wanted.start - s.rows < row < wanted.stop)
        return large.concatenate_all(part for shard in shards for part in self._read(location, shard, wanted))

    def _read(self, location: str, shard: Shard, rows: range) -> Iterator[tuple[Ints, ...]]:
        data = folder.read_stored(location, shard.provenance)
        try:
            names = pa.ipc.open_stream(data).schema.names
            only = pa.ipc.IpcReadOptions(included_fields=[n for n, name in enumerate(names) if name in _COLUMNS])
            for table in pa.ipc.open_stream(data, options=only):
                entries = provenance.only_pieces(table, self.manifest)
                columns = {name: arrow.numbers(entries[name]) for name in entries.schema.names if name in DTYPES}
                numbers = arrow.numbers(entries["row"])
                if len(numbers) and numbers[0] >= rows.stop:
                    return
                plain = columns.pop("plain", int(self.manifest.examples.is_plain))
                pieces = Pieces.of(columns.pop("length"), None, plain=plain, **columns)
                pieces = provenance.with_segments(pieces, entries, self.manifest) if pieces.plain.any() else pieces
                chosen = (numbers >= rows.start) & (numbers < rows.stop)
                spans = history.spans_of(pieces).take(chosen)
                yield spans.key, spans.start, spans.stop, numbers[chosen]
        except (OSError, ValueError, KeyError, IndexError, pa.ArrowException) as error:
            raise folder.damaged(files.join(location, shard.provenance.path), "is no provenance") from error

"""A dataset while a stage works on it: a plan over tokens that stay where they are."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping
from dataclasses import field
from typing import Any, Self

import numpy as np

from varprep.base import large
from varprep.base.arrays import IGNORE, Bools, Ints, ends_of, total
from varprep.base.frozen import frozen
from varprep.base.large import stretches
from varprep.model.channels import Channel
from varprep.model.images import Images
from varprep.model.ledger import Count, Ledger
from varprep.model.manifest import TRAIN, Manifest, RowShape, RowsManifest, RunManifest, RunShape
from varprep.model.pieces import Pieces
from varprep.model.tokens import GATHER_TOKENS, TokenArrays, Tokens, scaled_down
from varprep.options.steps import StepRange
from varprep.plan.rows import Rows

BATCH_TOKENS = 2**19
"""The size of an Arrow batch. It is part of the stored format: another value gives other shard bytes."""

TOKENIZER_FOLDER = ".tokenizer/"
HISTORY_FOLDER = ".history/"
SKIPPED_FILE = ".provenance/skipped.jsonl"


@frozen
class Batch:
    """Some consecutive rows, or examples, as unpadded pieces with their tokens end to end."""

    pieces: Pieces
    tokens: TokenArrays
    first_row: int
    counts: Ints
    """The number of pieces in each row."""
    epochs: Ints
    widths: Ints
    """Each row's width; for examples, their lengths."""

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def ids(self) -> Ints:
        return self.tokens.ids

    @property
    def mask(self) -> Bools | None:
        """Which tokens are trained, where `Manifest.has_mask`. A piece's first token may still be marked."""
        return self.tokens.mask

    @property
    def labels(self) -> Ints:
        ids = self.ids.astype(np.int32)
        return ids if self.mask is None else np.where(self.mask, ids, np.int32(IGNORE))

    def divided(self, cells: int, unit: int = 1) -> Iterator["Batch"]:
        """Batches of about this many cells, which share this one's arrays."""
        entries, ends = np.append(0, ends_of(self.counts)), np.append(0, ends_of(self.pieces.length))
        for first, last in stretches(self.widths, cells, unit):
            low, high, rows = int(entries[first]), int(entries[last]), slice(first, last)
            pieces, tokens = self.pieces.take(slice(low, high)), self.tokens[ends[low] : ends[high]]
            yield Batch(pieces, tokens, self.first_row + first, self.counts[rows], self.epochs[rows], self.widths[rows])


@frozen
class PlacedPieces:
    """Pieces, and the consecutive rows that they fill: a `Batch` without its tokens."""

    pieces: Pieces
    first_row: int
    counts: Ints
    epochs: Ints
    widths: Ints


@frozen
class Split:
    """Examples, which are stored in the order of `pieces`. Each counts as a row of its own. See also `RowSplit`."""

    pieces: Pieces
    tokens: Tokens
    ledger: Ledger
    _: dataclasses.KW_ONLY
    addresses: Ints | None = None
    """After a spill, where each entry of the stored order lies, in place of `pieces.start`."""
    first_row: int = 0

    def __len__(self) -> int:
        return len(self.pieces)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def with_channels(self, channels: tuple[Channel, ...]) -> Self:
        return self.replace(tokens=self.tokens.with_channels(channels))

    def in_rows(self, rows: Rows, widths: Ints, epochs: Ints | None = None) -> "RowSplit":
        return RowSplit(self.pieces, self.tokens, self.ledger, rows, widths, epochs, first_row=self.first_row)

    def stored(self, column: Ints) -> Ints:
        """A column of `pieces` in stored order, with an entry for every time that a piece is stored."""
        return column

    def stored_total(self, column: Ints) -> int:
        """The sum of `stored(column)`."""
        return total(column)

    def stored_counts(self) -> dict[int, Count]:
        """What it stores of each source."""
        return self.pieces.counts()

    def row_sums(self, column: Ints) -> Ints:
        """The sum of a column of `pieces` over each row."""
        return column

    @property
    def cells(self) -> Ints:
        """The width of each row, or the length of each example."""
        return self.pieces.length

    @property
    def counts(self) -> Ints:
        """The number of pieces in each row."""
        return np.broadcast_to(np.int64(1), len(self))

    @property
    def row_epochs(self) -> Ints:
        """The epoch of each row: 0 outside a run."""
        return np.broadcast_to(np.int32(0), len(self))

    @property
    def entry_rows(self) -> Ints:
        """The number of the row that holds each entry of the stored order."""
        return large.repeat(large.arange(len(self), self.first_row), self.counts)

    def entries(self, start: int, stop: int) -> slice:
        """The entries of the stored order that rows `start` to `stop` hold."""
        return slice(start, stop)

    def entry_pieces(self, entries: Ints | slice) -> Pieces:
        pieces = self.pieces.take(self._piece_indexes(entries))
        return pieces if self.addresses is None else pieces.gathered_at(_at(self.addresses, entries))

    def _piece_indexes(self, entries: Ints | slice) -> Ints | slice:
        return entries

    def part(self, start: int, stop: int) -> "Split":
        """Rows `start` to `stop` as a split that has only their pieces, in stored order."""
        pieces = self.entry_pieces(self.entries(start, stop))
        return Split(pieces, self.tokens, Ledger(), first_row=self.first_row + start)

    def take(self, rows: Ints) -> "Split":
        """These rows as a split that has only their pieces, in stored order."""
        return Split(self.pieces.take(rows), self.tokens, Ledger())

    def whole(self, tokens: TokenArrays | None = None) -> Batch:
        """The result of `part` or `take` as one batch. Its tokens are gathered, unless they are given."""
        tokens = self.tokens.gather(*self.pieces.spans()) if tokens is None else tokens
        return Batch(self.pieces, tokens, self.first_row, self.counts, self.row_epochs, self.cells)

    def batches(
        self, start: int = 0, stop: int | None = None, unit: int = 1, tokens: int | None = None
    ) -> Iterator[Batch]:
        """Gather rows `start` to `stop`, in batches of about so many `tokens` and of whole groups of `unit` rows.

        Many batches share one gather, which visits every buffer of the store.
        """
        sizes = GATHER_TOKENS, tokens or BATCH_TOKENS
        gathered, batched = (scaled_down(size, self.tokens.channels) for size in sizes)
        for low, high in stretches(self.cells[start:stop], gathered, unit):
            yield from self.part(start + low, start + high).whole().divided(batched, unit)


@frozen
class RowSplit(Split):
    """Pieces in rows. A piece may be in several rows, as in the epochs of a run."""

    rows: Rows
    widths: Ints
    epochs: Ints | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def stored(self, column: Ints) -> Ints:
        return large.take(column, self.rows.order)

    def stored_total(self, column: Ints) -> int:
        return large.total(column.__getitem__, self.rows.order)

    def stored_counts(self) -> dict[int, Count]:
        return self.pieces.counts(self.rows.order)

    def row_sums(self, column: Ints) -> Ints:
        return self.rows.sums(column)

    @property
    def cells(self) -> Ints:
        return self.widths

    @property
    def counts(self) -> Ints:
        return self.rows.counts

    @property
    def row_epochs(self) -> Ints:
        return super().row_epochs if self.epochs is None else self.epochs

    def entries(self, start: int, stop: int) -> slice:
        return slice(int(self.rows.ends[start - 1]) if start else 0, int(self.rows.ends[stop - 1]))

    def _piece_indexes(self, entries: Ints | slice) -> Ints:
        return _at(self.rows.order, entries)

    def part(self, start: int, stop: int) -> "RowSplit":
        part, epochs = super().part(start, stop), None if self.epochs is None else self.epochs[start:stop]
        rows = Rows(large.arange(len(part)), self.rows.slice(start, stop).ends)
        return part.in_rows(rows, self.widths[start:stop], epochs)

    def take(self, rows: Ints) -> "RowSplit":
        chosen, epochs = self.rows.take(rows), None if self.epochs is None else self.epochs[rows]
        part = super().take(chosen.order)
        return part.in_rows(Rows(np.arange(len(part)), chosen.ends), self.widths[rows], epochs)


def _at(values: Ints, entries: Ints | slice) -> Ints:
    return values[entries] if isinstance(entries, slice) else large.take(values, entries)


@frozen
class Contents:
    """Any dataset. A stage that takes only rows asks for `as_rows()`, and one that takes only runs for `as_run()`.

    `manifest.splits` is out of date between stages; `store.describe` fills it in from `splits`.
    """

    manifest: Manifest
    splits: Mapping[str, Split]
    attachments: Mapping[str, bytes] = field(default_factory=dict)
    """The tokenizer's files and the list of skipped records, by their path in a folder."""
    read_from: tuple[str, ...] = ()
    """The files and folders that it was made from in this run, which its output must not replace."""
    messages: tuple[tuple[int, str], ...] = ()
    """The summary so far: lines with their logging level."""
    location: str | None = None
    """The folder or file that it was loaded from, as the user named it."""
    chosen_steps: StepRange | None = None
    """The steps of this run that `join` is to take."""
    images: Images = field(default_factory=Images)

    @property
    def train(self) -> Split:
        return self.splits[TRAIN]

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def with_manifest(self, **changes: Any) -> Self:
        """A copy whose manifest has these changes."""
        return self.replace(manifest=dataclasses.replace(self.manifest, **changes))

    def with_rows(self, rows: RowShape) -> Self:
        """A copy whose manifest has this shape. Its splits may still wait to be put in rows."""
        return self.replace(manifest=self.manifest.with_rows(rows))

    def as_rows(self) -> "RowContents":
        if self.manifest.rows is None or not all(isinstance(split, RowSplit) for split in self.splits.values()):
            raise TypeError("these are examples, not rows")
        return RowContents(**vars(self))

    def as_run(self) -> "RunContents":
        if self.manifest.run is None:
            raise TypeError("this is not a run")
        return RunContents(**vars(self.as_rows()))

    def with_message(self, *lines: str, at: int | None = None) -> Self:
        """With these lines in its summary: at the end, or before the line whose index is `at`."""
        at = len(self.messages) if at is None else at
        added = ((logging.INFO, line) for line in lines)
        return self.replace(messages=(*self.messages[:at], *added, *self.messages[at:]))

    def with_warning(self, *lines: str) -> Self:
        return self.replace(messages=(*self.messages, *((logging.WARNING, line) for line in lines)))


@frozen
class RowContents(Contents):
    manifest: RowsManifest
    splits: Mapping[str, RowSplit]

    @property
    def train(self) -> RowSplit:
        return self.splits[TRAIN]

    def with_run(self, run: RunShape) -> "RunContents":
        return self.replace(manifest=self.manifest.with_run(run)).as_run()


@frozen
class RunContents(RowContents):
    manifest: RunManifest


def split_line(split: str, line: str) -> str:
    """A line of a summary, with the split's name before it unless that is train."""
    return line if split == TRAIN else f"{split}: {line}"

"""Preference data: an example is prompt, answer and, for a pair, the rejected answer, end to end."""

import numpy as np
import pyarrow as pa

from varprep.base import arrow
from varprep.base.arrays import Ints, copy_spans, starts_of, take_spans, total
from varprep.data.contents import Batch
from varprep.data.manifest import Manifest
from varprep.data.pieces import Pieces
from varprep.data.tokens import TokenArrays
from varprep.formats.provenance import PlacedPieces
from varprep.formats.targets.base import Columns
from varprep.formats.targets.grid import Grid, after_prompt, unpadded


def sides(batch: Batch, manifest: Manifest) -> dict[str, Grid]:
    """The rows of each side of some pairs: the prompt, then that side's answer."""
    pieces, starts = batch.pieces, starts_of(batch.pieces.length)
    chosen = pieces.length - pieces.tail
    spans = np.stack([starts, starts + chosen], axis=1).ravel(), np.stack([pieces.prompt, pieces.tail], axis=1).ravel()
    return {
        side: Grid(lengths, batch.counts, batch.widths, manifest, ids, after_prompt(lengths, pieces.prompt))
        for side, ids, lengths in (
            ("chosen", take_spans(batch.ids, starts, chosen), chosen),
            ("rejected", take_spans(batch.ids, *spans), pieces.prompt + pieces.tail),
        )
    }


def read_sides(record: pa.RecordBatch, placed: PlacedPieces) -> TokenArrays:
    """The inverse of `chosen_input_ids` and `rejected_input_ids`."""
    pieces = placed.pieces
    chosen = pieces.length - pieces.tail
    rejected = unpadded(record["rejected_input_ids"], pieces.tail, pieces.prompt)
    return _interleave([(unpadded(record["chosen_input_ids"], chosen), chosen), (rejected, pieces.tail)])


def mismatched(batch: Batch, manifest: Manifest) -> tuple[Ints, Ints]:
    """For KTO's estimate of the KL term: where each row finds another row's completion, and how much of it fits.

    Completions move one row on within a micro-batch, as TRL moves them. A batch holds whole groups of
    `Manifest.row_group` rows, and the rows left over at the end of a split join its last group.
    """
    pieces, rows, size = batch.pieces, np.arange(len(batch)), manifest.row_group
    firsts = np.arange(0, max(1, len(rows) - size + 1), size)
    other = rows - 1
    other[firsts] = np.append(firsts[1:], len(rows)) - 1
    starts = (starts_of(pieces.length) + pieces.prompt)[other]
    return starts, np.minimum((pieces.length - pieces.prompt)[other], batch.widths - pieces.prompt)


def mismatched_rows(batch: Batch, manifest: Manifest) -> Grid:
    """Each row's prompt with another row's completion, from which KTO estimates its KL term."""
    prompts, (starts, lengths) = batch.pieces.prompt, mismatched(batch, manifest)
    spans = np.stack([starts_of(batch.pieces.length), starts], axis=1), np.stack([prompts, lengths], axis=1)
    ids, lengths = take_spans(batch.ids, spans[0].ravel(), spans[1].ravel()), prompts + lengths
    return Grid(lengths, batch.counts, batch.widths, manifest, ids, after_prompt(lengths, prompts))


def _parts(pieces: Pieces) -> list[Ints]:
    """The lengths of the prompt, of the first answer, and of the second if there is one."""
    return [pieces.prompt, pieces.length - pieces.prompt - pieces.tail, pieces.tail]


def render_parts(batch: Batch, manifest: Manifest) -> Columns:
    """The prompt and each answer as a ragged column of its own."""
    columns, starts = {}, starts_of(batch.pieces.length)
    for name, lengths in zip(("prompt", *manifest.examples.answers), _parts(batch.pieces), strict=False):
        columns[f"{name}_ids"] = arrow.ragged(take_spans(batch.ids, starts, lengths, np.int32), lengths)
        starts = starts + lengths
    if manifest.examples.has_label:
        columns["label"] = arrow.flat(batch.pieces.label.astype(bool))
    return columns


def read_parts(record: pa.RecordBatch, placed: PlacedPieces) -> TokenArrays:
    """The inverse of `render_parts`."""
    answers = ["chosen_ids", "rejected_ids"] if "chosen_ids" in record.schema.names else ["completion_ids"]
    parts = zip(["prompt_ids", *answers], _parts(placed.pieces), strict=False)
    return _interleave([(unpadded(record[name], lengths), lengths) for name, lengths in parts])


def _interleave(parts: list[tuple[Ints, Ints]]) -> TokenArrays:
    lengths = np.sum([part_lengths for _, part_lengths in parts], axis=0)
    ids, places = np.empty(total(lengths), np.int32), starts_of(lengths)
    for values, part_lengths in parts:
        copy_spans(values, starts_of(part_lengths), part_lengths, ids, places)
        places = places + part_lengths
    return TokenArrays.of(ids, None)

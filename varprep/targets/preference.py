"""Preference data: an example is prompt, answer and, for a pair, the rejected answer, end to end."""

import numpy as np
import pyarrow as pa

from varprep.base import arrow
from varprep.base.arrays import IGNORE, Ints, copy_spans, starts_of, take_spans, total
from varprep.model.contents import Batch, PlacedPieces
from varprep.model.kinds.preference import Preference
from varprep.model.manifest import Manifest
from varprep.model.pieces import Pieces
from varprep.model.tokens import TokenArrays
from varprep.targets.base import Columns
from varprep.targets.grid import Grid, in_turns, unpadded


def mask_column(answer: str) -> str:
    """Beside an answer's ids, the column that is 1 for each trained token and 0 for the others."""
    return f"{answer}_mask"


def sides(batch: Batch, manifest: Manifest) -> dict[str, Grid]:
    """The rows of each side of some pairs: the prompt, then that side's answer."""
    pieces = batch.pieces
    starts, chosen = starts_of(pieces.length), pieces.sequences.own[0::2]
    return {
        "chosen": _after_prompts(batch, manifest, starts + pieces.prompt, chosen - pieces.prompt),
        "rejected": _after_prompts(batch, manifest, starts + chosen, pieces.sequences.own[1::2]),
    }


def _after_prompts(batch: Batch, manifest: Manifest, starts: Ints, lengths: Ints) -> Grid:
    """Rows of each piece's prompt, followed by this span of the batch's tokens."""
    pieces = batch.pieces
    spans = in_turns(starts_of(pieces.length), starts), in_turns(pieces.prompt, lengths)
    ids, mask = take_spans(batch.ids, *spans), take_spans(manifest.examples.trained_tokens(pieces, batch.mask), *spans)
    return Grid(pieces.prompt + lengths, batch.counts, batch.widths, manifest, ids, mask)


def read_sides(record: pa.RecordBatch, placed: PlacedPieces) -> TokenArrays:
    """The inverse of the `input_ids` and `labels` of `sides`."""
    pieces = placed.pieces
    chosen = pieces.sequences.own[0::2]

    def both(name: str) -> Ints:
        rejected = unpadded(record[f"rejected_{name}"], pieces.sequences.own[1::2], pieces.prompt)
        return _interleave(
            [(unpadded(record[f"chosen_{name}"], chosen), chosen), (rejected, pieces.sequences.own[1::2])]
        )

    return TokenArrays.of(both("input_ids"), both("labels") != IGNORE)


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
    return _after_prompts(batch, manifest, *mismatched(batch, manifest))


def _parts(pieces: Pieces) -> list[Ints]:
    """The lengths of the prompt, of the first answer, and of the second if there is one."""
    return [pieces.prompt, *(pieces.sequences.lengths.reshape(len(pieces), -1) - pieces.prompt[:, None]).T]


def answer_columns(batch: Batch, answer: str, starts: Ints, lengths: Ints) -> Columns:
    """The ids and the mask of these spans of the batch's tokens."""
    ids = take_spans(batch.ids, starts, lengths, np.int32)
    mask = take_spans(Preference().trained_tokens(batch.pieces, batch.mask), starts, lengths).view(np.int8)
    return {f"{answer}_ids": arrow.ragged(ids, lengths), mask_column(answer): arrow.ragged(mask, lengths)}


def render_parts(batch: Batch, manifest: Manifest) -> Columns:
    """The prompt and each answer in ragged columns of their own."""
    starts, (prompts, *answers) = starts_of(batch.pieces.length), _parts(batch.pieces)
    columns = {"prompt_ids": arrow.ragged(take_spans(batch.ids, starts, prompts, np.int32), prompts)}
    starts = starts + prompts
    for answer, lengths in zip(manifest.examples.sides, answers, strict=False):
        columns |= answer_columns(batch, answer, starts, lengths)
        starts = starts + lengths
    if manifest.examples.has_label:
        columns["label"] = arrow.flat(batch.pieces.label.astype(bool))
    return columns


def read_parts(record: pa.RecordBatch, placed: PlacedPieces) -> TokenArrays:
    """The inverse of `render_parts`. Formats 1 and 2 have no masks, and train all of an answer."""
    names, (prompts, *answers) = record.schema.names, _parts(placed.pieces)
    ids, masks = [(unpadded(record["prompt_ids"], prompts), prompts)], [(np.zeros(total(prompts), np.int8), prompts)]
    for answer, lengths in zip(
        ["chosen", "rejected"] if "chosen_ids" in names else ["completion"], answers, strict=False
    ):
        ids.append((unpadded(record[f"{answer}_ids"], lengths), lengths))
        name = mask_column(answer)
        masks.append((unpadded(record[name], lengths) if name in names else np.ones(total(lengths), np.int8), lengths))
    return TokenArrays.of(_interleave(ids), _interleave(masks) != 0)


def _interleave(parts: list[tuple[Ints, Ints]]) -> Ints:
    """Each row's values of every part, end to end."""
    lengths = np.sum([part_lengths for _, part_lengths in parts], axis=0)
    joined, places = np.empty(total(lengths), parts[0][0].dtype), starts_of(lengths)
    for values, part_lengths in parts:
        copy_spans(values, starts_of(part_lengths), part_lengths, joined, places)
        places = places + part_lengths
    return joined

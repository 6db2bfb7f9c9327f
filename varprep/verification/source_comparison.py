"""Records that were tokenized again, against the stored pieces that claim to come from them."""

import functools
from collections.abc import Iterator

import numpy as np

from varprep.base import hashes, large
from varprep.base.arrays import IGNORE, Bools, Ints, run_sums, span_indexes, starts_of, take_spans
from varprep.base.frozen import frozen
from varprep.encode.encoded import Encoded
from varprep.model.channels import WEIGHTS
from varprep.model.manifest import Manifest
from varprep.model.pieces import Pieces
from varprep.verification.found import Found
from varprep.verification.problems import Problem

_UNSEEN, _NO_EXAMPLE, _OTHER_IDS, _OTHER_MASK, _SAME = range(5)
_FAULTS = {
    _NO_EXAMPLE: "the record gives no example now",
    _OTHER_IDS: "the record gives other ids or images than are stored",
    _OTHER_MASK: "the record gives other labels, weights or token columns than are stored",
}


@frozen
class _Index:
    order: Ints
    keys: Ints

    @classmethod
    def of(cls, *columns: Ints) -> "_Index":
        keys = large.compute(hashes.of_columns, *columns)
        order = np.argsort(keys) if large.fits(keys.nbytes) else large.argsort(keys)
        return cls(order, large.take(keys, order))

    def find(self, keys: Ints) -> tuple[Ints, Ints]:
        """The entries that have each of these keys, end to end, and how many each key has."""
        low = np.searchsorted(self.keys, keys)
        counts = np.searchsorted(self.keys, keys, side="right") - low
        return self.order[span_indexes(low, counts)], counts


class Comparison:
    """Records may share a line, as in a JSON array. So a piece keeps its best verdict, and is judged at the end."""

    def __init__(self, found: Found, manifest: Manifest) -> None:
        pieces = found.pieces
        self._found, self._manifest = found, manifest
        self._by_line = _Index.of(pieces.file, pieces.line)
        self._by_hash = _Index.of(pieces.file, pieces.line, pieces.hash)
        self._verdicts = large.zeros(len(pieces), np.int8)

    def add(self, file: int, lines: Ints, encoded: Encoded, example_hashes: Ints) -> Ints:
        """Takes the records on these lines and their examples. Gives the examples that the dataset lacks."""
        given = lines[encoded.records]
        for verdict, chosen in ((_NO_EXAMPLE, np.unique(lines)), (_OTHER_IDS, np.unique(given))):
            self._judge(self._by_line.find(hashes.of_columns(np.full(len(chosen), file), chosen))[0], verdict)
        stored, counts = self._by_hash.find(hashes.of_columns(np.full(len(given), file), given, example_hashes))
        examples = np.repeat(np.arange(len(given)), counts)
        alike = self._found.pieces.full_length[stored] == encoded.lengths[examples]
        if alike.any():
            self._compare(stored[alike], examples[alike], encoded)
        return np.flatnonzero(counts == 0)

    def problems(self, whole_files: list[int]) -> list[Problem]:
        """Every record of `whole_files` has been given, so each of their pieces must have a verdict."""
        found, verdicts = self._found, self._verdicts
        invented = large.where(lambda v, file: (v == _UNSEEN) & np.isin(file, whole_files), verdicts, found.pieces.file)
        return [
            *(
                problem
                for key, fault in _FAULTS.items()
                for problem in found.problems(large.where(functools.partial(np.equal, key), verdicts), "source", fault)
            ),
            *found.problems(invented, "source", "the input has no record there"),
        ]

    def _judge(self, stored: Ints, verdict: int) -> None:
        self._verdicts[stored] = np.maximum(self._verdicts[stored], verdict)

    def _compare(self, stored: Ints, examples: Ints, encoded: Encoded) -> None:
        found = self._found.take(stored)
        pieces, begins = found.pieces, starts_of(encoded.lengths)[examples]
        held = pieces.segments.merged_between_cuts()
        spans = held.repeated(begins + pieces.offset) + held.offsets, held.length
        starts = starts_of(pieces.length)
        ids = hashes.of_spans(take_spans(encoded.ids, *spans, np.int32), starts, pieces.length)
        if encoded.images:
            ids += _as_pieces(encoded).take(examples).keep(*_spans_held(pieces)).image_hashes()
        same_ids = ids == found.ids
        trained = None if encoded.labels is None else take_spans(encoded.labels, *spans) != IGNORE
        if trained is not None:
            trained[span_indexes(starts, pieces.context)] = False
        masks = found.masks - hashes.of_values(self._values(encoded, spans, pieces, trained), starts, pieces.length)
        if trained is not None:
            masks -= hashes.of_masks(trained, starts, pieces.length, run_sums(trained, pieces.length) - trained[starts])
        if not self._manifest.example_kind.has_token_loss:
            due = _as_pieces(encoded).take(examples).keep(*_spans_held(pieces))
            masks -= self._manifest.example_kind.structure_hashes(due)
        same_mask = masks == 0
        self._judge(stored[same_ids], _OTHER_MASK)
        self._judge(stored[same_ids & same_mask], _SAME)

    def _values(
        self, encoded: Encoded, spans: tuple[Ints, Ints], pieces: Pieces, trained: Bools | None
    ) -> Iterator[Ints]:
        """The weights and the token columns that these pieces must have."""
        manifest = self._manifest
        if manifest.has_weights:
            weights = take_spans(encoded.channels.get(WEIGHTS.name, np.ones(len(encoded.ids), np.float32)), *spans)
            if manifest.rows and manifest.rows.loss_weights == "example":
                weights /= np.repeat(pieces.example_trained.astype(np.float32), pieces.length)
            weights[starts_of(pieces.length)] = 0
            yield weights if trained is None else weights * trained
        for column in manifest.token_columns:
            yield take_spans(encoded.channels[column.name], *spans)


def _as_pieces(encoded: Encoded) -> Pieces:
    prompt, label = (0 if column is None else column for column in (encoded.prompt, encoded.label))
    whole = Pieces.of(encoded.lengths, prompt=prompt, label=label)
    return whole if encoded.segments is None else whole.with_segments(encoded.segments)


def _spans_held(pieces: Pieces) -> Iterator[tuple[Ints, Ints]]:
    """Where each piece's first stretch starts and stops in its example, then its second, and so on."""
    held = pieces.segments.merged_between_cuts()
    for number in range(int(held.counts.max())):
        chosen = held.firsts + np.minimum(number, held.counts - 1)
        start = pieces.offset + held.offsets[chosen]
        yield start, start + np.where(number < held.counts, held.length[chosen], 0)

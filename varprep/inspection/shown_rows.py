"""Rows and examples as text, in stretches that are trained, masked or padding."""

import itertools
from collections.abc import Iterator
from dataclasses import field
from typing import Any

import numpy as np

from varprep.base import words
from varprep.base.arrays import Bools, Ints, ends_of, span_indexes, total
from varprep.base.frozen import frozen
from varprep.encode.tokenizer.loading import Tokenizer
from varprep.inspection.decoding import decode_stretches
from varprep.inspection.opened import Opened
from varprep.inspection.row_tree import tree_lines
from varprep.model import row_costs
from varprep.model.channels import WEIGHTS
from varprep.model.contents import Batch
from varprep.model.images import Images, hex_id
from varprep.model.manifest import TRAIN, Manifest
from varprep.model.pieces import Pieces
from varprep.model.tokens import TokenArrays
from varprep.targets import TARGETS, row_schema

_KEPT_VALUE = 60
_SHARED_ENDING = 8  # tokens


@frozen
class Stretch:
    role: str
    """trained, masked, image, shared or padding"""
    tokens: int
    text: str
    """For padding, one pad token. For tokens that are shared with the sequence before, the last few."""
    image: int = field(default=0, kw_only=True)
    """The id of an image, whose `text` is its name and its size."""


@frozen
class ShownSequence:
    """A piece, or one side of a pair."""

    facts: list[str]
    stretches: list[Stretch]


@frozen
class ShownRow:
    """A row or an example."""

    facts: list[str]
    sequences: list[ShownSequence]
    left_out: int
    """The number of pieces after the last sequence, which are not shown."""
    tree: list[str] = field(default_factory=list)
    """The lines of its drawing, if it shares prefixes."""


def shown_rows(opened: Opened, split: str, rows: Ints, most_pieces: int | None = None) -> Iterator[ShownRow]:
    """These ascending rows."""
    manifest = opened.manifest
    tokenizer = Tokenizer.from_files(opened.store.tokenizer_files(), manifest.tokenizer.name)
    decoder = _RowDecoder(manifest, tokenizer, split, opened.store.images)
    for numbers, batch in opened.store.tokens(split, rows):
        piece_edges, token_edges = np.append(0, ends_of(batch.counts)), np.append(0, ends_of(batch.pieces.length))
        for place, row in enumerate(numbers.tolist()):
            first, last = piece_edges[place : place + 2].tolist()
            held = slice(token_edges[first], token_edges[last])
            yield decoder.shown_row(row, batch, place, batch.pieces.take(slice(first, last)), held, most_pieces)


@frozen
class _RowDecoder:
    manifest: Manifest
    tokenizer: Tokenizer
    split: str
    images: Images

    def shown_row(self, row: int, batch: Batch, place: int, pieces: Pieces, held: slice, most: int | None) -> ShownRow:
        manifest, tokens, edges = self.manifest, batch.tokens[held], np.append(0, ends_of(pieces.length))
        facts, width = self._position(row, int(batch.epochs[place])), int(batch.widths[place])
        shape, kind, mask = manifest.rows, manifest.example_kind, self._mask(pieces, tokens)
        width = width if row_schema(manifest).pads else 0
        facts += [f"label {kind.label_names.get(label, label)}" for label in pieces.label.tolist() if kind.labels]
        if manifest.row_sides > 1:
            return ShownRow(facts + self._origin(pieces), list(self._sides(tokens.ids, mask, pieces, width)), 0)
        if shape is None:
            facts += self._origin(pieces) + self._values(tokens, mask, pieces)
            return ShownRow(facts, [ShownSequence([], self._stretches(tokens.ids, mask, pieces))], 0)
        sequences, shown = [], min(len(pieces), most or len(pieces))
        for index, span in enumerate(itertools.starmap(slice, itertools.pairwise(edges[: shown + 1].tolist()))):
            piece, ids = pieces.take(slice(index, index + 1)), tokens.ids[span]
            name = [f"piece {index + 1} of {len(pieces):,}"] if shape.packed else []
            name += self._origin(piece)
            if piece.sequences.are_single:
                stretches = self._stretches(ids, mask[span], piece, int(piece.shared[0])) + self._gap(len(ids), piece)
                sequences.append(ShownSequence(name + self._values(tokens[span], mask[span], piece), stretches))
            else:
                sides = self._sides(ids, mask[span], piece, 0)
                sequences += [ShownSequence(name + side.facts, side.stretches) for side in sides]
        sequences = sequences or [ShownSequence(["no piece"], [])]
        if shown == len(pieces):
            taken = total(row_costs.required_width(pieces, manifest) - pieces.shared)
            sequences[-1].stretches.extend(self._padding(width - taken))
        used, trained = total(row_costs.filled_cells(pieces, manifest)), total(mask)
        counts = f"{words.counted(used, 'token')}, {trained:,} trained, {max(width - used, 0):,} padding"
        if not (manifest.has_trees and len(pieces)):
            return ShownRow([*facts, counts], sequences, len(pieces) - shown)
        facts += [counts, f"{total(pieces.sequence_tokens) - used:,} saved by sharing"]
        return ShownRow(facts, sequences, len(pieces) - shown, tree_lines(pieces, mask, kind.sides))

    def _mask(self, pieces: Pieces, tokens: TokenArrays) -> Bools:
        """Rows have the mask that their trainer applies, and examples the one that they store."""
        shape, kind = self.manifest.rows, self.manifest.example_kind
        if shape and TARGETS[shape.target].trains_on_padding:  # it knows no boundary but the row's
            return np.arange(len(tokens)) > 0
        mask = kind.trained_tokens(pieces, tokens.mask) if shape else kind.loss_mask(pieces, tokens.mask)
        return np.ones(len(tokens), bool) if mask is None else mask

    def _sides(self, ids: Ints, mask: Bools, piece: Pieces, width: int) -> Iterator[ShownSequence]:
        for number, name in enumerate(self.manifest.example_kind.sides):
            places = span_indexes(*piece.sequences.spans(slice(number, number + 1)))
            padding = self._gap(len(places), piece) + self._padding(width - len(places))
            shared = int(row_costs.tree_sequences(piece).shared[number]) if self.manifest.has_trees else 0
            stretches = self._stretches(ids[places], mask[places], piece, shared, places) + padding
            yield ShownSequence([name, words.counted(len(places), "token")], stretches)

    def _gap(self, length: int, piece: Pieces) -> list[Stretch]:
        """The padding that `--align` puts after a sequence."""
        return self._padding(-length % int(np.max(row_costs.alignment(piece, self.manifest))))

    def _values(self, tokens: TokenArrays, mask: Bools, piece: Pieces) -> list[str]:
        """Of one piece: the weights of its trained tokens in their order, and how each token column begins."""
        facts, rule = [], self.manifest.rows and self.manifest.rows.loss_weights
        if mask.any() and (rule or self.manifest.has_weights):
            weights = tokens.values(WEIGHTS)[mask] / (piece.example_trained[0] if rule == "example" else 1)
            runs = [f"{weight:.3g} x {len(list(run)):,}" for weight, run in itertools.groupby(weights.tolist())]
            facts.append(f"{'loss_weights' if rule else WEIGHTS.name}={_short(', '.join(runs))}")
        for channel in self.manifest.token_columns:
            facts.append(f"{channel.name}={_short(_format_value(tokens.values(channel)[:_KEPT_VALUE].tolist()))}")
        return facts

    def _stretches(
        self, ids: Ints, mask: Bools, piece: Pieces, shared: int = 0, places: Ints | None = None
    ) -> list[Stretch]:
        """Of one piece, or of the tokens at some `places` in it."""
        ending, segments = max(shared - _SHARED_ENDING, 0), piece.segments
        numbers = np.repeat(np.arange(len(segments.length)), segments.length)
        numbers = numbers if places is None else numbers[places]
        images = segments.image[numbers]
        is_edge = (mask[1:] != mask[:-1]) | (np.diff(np.where(images, numbers, -1)) != 0)
        cuts = sorted({ending, shared, *(np.flatnonzero(is_edge) + 1).tolist()} - {0})
        before = [self.manifest.tokenizer.eos_id] if piece.offset[0] else []
        texts = decode_stretches(self.tokenizer.engine.decode, ids.tolist(), cuts, before)
        stretches = []
        for (start, stop), text in zip(itertools.pairwise([0, *cuts, len(ids)]), texts, strict=True):
            if stop == shared:
                stretches.append(Stretch("shared", shared, f"...{text}" if ending else text))
            elif image := int(images[start]):
                stretches.append(Stretch("image", stop - start, image_caption(self.images, image), image=image))
            elif stop > shared:
                stretches.append(Stretch("trained" if mask[start] else "masked", stop - start, text))
        return stretches

    def _padding(self, count: int) -> list[Stretch]:
        return [Stretch("padding", count, self.tokenizer.decode([self.manifest.tokenizer.pad_id]))] if count > 0 else []

    def _position(self, number: int, epoch: int) -> list[str]:
        run = self.manifest.run
        facts = [f"{'row' if self.manifest.rows else 'example'} {number}"]
        if self.split != TRAIN:
            return [f"{self.split} {facts[0]}"]
        if run is None:
            return facts
        phase = self.manifest.phase_of_row(number)
        step, turn, rank = phase.place_of(number)
        if run.joined:
            facts.append(f"phase {phase.name}")
        facts.append(f"step {step}")
        if phase.grad_accum > 1:
            facts.append(f"micro-batch {turn}")
        if phase.world_size > 1:
            facts.append(f"rank {rank}")
        return [*facts, f"epoch {epoch}"]

    def _origin(self, piece: Pieces) -> list[str]:
        """Of one piece: its record, how much of it this is, and its kept columns."""
        source, length, whole = self.manifest.inputs[piece.file[0]], int(piece.length[0]), int(piece.full_length[0])
        size = words.counted(length, "token") if length == whole else f"{length:,} of {whole:,} tokens"
        if place := resumes_at(piece):
            size += f", from token {place:,}" if piece.offset[0] else f", BOS and then from token {place:,}"
        facts = [f"{source.name} {source.unit} {piece.line[0]}", size]
        if piece.is_window[0]:
            facts.append(f"the window for tokens {piece.window_start[0]:,} to {piece.window_stop[0]:,}")
        if self.manifest.rows and self.manifest.rows.source_ids:
            facts.append(f"source {piece.source[0]} ({self.manifest.sources[piece.source[0]].name})")
        if piece.extras is not None:
            facts += [f"{name}={_short(piece.extras[name][0].as_py())}" for name in self.manifest.kept_columns]
        return facts


def image_name(images: Images, image: int) -> str:
    """That of its file, or its id if a record held the bytes."""
    return images.describe(image).name or hex_id(image)


def image_caption(images: Images, image: int) -> str:
    info = images.describe(image)
    return f"{image_name(images, image)}, {info.width:,} x {info.height:,}"


def resumes_at(piece: Pieces) -> int:
    """Where one piece begins in its example, not counting a BOS that outlived a cut."""
    stretches = piece.segments.merged_between_cuts()
    has_lone_bos = len(stretches) > 1 and stretches.length[0] == 1 and not piece.offset[0]
    return int(stretches.offsets[1] if has_lone_bos else piece.offset[0])


def _short(value: Any) -> str:
    text = str(value)
    return text if len(text) <= _KEPT_VALUE else text[:_KEPT_VALUE] + "..."


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    return f"{value:.3g}" if isinstance(value, float) else str(value)

"""What formats 1 and 2 lack, worked out when a dataset of theirs is loaded."""

import dataclasses

import numpy as np
import pyarrow as pa

from varprep.base import arrow, large
from varprep.base.arrays import Ints, run_sums
from varprep.model.contents import Contents, Split
from varprep.model.ledger import Count, Ledger
from varprep.model.manifest import TRAIN, Manifest, Mixture, Portion
from varprep.model.pieces import Pieces
from varprep.model.privacy import public
from varprep.model.segments import Role, Segments
from varprep.store.segment_column import ImpossibleSegments


def with_segments(pieces: Pieces, table: pa.RecordBatch) -> Pieces:
    """The pieces of such a provenance or plan, with their segments.

    A piece there is up to three spans: its example's first `head` tokens, a body from `offset` on, and the last `tail`
    tokens, which are a pair's rejected answer and lie at `tail_offset`. A plan has `skip` and `tail_skip` in place of
    the offsets: the stored tokens to pass over before the body and before the tail.
    """
    names = table.schema.names
    head, tail, skip, tail_skip = (
        arrow.numbers(table[name]) if name in names else np.zeros(len(table), np.int32)
        for name in ("head", "tail", "skip", "tail_skip")
    )
    if not ("tail" in names or "turns" in names or head.any() or skip.any()):
        return pieces
    body = pieces.length - head - tail
    if "skip" in names:
        offset, tail_offset = head + skip, head + skip + body + tail_skip
    else:
        offset = pieces.offset
        tail_offset = arrow.numbers(table["tail_offset"]) if "tail_offset" in names else offset + body
    lengths = np.maximum(tail_offset + tail, pieces.full_length)
    fork = offset + pieces.prompt - head
    if (is_wrong := (head | body | tail | tail_skip | offset - head | tail_offset - offset - body) < 0).any():
        raise ImpossibleSegments(int(is_wrong.argmax()))
    if "tail" in names:
        sizes = np.stack([fork, tail_offset - fork, lengths - tail_offset], axis=1).ravel()
        segments = Segments.of(np.full(len(pieces), 3), sizes, parent=np.tile([1, 1, 2], len(pieces)))
    elif "turns" in names:
        segments = _segments_of_turns(lengths, pieces.plain, *arrow.lists(table["turns"]))
    else:
        segments = Segments.whole(lengths)
    whole = pieces.replace(length=lengths, offset=0).with_segments(segments)
    return whole.keep((0, head), (offset, offset + body), (tail_offset, tail_offset + tail)).replace(
        prompt=pieces.prompt
    )


def _segments_of_turns(lengths: Ints, plain: Ints, turns: Ints, counts: Ints) -> Segments:
    """`turns` lists where each answer ends. Only with `--train-on all` does it list the starts too, negated."""
    is_end = (turns > 0) & np.repeat(plain == 0, counts)
    is_first = np.repeat(np.cumsum(counts) - counts, counts) == np.arange(len(turns))
    before = np.where(is_first, 0, np.roll(turns, 1))
    segments = Segments.around_answers(lengths, run_sums(is_end, counts), abs(before[is_end]), turns[is_end], Role.TEXT)
    return segments.replace(role=np.where(segments.repeated(plain != 0), Role.TEXT, segments.role))


def upgrade(contents: Contents) -> Contents:
    """A dataset that was just loaded, as the newest format would have given it."""
    return _with_source_ledgers(public(contents)) if contents.manifest.format_version < 3 else contents


def _with_source_ledgers(contents: Contents) -> Contents:
    """They count neither trained tokens nor each source, so a source begins with what it was known to have.

    A blend that repeats a source gets the weights that it holds, so that a run is drawn by them.
    """
    manifest = contents.manifest
    splits = {name: split.replace(ledger=_ledger(split, name, manifest)) for name, split in contents.splits.items()}
    if manifest.run is None and contents.train.ledger.copied:
        portions = tuple(Portion(s.name, s.tokens, sources=(number,)) for number, s in enumerate(manifest.sources))
        contents = contents.with_manifest(
            mixture=Mixture(portions, tokens=contents.train.ledger.kept.tokens, is_drawn=True)
        )
    return contents.replace(splits=splits)


def _ledger(split: Split, name: str, manifest: Manifest) -> Ledger:
    own = {}
    for number, stored in split.stored_counts().items():
        source = manifest.sources[number]
        read = _divide_count(stored, source.epochs) if name == TRAIN else stored
        epoch = (
            _divide_count(stored, source.epochs / (source.passes or 1)) if name == TRAIN and manifest.run else stored
        )
        own[number] = Ledger(read=read).as_blend(epoch, read).as_run(stored, epoch)
    own = _with_records(own, split)
    whole = Ledger.of_sources(own)
    names = ("read", "copied", "unused", "repeated", "unscheduled")
    trained = {entry: getattr(split.ledger, entry) + Count(trained=getattr(whole, entry).trained) for entry in names}
    return dataclasses.replace(split.ledger, sources=own, **trained)


def _with_records(ledgers: dict[int, Ledger], split: Split) -> dict[int, Ledger]:
    """The split's records, divided among the sources by their pieces and by how many of those begin an example."""
    whole, pieces = split.ledger, np.array([ledger.read.examples for ledger in ledgers.values()])
    stored, begun = split.pieces.counts(), split.pieces.counts(large.compute(np.logical_not, split.pieces.offset))
    shares = pieces.astype(float)
    if whole.extra_pieces:
        shares *= [begun.get(source, Count(1)).examples / stored[source].examples for source in ledgers]
    shares *= (whole.wanted - whole.lost).examples / max(shares.sum(), 1)
    counts = np.minimum(np.diff(np.rint(np.cumsum(shares)), prepend=0).astype(int), pieces).tolist()
    return {
        source: ledger + Ledger(records=count, read=Count(count - held), extra_pieces=held - count)
        for (source, ledger), count, held in zip(ledgers.items(), counts, pieces.tolist(), strict=True)
    }


def _divide_count(count: Count, times: float) -> Count:
    return Count(*(round(figure / (times or 1)) for figure in dataclasses.astuple(count)))

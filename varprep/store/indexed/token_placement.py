"""Gives every piece a place in a token file: in new files for `indexed`, or in those of the inputs for `linked`."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints, span_indexes, starts_of, total
from varprep.errors import UsageError
from varprep.model.channels import MASK, TRAINED, WEIGHTS
from varprep.model.checked import CheckedWriter
from varprep.model.contents import Batch, Split
from varprep.model.ledger import Ledger
from varprep.model.manifest import Manifest, TokenFile
from varprep.model.pieces import GrowingPieces, Pieces
from varprep.model.segments import Segments
from varprep.model.tokens import TokenArrays, Tokens, bytes_per_token, shape_of
from varprep.plan.rows import Rows
from varprep.runtime.resources import Resources
from varprep.store import shard_writer
from varprep.store.indexed import token_files
from varprep.store.indexed.plan import address
from varprep.store.indexed.token_files import StoredTokens
from varprep.store.publish.output import Output
from varprep.store.shared_files import link_to

_LARGEST_FILE = 128_000_000  # bytes
_SORTING_BYTES = 32  # for each piece; `_distinct` holds many arrays at once
_FILES, _SMALL_FILE = 64, 8_000_000  # a smaller dataset still has files enough for all workers


def distinct_tokens(pieces: Pieces) -> tuple[Pieces, Rows | None, Pieces]:
    """The stretches that hold each token of these pieces once, grouped by example, and the pieces moved onto them.

    They lie end to end from address 0, by source, example and place in the example. That order depends only on what
    the pieces hold, so every way to a dataset gives the same token files. A stretch's `offset` is its place in the
    piece that it is taken from. There are no groups if each example has one stretch.
    """
    pieces = pieces.with_own_segments()
    needed = pieces.only("start", "offset", "source", "example", "hash", "plain")
    stretches, counts, tokens = GrowingPieces(), large.Growing(), 0
    starts, skips = large.zeros(len(pieces)), None
    for chosen in _whole_examples(needed):
        some = needed.take(chosen)
        spans = some.segments.merged_between_cuts()
        new, ends, addresses = _distinct(some, spans)
        starts[chosen] = addresses[spans.firsts] + tokens
        if len(spans) > len(some):  # the stretches after a piece's first begin with the segments that have a gap
            skips = large.zeros(total(pieces.segment_count), np.int32) if skips is None else skips
            after_gaps = span_indexes(some.first_segment, some.segment_count)[some.listed_segments().gap > 0]
            skips[after_gaps] = (addresses - np.roll(addresses + spans.length, 1))[~spans.is_first]
        stretches.append(new)
        counts.append(np.broadcast_to(np.int64(1), len(new)) if len(ends) == len(new) else np.diff(ends, prepend=0))
        tokens += total(new.length)
    distinct = stretches.finish()
    examples = (
        None if len(counts) == len(distinct) else Rows(large.arange(len(distinct)), large.cumsum(counts.finish()))
    )
    return (
        distinct,
        examples,
        pieces.replace(start=starts).with_skips(skips if skips is not None and skips.any() else 0),
    )


def _whole_examples(pieces: Pieces) -> Iterable[Ints | slice]:
    """The pieces, those of a few examples at a time, by source and example."""
    if large.fits(_SORTING_BYTES * (len(pieces) + total(pieces.segment_count))):
        return [slice(None)]
    if large.is_uniform(pieces.source) and large.is_sorted(pieces.example):
        return large.stretches_of_equals(pieces.example)
    return large.groups(pieces.source, pieces.example)


def _distinct(pieces: Pieces, spans: Segments) -> tuple[Pieces, Ints, Ints]:
    """`distinct_tokens` in memory. It gives where each example's stretches end, and the new address of each span."""
    piece, length, offset = spans.repeated(np.arange(len(pieces))), spans.length, spans.starts
    place, start = pieces.offset[piece] + spans.offsets, pieces.start[piece] + spans.addresses
    position = (_example_numbers(pieces)[piece] << 31) + place
    order = np.argsort(2 * position + (offset == 0), kind="stable")
    position, length = position[order], length[order]
    overlap = np.maximum(np.append(0, np.maximum.accumulate(position + length)[:-1]) - position, 0)
    new = np.maximum(length - overlap, 0)
    moved = np.empty(len(order), np.int64)
    moved[order] = starts_of(new) - overlap

    kept = np.flatnonzero(new)
    taken, overlap = order[kept], overlap[kept]
    offset = offset[taken] + overlap
    stretches = Pieces.of(
        new[kept],
        start=start[taken] + overlap,
        offset=offset if offset.any() else 0,
        context=np.clip(pieces.context[piece[taken]] - offset, 0, new[kept]),
        plain=pieces.plain[piece[taken]],
        hash=pieces.hash[piece[taken]],
    )
    ends = np.flatnonzero(np.diff(position[kept] >> 31, append=-1)) + 1
    return stretches, ends, moved


def _example_numbers(pieces: Pieces) -> Ints:
    """A number for each piece's example, which rises with its source and its number there.

    Each window counts as an example, since the tokens that two of them hold have another mask in each.
    """
    key = (pieces.source.astype(np.int64) << 44) + pieces.example
    order = np.argsort(key, kind="stable")
    is_new = np.diff(key[order], prepend=-1) != 0
    others = pieces.window_start, pieces.hash  # runs that were joined may number examples alike
    if any(np.diff(column[order])[~is_new[1:]].any() for column in others):
        order = np.lexsort((*others, key))
        for column in others:
            is_new[1:] |= np.diff(column[order]) != 0
    numbers = np.empty(len(key), np.int64)
    numbers[order] = np.cumsum(is_new)
    return numbers


def write_tokens(
    name: str, split: Split, manifest: Manifest, resources: Resources, output: Output
) -> tuple[Split, list[TokenFile], list[shard_writer.Written]]:
    """Write a split's token files, which follow `manifest.token_files`. Gives the split with its new addresses."""
    stretches, examples, pieces = distinct_tokens(split.pieces)
    distinct = Split(stretches, split.tokens, Ledger())
    if examples is not None:
        distinct = distinct.in_rows(examples, examples.sums(stretches.length))
    size = max(total(distinct.cells) * bytes_per_token(manifest.channels) // _FILES, _SMALL_FILE)
    options = dataclasses.replace(output.options, shard_size=min(int(output.options.shard_size), _LARGEST_FILE, size))
    written = shard_writer.write_shards(
        name,
        distinct,
        manifest.without_rows(),
        shard_writer.ShardFormat(_names, _write, _bytes, functools.partial(_one_batch, of_rows=bool(manifest.rows))),
        resources,
        dataclasses.replace(output, options=options),
    )
    counts = np.array([total(distinct.cells[file.start : file.stop]) for file in written])
    made = [
        TokenFile(int(n), manifest.channels, f.files[1], data=f.files[0]) for n, f in zip(counts, written, strict=True)
    ]
    start = _addresses(pieces.start, starts_of(counts), len(manifest.token_files) + np.arange(len(counts)))
    return split.replace(pieces=pieces.replace(start=start), tokens=Tokens([], ())), made, written


def _addresses(starts: Ints, bases: Ints, numbers: Ints) -> Ints:
    """Addresses as a plan has them, where the token files of these numbers begin at `bases`."""

    def of(some: Ints) -> Ints:
        index = np.searchsorted(bases, some, side="right") - 1
        return address(numbers[index], some - bases[index])

    return large.compute(of, starts)


def _names(split: str, index: int, count: int) -> tuple[str, str]:
    """`datasets` doesn't know these suffixes, so it takes none of the files for data."""
    name = f"tokens/{split}-{index:05d}-of-{count:05d}"
    return f"{name}.arrows", f"{name}.checksums"


def _one_batch(split: Split, start: int, stop: int, unit: int, *, of_rows: bool) -> Iterator[Batch]:
    """One batch that has all the tokens, and in place of their pieces just the first one."""
    count, entries, done = total(split.cells[start:stop]), split.entries(start, stop), 0
    shapes = {channel: shape_of(channel, count) for channel in split.tokens.channels}
    tokens = TokenArrays({c.name: large.empty(math.prod(s), c.dtype).reshape(s) for c, s in shapes.items()})
    for chunk in large.chunks(entries.stop - entries.start):
        some = split.entry_pieces(slice(entries.start + chunk.start, entries.start + chunk.stop))
        size = total(some.length)
        gathered = split.tokens.gather(*some.spans(), out=tokens[done : done + size])
        if gathered.mask is not None:
            gathered.mask[span_indexes(starts_of(some.length), some.context)] = False
        if of_rows:
            _forget_untrained(some, gathered)
        done += size
    yield split.part(start, start + 1).whole(tokens)


def _forget_untrained(stretches: Pieces, tokens: TokenArrays) -> None:
    """Rendered rows keep neither the mark of a piece's first token nor an untrained token's weight, so nor do these."""
    channels, is_first = tokens.channels, stretches.offset == 0
    firsts = starts_of(stretches.length)[is_first]
    if MASK in channels:
        channels[MASK][firsts] = stretches.plain[is_first]
    if WEIGHTS.name in channels:
        channels[WEIGHTS.name][firsts] = 0
        channels[WEIGHTS.name][~tokens.values(TRAINED)] = 0


def _write(batches: Iterator[Batch], sinks: Sequence[CheckedWriter], manifest: Manifest) -> None:
    (batch,) = batches
    token_files.write(batch.tokens, manifest.channels, *sinks)


def _bytes(split: Split, manifest: Manifest) -> Ints:
    return shard_writer.bytes_of_rows(split.cells, bytes_per_token(manifest.channels))


def is_stored(splits: Mapping[str, Split]) -> bool:
    """Whether all the tokens lie in token files, so that a plan can point to them."""
    return all(isinstance(buffer, StoredTokens) for split in splits.values() for buffer in split.tokens.buffers)


def link(splits: Mapping[str, Split], location: str | None) -> tuple[dict[str, Split], tuple[TokenFile, ...]]:
    """The splits with addresses in their inputs' token files, and those files as seen from `location`."""
    if not is_stored(splits):
        raise not_linkable()
    used: dict[str, TokenFile] = {}
    for split in splits.values():
        for index in split.tokens.buffers_used(split.pieces.start).tolist():
            stored = split.tokens.buffers[index]
            assert isinstance(stored, StoredTokens)
            seen_from_here = link_to(stored.file, stored.folder, location)
            used.setdefault(stored.file.data.checksum, seen_from_here)
    numbers = {checksum: number for number, checksum in enumerate(sorted(used))}
    linked = {}
    for name, split in splits.items():
        checksums = [buffer.file.data.checksum for buffer in split.tokens.buffers]  # type: ignore[attr-defined]
        number = np.array([numbers.get(checksum, -1) for checksum in checksums])
        start = _addresses(split.pieces.start, split.tokens.bases, number)
        linked[name] = split.replace(pieces=split.pieces.replace(start=start), tokens=Tokens([], ()))
    return linked, tuple(used[checksum] for checksum in numbers)


def not_linkable() -> UsageError:
    return UsageError(
        "--layout linked stores no tokens, and those of this input are in no indexed dataset. Write the input with "
        "--layout indexed first, or pass --layout indexed here."
    )

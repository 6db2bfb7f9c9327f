"""Some of an input, from all over it. How much is read doesn't depend on the input's size."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from varprep.base.arrays import Ints, ends_of, starts_of, total
from varprep.base.frozen import frozen
from varprep.encode.tokenizer.loading import load_tokenizer
from varprep.model.contents import TOKENIZER_FOLDER, Batch, Contents, Split
from varprep.model.images import Images
from varprep.model.ledger import Ledger
from varprep.model.manifest import TRAIN, Manifest
from varprep.model.pieces import Pieces
from varprep.model.tokens import TokenArrays, Tokens
from varprep.options.stages import TokenizeOptions
from varprep.plan.rows import Rows
from varprep.read import Inputs
from varprep.recipes.composing import load_dataset_input
from varprep.recipes.recipe import RecipeInput
from varprep.runtime.resources import Resources
from varprep.stages.tokenize import tokenize
from varprep.stages.tokenize.reading import with_tokenizer
from varprep.store.open_store import is_pipe, open_store
from varprep.store.store import Store

SAMPLE_BYTES = 24_000_000
SAMPLE_TOKENS = 6_000_000
_SAMPLE_PIECES = 100_000
_FEWEST_ROWS = 120
_POINTS = 12
_FIRST_RECORDS = 20_000


@frozen
class InputSample:
    contents: Contents
    scale: float = 1
    """The dataset is this many times as large as `contents`."""
    is_exact: bool = True
    """`contents` is the dataset itself."""


def ledger_of(pieces: Pieces) -> Ledger:
    """As if these pieces had been read just so."""
    return Ledger.of_counts(pieces.counts(), lambda count: Ledger(read=count))


def as_rows(run: Contents) -> Contents:
    """A run's rows, as if `pack` had made them all."""
    rows = run.as_run().train.part(0, len(run.train))
    train = rows.replace(ledger=ledger_of(rows.pieces), epochs=None)
    return run.replace(manifest=run.manifest.without_run(), splits={TRAIN: train}).with_manifest(
        mixture=None, history=(), pools=()
    )


def of_files(inputs: Inputs, options: TokenizeOptions, resources: Resources) -> InputSample:
    sizes = [source.size for source in inputs.train]
    size = sum(filter(None, sizes))
    if None in sizes or size <= SAMPLE_BYTES or (options.limit and options.limit <= _FIRST_RECORDS):
        return InputSample(tokenize(inputs, options, resources))
    if any(source.holds_tokens for source in inputs.train):
        inputs = with_tokenizer(inputs, load_tokenizer(options))
    hits = _hits(np.array(sizes))
    files = sorted({0, *hits})  # the first file's shape is tried first on the others
    chosen = [(files.index(file), block) for file in hits for block in inputs.train[file].spread_blocks(hits[file])]
    some = Inputs([inputs.train[file] for file in files], [], [])
    # Lines can't be counted across the blocks that are passed over, so a bad record is counted and not named.
    sample = tokenize(some, dataclasses.replace(options, on_bad_record="skip"), resources, blocks=iter(chosen))
    scale = size / max(1, sum(block.size for _, block in chosen))
    return InputSample(sample, min(scale, (options.limit or math.inf) / sample.train.ledger.records), False)


def of_datasets(entry: RecipeInput, resources: Resources) -> InputSample:
    """The sample's scale comes from the manifests, so the count of tokens is exact."""
    if is_pipe(entry.paths[0]):
        return InputSample(load_dataset_input(entry, resources))
    parts = [open_store(path, resources, may_be_empty=True) for path in entry.paths]
    splits = [split for part in parts for split in part.manifest.splits.values()]
    if sum(split.tokens + split.ledger.unscheduled.tokens for split in splits) <= SAMPLE_TOKENS:
        return InputSample(load_dataset_input(entry, resources))
    parts = [part for part in parts if part.manifest.splits]
    tokens = sum(part.manifest.splits[TRAIN].tokens for part in parts)
    largest = max(parts, key=lambda part: part.manifest.splits[TRAIN].tokens)
    manifest = dataclasses.replace(largest.manifest, part=None, mixture=None, history=(), pools=())
    alike = [p for p in parts if (p.manifest.kind, p.manifest.kept_columns) == (manifest.kind, manifest.kept_columns)]
    train = _split_of(list(_spread_rows(alike)), manifest)
    if len(parts) > 1:  # each part numbers its own files and examples
        sources = np.minimum(train.pieces.source, len(manifest.sources) - 1)
        pieces = train.pieces.replace(file=0, source=sources, example=np.arange(len(train.pieces)), sibling=0)
        train = train.replace(pieces=pieces, ledger=ledger_of(pieces))
    files = largest.attachments(TOKENIZER_FOLDER)
    images = Images.join(part.images for part in parts)
    return InputSample(
        Contents(manifest, {TRAIN: train}, files, images=images), tokens / total(train.pieces.length), False
    )


def _spread_rows(parts: list[Store]) -> Iterator[Batch]:
    """Evenly spaced rows of evenly spaced shards."""
    facts = [part.manifest.splits[TRAIN] for part in parts]
    sizes = np.array([shard.rows for each in facts for shard in each.shards])
    owners = np.repeat(np.arange(len(parts)), [len(each.shards) for each in facts])
    firsts = starts_of(sizes) - starts_of(np.array([each.rows for each in facts]))[owners]
    share = min(SAMPLE_TOKENS / sum(each.tokens for each in facts), _SAMPLE_PIECES / sum(each.pieces for each in facts))
    wanted = max(share * total(sizes), _FEWEST_ROWS)
    for shard, hits in _hits(sizes).items() if len(sizes) > _POINTS else enumerate(_POINTS * sizes / total(sizes)):
        count = min(math.ceil(wanted * hits / _POINTS), sizes[shard])
        rows = firsts[shard] + ((np.arange(count) + 0.5) * sizes[shard] / count).astype(int)
        yield from (batch for _, batch in parts[owners[shard]].tokens(TRAIN, rows))


def _hits(sizes: Ints) -> dict[int, int]:
    """How many of some evenly spaced points fall in each of these stretches, for those that have any."""
    points = np.searchsorted(ends_of(sizes), (np.arange(_POINTS) + 0.5) * total(sizes) / _POINTS)
    return dict(zip(*(values.tolist() for values in np.unique(points, return_counts=True)), strict=True))


def _split_of(batches: list[Batch], manifest: Manifest) -> Split:
    pieces = Pieces.join(batch.pieces for batch in batches)
    held = TokenArrays({c.name: np.concatenate([b.tokens.values(c) for b in batches]) for c in manifest.channels})
    split = Split(pieces.gathered_at(starts_of(pieces.length)), Tokens([held], manifest.channels), ledger_of(pieces))
    if not manifest.rows:
        return split
    counts, widths = (np.concatenate([getattr(batch, name) for batch in batches]) for name in ("counts", "widths"))
    return split.in_rows(Rows(np.arange(len(pieces)), ends_of(counts)), widths)

"""Some of an input, from all over it. How much is read doesn't depend on the input's size."""

import dataclasses
import math

import numpy as np

from varprep.base.arrays import Ints, ends_of, starts_of, total
from varprep.data.contents import TOKENIZER_FOLDER, Batch, Contents, Split
from varprep.data.ledger import Count, Ledger
from varprep.data.manifest import TRAIN, Manifest, read_manifest
from varprep.data.pieces import Pieces
from varprep.data.tokens import TokenArrays, Tokens
from varprep.formats.load import is_pipe, load, tokenizer_files
from varprep.formats.stored import StoredRows
from varprep.options.stages import TokenizeOptions
from varprep.plan.rows import Rows
from varprep.read import Inputs
from varprep.recipes.build import stored
from varprep.recipes.model import Model
from varprep.recipes.recipe import Input
from varprep.runtime.resources import Resources
from varprep.stages.tokenize import tokenize

SAMPLE_BYTES = 24_000_000
SAMPLE_TOKENS = 6_000_000
_SAMPLE_PIECES = 100_000
_FEWEST_ROWS = 120
_POINTS = 12
_FIRST_RECORDS = 20_000


def of_files(inputs: Inputs, options: TokenizeOptions, resources: Resources) -> Model:
    sizes = [source.size for source in inputs.train]
    size = sum(filter(None, sizes))
    if None in sizes or size <= SAMPLE_BYTES or (options.limit and options.limit <= _FIRST_RECORDS):
        return Model(tokenize(inputs, options, resources))
    hits = _hits(np.array(sizes))
    files = sorted({0, *hits})  # the first file's shape is tried first on the others
    chosen = [(files.index(file), block) for file in hits for block in inputs.train[file].spread_blocks(hits[file])]
    some = Inputs([inputs.train[file] for file in files], [], [])
    # Lines can't be counted across the blocks that are passed over, so a bad record is counted and not named.
    sample = tokenize(some, dataclasses.replace(options, on_bad_record="skip"), resources, blocks=iter(chosen))
    scale = size / max(1, sum(block.size for _, block in chosen))
    return Model(sample, min(scale, (options.limit or math.inf) / sample.train.ledger.records), False)


def of_datasets(entry: Input, resources: Resources) -> Model:
    """Of several large parts, the largest stands for all."""
    if is_pipe(entry.paths[0]):
        return Model(stored(entry, resources))
    splits = [read_manifest(path, may_be_empty=True).splits for path in entry.paths]
    tokens = [split[TRAIN].tokens if split else 0 for split in splits]
    if len(tokens) > 1 and sum(tokens) <= SAMPLE_TOKENS:
        return Model(stored(entry, resources))
    model = _of_dataset(entry.paths[tokens.index(max(tokens))], resources)
    if len(tokens) == 1:
        return model
    return Model(model.contents.declaring(part=None), sum(tokens) / model.contents.train.ledger.stored.tokens, False)


def _of_dataset(location: str, resources: Resources) -> Model:
    """The sample's scale comes from the manifest, so the count of tokens is exact."""
    manifest = read_manifest(location)
    facts = manifest.splits[TRAIN]
    if sum(split.tokens for split in manifest.splits.values()) + facts.ledger.unscheduled.tokens <= SAMPLE_TOKENS:
        return Model(load(location, resources))
    share = min(SAMPLE_TOKENS / facts.tokens, _SAMPLE_PIECES / facts.pieces)
    wanted, sizes = max(share * facts.rows, _FEWEST_ROWS), np.array([shard.rows for shard in facts.shards])
    reader, batches = StoredRows(location, manifest), list[Batch]()
    for shard, hits in _hits(sizes).items() if len(sizes) > _POINTS else enumerate(_POINTS * sizes / facts.rows):
        count = min(math.ceil(wanted * hits / _POINTS), sizes[shard])
        rows = starts_of(sizes)[shard] + ((np.arange(count) + 0.5) * sizes[shard] / count).astype(int)
        batches += reader.take(TRAIN, rows)
    train = _split_of(batches, manifest)
    files = {TOKENIZER_FOLDER + name: data for name, data in tokenizer_files(location, manifest).items()}
    return Model(Contents(manifest, {TRAIN: train}, files), facts.tokens / total(train.pieces.length), False)


def _hits(sizes: Ints) -> dict[int, int]:
    """How many of some evenly spaced points fall in each of these stretches, for those that have any."""
    points = np.searchsorted(ends_of(sizes), (np.arange(_POINTS) + 0.5) * total(sizes) / _POINTS)
    return dict(zip(*(values.tolist() for values in np.unique(points, return_counts=True)), strict=True))


def _split_of(batches: list[Batch], manifest: Manifest) -> Split:
    pieces, whole = Pieces.join(batch.pieces for batch in batches), manifest.splits[TRAIN].ledger
    held = TokenArrays({c.name: np.concatenate([b.tokens.values(c) for b in batches]) for c in manifest.channels})
    count, copies = pieces.count(), whole.copied.tokens / whole.kept.tokens
    copied = Count(int(count.examples * copies), int(count.tokens * copies))
    extra = int(count.examples * whole.extra_pieces / whole.kept.examples)
    ledger = Ledger(read=count - copied - Count(extra), copied=copied, extra_pieces=extra)
    split = Split(pieces.moved(starts_of(pieces.length)), Tokens([held], manifest.channels), ledger)
    if not manifest.rows:
        return split
    counts, widths = (np.concatenate([getattr(batch, name) for batch in batches]) for name in ("counts", "widths"))
    return split.replace(rows=Rows(np.arange(len(pieces)), ends_of(counts)), widths=widths)

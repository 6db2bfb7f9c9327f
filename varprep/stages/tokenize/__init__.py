"""Records to examples."""

import contextlib
import dataclasses
import itertools
import json
import os
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from varprep.base import digests, files
from varprep.encode.encoder import Encoder, make_encoder
from varprep.encode.images.loading import ImageLoader
from varprep.encode.records.mapping import RecordMap
from varprep.encode.tokenizer.accelerator import AcceleratorDiffered
from varprep.encode.tokenizer.engine import set_threads
from varprep.encode.tokenizer.loading import Tokenizer, load_tokenizer
from varprep.errors import VarprepError
from varprep.model import privacy
from varprep.model.contents import SKIPPED_FILE, TOKENIZER_FOLDER, Contents
from varprep.model.grown_files import with_example_digests
from varprep.model.images import Images
from varprep.model.ledger import Ledger
from varprep.model.manifest import TRAIN, InputFile, Manifest, Part, PartOfFile, Source, TokenizerFacts
from varprep.options.encoding import EncodeOptions
from varprep.options.job import INDEXED
from varprep.options.stages import TokenizeOptions
from varprep.read import BadRecord, Block, Inputs, small_files
from varprep.runtime.resources import Resources
from varprep.stages.tokenize import parts, reading
from varprep.stages.tokenize.blocks import BlockEncoder, MemoryGate, has_differed_before
from varprep.stages.tokenize.collector import Collector
from varprep.stages.tokenize.image_paths import ImageRoots
from varprep.stages.tokenize.parts import FileShare
from varprep.stages.tokenize.source_column import by_source_column
from varprep.stages.tokenize.summary import first_example, with_summary, without_records
from varprep.store.describe import describe
from varprep.store.pipe import PipeWriter
from varprep.transforms.recording import record_stage
from varprep.version import __version__

_TRIED = 20  # records
_PIPE_BATCH = 2**22  # tokens; a usual block goes as one batch, since each costs both ends a millisecond
_FIRST_BLOCKS = "reading the first records"  # in the log, while a slow pipe is waited for


def try_first_records(inputs: Inputs, options: TokenizeOptions) -> None:
    """Raise what `tokenize` would raise about the options and the first block. A stream is left unread."""
    tokenizer, skip_bad = load_tokenizer(options), options.on_bad_record == "skip"
    if not inputs.has_stream:
        inputs = reading.with_tokenizer(inputs, tokenizer)
        blocks = reading.blocks_of(inputs.train, 0, options.limit)
        record_map = RecordMap.of(options.map) if options.map else None
        records, blocks = reading.sample(blocks, inputs.train, skip_bad=skip_bad, record_map=record_map)
        encoding = dataclasses.replace(options.only(EncodeOptions), accelerator="off")
        encoder = make_encoder(records, tokenizer, encoding, record_map=record_map)
        set_threads(1)  # this process may yet fork
        file, block = next(blocks)
        first = block.load().parse()
        image_root = ImageRoots.of([(file, inputs.train[file])], options.image_root).of_file(file)
        bad = encoder.encode(first.values[:_TRIED], ImageLoader(image_root)).bad
        faults = [*first.bad, *(BadRecord(first.lines[at], reason, message) for at, reason, message in bad)]
        if faults and not skip_bad:
            fault = min(faults, key=lambda fault: fault.line)
            raise reading.bad_record(inputs.train[file], fault.line, fault)


def tokenize(
    inputs: Inputs,
    options: TokenizeOptions,
    resources: Resources,
    *,
    cache: str | None = None,
    stream: bool = False,
    blocks: Iterator[tuple[int, Block]] | None = None,
) -> Contents:
    """With `cache`, the tokens are kept there and not in the scratch folder.

    With `stream`, they go to standard output as they are made, and the result has none to gather. `blocks` stands in
    for all the blocks of the training inputs.
    """
    try:
        return _tokenize(inputs, options, resources, cache, stream, blocks)
    except AcceleratorDiffered:
        # What a pipe or the other parts have been given can't be taken back, and a stream can't be read twice.
        if stream or blocks or options.part or inputs.has_stream:
            raise
    contents = _tokenize(inputs, dataclasses.replace(options, accelerator="off"), resources, cache, False, None)
    return contents.with_message("fastokens gave other ids than tokenizers, which then encoded every record again")


def _tokenize(
    inputs: Inputs,
    options: TokenizeOptions,
    resources: Resources,
    cache: str | None,
    stream: bool,
    blocks: Iterator[tuple[int, Block]] | None,
) -> Contents:
    tokenizer, record_map = load_tokenizer(options), RecordMap.of(options.map) if options.map else None
    inputs = reading.with_tokenizer(inputs, tokenizer)
    sources, is_sampled = inputs.sources, blocks is not None
    read_from = inputs.paths_read(options)
    before, skip_bad = reading.stamps(sources), options.on_bad_record == "skip"

    with resources.stage(_FIRST_BLOCKS):
        blocks = blocks or reading.blocks_of(inputs.train, 0, options.limit)
        records, blocks = reading.sample(blocks, sources, skip_bad=skip_bad, record_map=record_map)
    encoder = make_encoder(records, tokenizer, options.only(EncodeOptions), record_map=record_map)
    if has_differed_before(encoder, cache or resources.scratch):
        options = dataclasses.replace(options, accelerator="off")
        encoder = make_encoder(records, tokenizer, options.only(EncodeOptions), record_map=record_map)
    if encoder.images and encoder.images.is_other_template and reading.have_images(sources[1:], encoder):
        options = dataclasses.replace(options, with_images=True)
        encoder = make_encoder(records, tokenizer, options.only(EncodeOptions), record_map=record_map)
    tokenizer, options = encoder.tokenizer, dataclasses.replace(options, with_images=encoder.options.with_images)
    if encoder.kind == "supervised":
        options = dataclasses.replace(options, train_on=options.train_on or "each")
    del records
    encoder = reading.with_other_shapes(encoder, dict(enumerate(sources[1:], 1)), resources.executor)
    part = options.part if isinstance(options.part, tuple) else None
    shares = [FileShare(file, source) for file, source in enumerate(sources)]
    if part:
        validation = shares[len(inputs.train) :] if part[0] == 0 else []
        shares = [*parts.shares(inputs.train, *part), *validation]
    is_cluster, can_start_again = resources.executor.is_cluster, not (is_sampled or options.limit or inputs.has_stream)
    has_small_files = sum(map(small_files.is_small, sources)) >= small_files.FEWEST
    if can_start_again and (part or is_cluster or has_small_files):
        work = reading.work_of(shares, encoder, len(inputs.train), is_cluster=is_cluster)
    else:  # go on from the blocks that were looked at
        work = itertools.chain(blocks, reading.blocks_of(inputs.validation, len(inputs.train), None))
    del blocks
    facts = encoder.facts
    if any(source.holds_tokens for source in sources):  # to read them again after a `mix` with another tokenizer's EOS
        facts = facts | {key: tokenizer.facts[key] for key in ("vocab_size", "eos_id")}
    head = Manifest(
        sources=(Source(sources[0].name, encoder.shape, facts, options.recorded()),),
        kind=encoder.kind,
        tokenizer=TokenizerFacts(**tokenizer.facts),
        kept_columns=dict(encoder.kept),
        extra_channels=encoder.token_columns,
        images=encoder.images.processor.settings if encoder.images and encoder.images.are_expected else None,
    )

    collector, preview = Collector(inputs, head, skip_bad, shares), None
    takes_images = encoder.takes_images
    pipe = PipeWriter(sys.stdout.buffer, privacy.public_manifest(head), read_from, takes_images) if stream else None
    with resources.stage(_FIRST_BLOCKS):
        first = list(itertools.islice(work, 2))
    threads = None if is_cluster else resources.workers if len(first) == 1 else 1
    is_local = not is_cluster and not files.is_url(resources.scratch)
    gate = MemoryGate(resources.scratch, resources.memory // resources.workers) if is_local else None
    is_shared = not stream and (record_map is None or record_map.is_repeatable)
    image_roots = ImageRoots.of(enumerate(sources), options.image_root) if encoder.rule.takes_images else None
    task = BlockEncoder(encoder, cache or resources.scratch, head.channels, threads, is_shared, gate, image_roots)
    results = resources.executor.map(task, itertools.chain(first, work), holds_gil=True)
    sizes = [source.size for source in sources]
    size = None if None in sizes or options.limit else sum(filter(None, sizes)) // (part[1] if part else 1)
    with contextlib.closing(results), resources.progress("tokenizing", size, "B") as advance:
        for file, tokenized in results:
            for block in tokenized:
                examples = collector.add(file, block)
                preview = preview or first_example(examples, tokenizer)
                if pipe:
                    for batch in examples.batches(tokens=_PIPE_BATCH):
                        pipe.write(collector.split_of(file), batch)
                    if block.images and len(examples):
                        pipe.write_images(block.images.located(), is_whole=options.layout == INDEXED)
                    block.delete()
                advance(block.size)
    for source, old, new in zip(sources, before, reading.stamps(sources), strict=True):
        if old != new:
            raise VarprepError(
                f"{source.name} changed while it was being read. Run the command again once it is whole."
            )

    contents = _contents(collector, encoder, tokenizer, options, inputs.named).replace(read_from=read_from)
    contents = with_summary(contents.with_message(*inputs.notes), collector, encoder, preview or "")
    if options.limit is None and not part:
        contents = without_records(contents, collector, inputs.named)
    if options.source_column:
        contents = by_source_column(contents, options.source_column, keeps_it=options.source_column in options.keep)
    if pipe:
        pipe.finish(describe(contents), contents.attachments)
    return contents


def _contents(
    collector: Collector, encoder: Encoder, tokenizer: Tokenizer, options: TokenizeOptions, named: Sequence[str]
) -> Contents:
    part = _part(collector, encoder, *options.part) if isinstance(options.part, tuple) else None
    names = list(collector.tallies)
    if part and part.index > 0:  # the first part has all of validation
        names = [TRAIN] if collector.tallies[TRAIN].examples else []
    splits = {name: collector.split(name) for name in names}
    kind = collector.manifest.kind
    if kind == "tokenized":
        kind = "text" if all(split.pieces.plain.all() for split in splits.values()) else "supervised"
    inputs = tuple(
        InputFile(
            source.name,
            _findable(source.path),
            digests.of_values(read),
            source.unit if read or not part else "line",
            collector.split_of(file),
            size=source.size,
            format=source.options.format,
            lines=collector.lines[file],
            records=collector.records[file],
        )
        for file, (source, read) in enumerate(zip(collector.sources, collector.digests, strict=True))
    )
    inputs = with_example_digests(inputs, [split.pieces for split in splits.values()])
    images = collector.manifest.images if any(split.pieces.has_images for split in splits.values()) else None
    manifest = dataclasses.replace(collector.manifest, kind=kind, inputs=inputs, part=part, images=images)
    attachments = {TOKENIZER_FOLDER + name: data for name, data in tokenizer.files.items()}
    if collector.skipped:
        attachments[SKIPPED_FILE] = "".join(json.dumps(entry) + "\n" for entry in collector.skipped).encode()
    # Ids that proved to be trained throughout lose their mask.
    splits = {name: split.with_channels(manifest.channels) for name, split in splits.items()}
    contents = Contents(manifest, splits, attachments, images=Images(collector.images))
    contents = privacy.public(contents, named)
    read = [entry.digest + entry.split for entry in inputs]
    if manifest.images:  # the records may only name them
        read += [digests.of_bytes(np.ascontiguousarray(split.pieces.hash)) for split in splits.values()]
    return record_stage(contents, options, [encoder.fingerprint, *read])


def _part(collector: Collector, encoder: Encoder, index: int, count: int) -> Part:
    listed = [(source.name, source.size, collector.split_of(file)) for file, source in enumerate(collector.sources)]
    read = [
        PartOfFile(file, collector.lines[file], tuple(blocks), collector.shares[file].sample)
        for file, blocks in enumerate(collector.digests)
        if blocks
    ]
    train = collector.tallies[TRAIN]
    ledger = Ledger() if train.examples else Ledger(records=train.skipped.total(), skipped=dict(train.skipped))
    return Part(index, count, digests.of_values(__version__, listed, encoder.fingerprint, count), tuple(read), ledger)


def _findable(path: str | None) -> str | None:
    return path and (files.redact(path) if files.is_url(path) else os.path.abspath(path))

"""Records to examples."""

import contextlib
import dataclasses
import itertools
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from varprep import digests, files, words
from varprep.encode.encoder import Encoder, make_encoder
from varprep.encode.tokenizer import Tokenizer, load_tokenizer
from varprep.errors import VarprepError
from varprep.ledger import Ledger
from varprep.options.encoding import EncodeOptions
from varprep.options.stages import TokenizeOptions
from varprep.sources import Block, Inputs
from varprep.stages import driver, reading
from varprep.stages.blocks import BlockEncoder, Part
from varprep.stages.summary import about, leaked_examples
from varprep.store.contents import SKIPPED_FILE, TOKENIZER_FOLDER, Contents, Split
from varprep.store.manifest import TRAIN, VALIDATION, InputFile, Manifest, Source, TokenizerFacts
from varprep.store.pieces import Pieces
from varprep.store.pipe import PipeWriter
from varprep.store.tokens import Filed, Held, Tokens, id_type
from varprep.transfer.describe import describe
from varprep.transfer.job import Job
from varprep.transfer.load import settled

_PREVIEW = 70  # characters at each end of a stretch


@dataclass
class _Tally:
    """What the parts of one split have brought so far."""

    pieces: list[Pieces] = field(default_factory=list)
    segments: list[Filed] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    examples: int = 0
    address: int = 0


class _Collector:
    """Takes the parts in order, and gives their records the lines and numbers that they have in the whole."""

    def __init__(self, inputs: Inputs, head: Manifest, skip_bad: bool) -> None:
        self.sources, self._train_files = [*inputs.train, *inputs.validation], len(inputs.train)
        self.tallies = {TRAIN: _Tally()} | ({VALIDATION: _Tally()} if inputs.validation else {})
        self.records, self._lines = [0] * len(self.sources), [0] * len(self.sources)
        self.digests: list[list[str]] = [[] for _ in self.sources]
        self.counts: Counter[str] = Counter()
        self.skipped: list[dict[str, object]] = []
        self.reused = 0
        self._head, self._skip_bad = head, skip_bad

    def split_of(self, file: int) -> str:
        return TRAIN if file < self._train_files else VALIDATION

    def add(self, file: int, part: Part) -> Split:
        """Gives the part's examples as a split of their own."""
        source, tally, first_line = self.sources[file], self.tallies[self.split_of(file)], self._lines[file]
        for fault in part.bad:
            if not self._skip_bad:
                raise reading.bad_record(source, first_line + fault.line, fault)
            self.skipped.append({"file": source.name, **dataclasses.asdict(fault), "line": first_line + fault.line})
        first_example = sum(each.examples for each in self.tallies.values())
        pieces = part.pieces(first_line=first_line, first_example=first_example, file=file)
        alone = Split(pieces, self._tokens([part.segment]), Ledger(), first_row=tally.examples)
        tally.pieces.append(pieces.replace(start=pieces.start + tally.address))
        tally.segments.append(part.segment)
        tally.skipped += Counter(fault.reason for fault in part.bad) + Counter(empty=part.empty)
        tally.examples += len(pieces)
        tally.address += alone.tokens.end
        self.records[file] += len(pieces) + len(part.bad) + part.empty
        self._lines[file] += part.span
        self.digests[file].append(part.digest)
        self.counts.update(part.counts)
        self.reused += part.reused
        return alone

    def split(self, name: str) -> Split:
        tally = self.tallies[name]
        if not tally.examples:
            first = self.sources[0 if name == TRAIN else self._train_files].name
            cause = f"every record was skipped ({_by_reason(tally.skipped)})" if tally.skipped else "it has no records"
            raise VarprepError(f"{first} gives no {name} example: {cause}. Check the file and the column options.")
        pieces = Pieces.join(tally.pieces)
        tally.pieces.clear()
        ledger = Ledger(records=len(pieces) + tally.skipped.total(), skipped=dict(tally.skipped), read=pieces.count())
        return Split(pieces, self._tokens(tally.segments), Ledger() + ledger)

    def _tokens(self, segments: Sequence[Filed]) -> Tokens:
        return Tokens(segments, id_type(self._head.tokenizer.vocab_size), self._head.has_mask)


def tokenize(
    inputs: Inputs,
    options: TokenizeOptions,
    job: Job,
    *,
    cache: str | None = None,
    stream: bool = False,
    blocks: Iterator[tuple[int, Block]] | None = None,
) -> Contents:
    """With `cache`, the tokens are kept there and not in the job's scratch folder.

    With `stream`, they go to standard output as they are made, and the result has none to gather. `blocks` stands in
    for all the blocks of the training inputs.
    """
    sources = [*inputs.train, *inputs.validation]
    named = [*(source.path for source in sources), options.tokenizer, options.chat_template]
    read_from = tuple(os.path.abspath(path) for path in named if path and os.path.exists(path))
    job.protect(read_from)
    job.resumable &= not any(source.is_stream for source in sources)
    before, skip_bad = reading.stamps(sources), options.on_bad_record == "skip"

    tokenizer = load_tokenizer(options)
    records, blocks = reading.sample(
        blocks or reading.blocks_of(inputs.train, 0, options.limit), sources, skip_bad=skip_bad
    )
    encoder = make_encoder(records, tokenizer, options.only(EncodeOptions))
    del records
    work: Iterator[reading.Work] = itertools.chain(
        blocks, reading.blocks_of(inputs.validation, len(inputs.train), None)
    )
    if job.executor.is_cluster and job.resumable and options.limit is None:
        work = reading.cluster_work(sources, 0)
    head = Manifest(kind=encoder.kind, tokenizer=TokenizerFacts(**tokenizer.facts), kept_columns=dict(encoder.kept))

    collector, preview = _Collector(inputs, head, skip_bad), None
    pipe = PipeWriter(sys.stdout.buffer, head, read_from) if stream else None
    first = list(itertools.islice(work, 2))
    threads = None if job.executor.is_cluster else job.workers if len(first) == 1 else 1
    task = BlockEncoder(encoder, cache or job.scratch, id_type(head.tokenizer.vocab_size), threads, shared=not stream)
    results = job.executor.map(task, itertools.chain(first, work), holds_gil=True)
    sizes = [source.size for source in sources]
    size = None if None in sizes or options.limit else sum(filter(None, sizes))
    with contextlib.closing(results), job.progress("tokenizing", size, "B") as advance:
        for file, parts in results:
            for part in parts:
                examples = collector.add(file, part)
                preview = preview or _preview(examples, tokenizer)
                if pipe:
                    for batch in examples.batches():
                        pipe.write(collector.split_of(file), batch)
                    part.delete()
                advance(part.size)
    for source, old, new in zip(sources, before, reading.stamps(sources), strict=True):
        if old != new:
            raise VarprepError(
                f"{source.name} changed while it was being read. Run the command again once it is whole."
            )

    contents = _contents(collector, head, encoder, tokenizer, options).replace(read_from=read_from)
    contents = _summary(contents.noting(*inputs.notes), collector, encoder, preview or "")
    if options.limit is None:
        contents = _without_records(contents, collector, inputs.named)
    if pipe:
        pipe.finish(describe(contents), contents.attachments)
    return contents


def _contents(
    collector: _Collector, head: Manifest, encoder: Encoder, tokenizer: Tokenizer, options: TokenizeOptions
) -> Contents:
    splits = {name: collector.split(name) for name in collector.tallies}
    kind = head.kind
    if kind == "tokenized":
        kind = "text" if all(split.pieces.plain.all() for split in splits.values()) else "supervised"
    inputs = tuple(
        InputFile(source.name, _findable(source.path), digests.of_values(read), source.unit, collector.split_of(file))
        for file, (source, read) in enumerate(zip(collector.sources, collector.digests, strict=True))
    )
    origin = Source(inputs[0].name, encoder.shape, encoder.facts, options.recorded())
    manifest = dataclasses.replace(head, kind=kind, inputs=inputs, sources=(origin,))
    attachments = {TOKENIZER_FOLDER + name: data for name, data in tokenizer.files.items()}
    if collector.skipped:
        attachments[SKIPPED_FILE] = "".join(json.dumps(entry) + "\n" for entry in collector.skipped).encode()
    contents = Contents(manifest, {name: settled(split, manifest) for name, split in splits.items()}, attachments)
    return driver.recorded(contents, options, [encoder.fingerprint, *(entry.digest + entry.split for entry in inputs)])


def _findable(path: str | None) -> str | None:
    return path and (files.redact(path) if files.is_url(path) else os.path.abspath(path))


def _without_records(contents: Contents, collector: _Collector, named: Sequence[str]) -> Contents:
    """An empty file that was named is a mistake. In a folder it may be one."""
    empty = [source.name for source, count in zip(collector.sources, collector.records, strict=True) if not count]
    for name in empty:
        if name in named:
            raise VarprepError(f"{name} has no records. Check that it is the right file, or leave it out.")
    return (
        contents.warning(f"no records in {words.counted(len(empty), 'file')}, such as {empty[0]}")
        if empty
        else contents
    )


def _summary(contents: Contents, collector: _Collector, encoder: Encoder, preview: str) -> Contents:
    contents = contents.noting(*encoder.notes)
    for name, split in contents.splits.items():
        ledger, trained = split.ledger, int(split.pieces.trained.sum(dtype=np.int64))
        share = "" if contents.manifest.kind == "text" else f" ({words.percent(trained, ledger.read.tokens)} trained)"
        contents = contents.noting(
            about(name, f"tokenized {words.counted(ledger.records, 'record')} into ")
            + f"{words.counted(ledger.read.examples, 'example')} of {words.counted(ledger.read.tokens, 'token')}{share}"
            + (f"; skipped {_by_reason(ledger.skipped)}" if ledger.skipped else "")
        )
    if collector.reused:
        blocks = sum(map(len, collector.digests))
        contents = contents.noting(f"reused {collector.reused:,} of {words.counted(blocks, 'tokenized block')}")
    contents = contents.noting(preview).warning(*encoder.warnings, *encoder.describe(collector.counts))
    if collector.skipped:
        first = collector.skipped[0]
        contents = contents.warning(
            f"skipped {words.counted(len(collector.skipped), 'bad record')}, listed in the output's {SKIPPED_FILE}. "
            f"The first is {first['file']} line {first['line']}: {first['message']}"
        )
    if leaked := leaked_examples(contents):
        contents = contents.warning(
            f"{leaked:,} of {words.counted(len(contents.splits[VALIDATION]), 'validation record')} are also in train, "
            "which flatters the validation loss. Remove them, or hold examples out with `varprep split`."
        )
    return contents


def _by_reason(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} ({reason})" for reason, count in counts.items())


def _preview(examples: Split, tokenizer: Tokenizer) -> str | None:
    """The first example, decoded and shortened, with each trained stretch between [[ and ]] unless all is trained."""
    if not len(examples):
        return None
    first = examples.pieces.take(slice(1))
    tokens: Held = examples.tokens.gather(*first.spans())
    places = np.arange(len(tokens))
    mask = places >= first.prompt[0] if tokens.mask is None else tokens.mask
    stretch = mask.astype(np.int8) + (places >= len(tokens) - first.tail[0])
    shown = []
    for indexes in np.split(places, np.flatnonzero(np.diff(stretch)) + 1)[:5]:
        ids = (
            tokens.ids[indexes].tolist()
            if len(indexes) < 400
            else tokens.ids[[*indexes[:200], *indexes[-200:]]].tolist()
        )
        text = tokenizer.decode(ids)
        text = text if len(text) <= 2 * _PREVIEW else f"{text[:_PREVIEW]} ... {text[-_PREVIEW:]}"
        shown.append(f"[[{text}]]" if mask[indexes[0]] and not first.plain[0] else text)
    return f"first example{'' if first.plain[0] else ', [[trained]]'}: {words.printable(''.join(shown))}"

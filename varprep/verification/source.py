"""`--source`: the inputs are read and tokenized again, as the manifest says that they were."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from varprep.base import digests, hashes, large
from varprep.base.arrays import Ints, starts_of, total
from varprep.base.frozen import frozen
from varprep.base.seeds import generator
from varprep.encode.encoder import Encoded, Encoder
from varprep.encode.images.loading import ImageLoader
from varprep.encode.tokenizer.engine import set_threads
from varprep.errors import VarprepError
from varprep.model import local_folders
from varprep.model.ledger import NO_WHOLE_TURN, TOO_LONG
from varprep.model.manifest import TRAIN, Manifest
from varprep.options.verify import VerifyOptions
from varprep.read import Block, InputSource
from varprep.runtime import WorkerLostError
from varprep.runtime.resources import Resources
from varprep.stages.tokenize import reading
from varprep.stages.tokenize.image_paths import ImageRoots
from varprep.verification import inputs
from varprep.verification.accounts import left_out, whole_ledger
from varprep.verification.found import Found
from varprep.verification.problems import Problem
from varprep.verification.source_comparison import Comparison
from varprep.version import __version__

SAMPLE_RECORDS = 1000
SAMPLE_BYTES = 1_000_000_000
"""For each source, a sample takes no further file once it has this much to read."""
_NO_FILE = "it came from a pipe or from memory, so there is no file to compare with"
_FOR_LENGTH = (TOO_LONG, NO_WHOLE_TURN)


@frozen
class _Fresh:
    file: int
    size: int
    digest: str
    span: int
    records: int
    lines: Ints
    """The lines of the records that were tokenized, counted from the block's start."""
    encoded: Encoded
    hashes: Ints


@frozen
class _Retokenizer:
    encoder: Encoder
    stride: int
    threads: int | None
    image_roots: ImageRoots

    def __call__(self, work: tuple[int, Block]) -> _Fresh:
        file, block = work
        if self.threads:
            set_threads(self.threads)
        loaded, encoder = block.load(), self.encoder.for_file(file)
        digest, records = loaded.digest, loaded.parse(encoder.columns)
        lines = np.asarray(records.lines, np.int64)
        # The pieces of a line are judged by all its records, and a line may run on into the next block.
        chosen = (np.arange(len(lines)) + int(digest[:8], 16)) % self.stride == 0
        chosen |= (np.diff(lines, prepend=lines[:1]) == 0) | (np.diff(lines, append=lines[-1:]) == 0)
        encoded = encoder.encode(records.values_at(np.flatnonzero(chosen)), ImageLoader(self.image_roots.of_file(file)))
        encoded = dataclasses.replace(encoded, ids=np.ascontiguousarray(encoded.ids, np.int32), kept={})
        found = hashes.of_spans(encoded.ids, starts_of(encoded.lengths), encoded.lengths)
        if encoded.images and encoded.segments is not None:
            found += encoded.segments.image_hashes()
        return _Fresh(
            file, block.size, digest, int(records.span), len(lines) + len(records.bad), lines[chosen], encoded, found
        )


@dataclass
class _Absent:
    """Examples that the dataset lacks, and the line of the first."""

    count: int = 0
    place: tuple[int, int] = (0, 0)

    def add(self, file: int, lines: Ints) -> None:
        if len(lines) and not self.count:
            self.place = file, int(lines[0])
        self.count += len(lines)


@dataclass
class _InputCounts:
    records: int = 0
    tokenized: int = 0
    examples: int = 0
    tokens: int = 0
    read: list[int] = field(default_factory=list)
    absent: _Absent = field(default_factory=_Absent)
    fitting: _Absent = field(default_factory=_Absent)
    """The absent examples that no stage found too long."""
    problems: list[Problem] = field(default_factory=list)


@frozen
class _Check:
    manifest: Manifest
    found: Found
    tokenizer: dict[str, bytes]
    whereabouts: inputs.Whereabouts
    everything: bool
    resources: Resources
    comparison: Comparison
    maps: tuple[object, ...]
    tally: _InputCounts = field(default_factory=_InputCounts)

    def source(self, number: int) -> None:
        own = [file for file, entry in enumerate(self.manifest.inputs) if entry.source == number]
        if not own:  # its files are listed under another source, or only an earlier run had it
            return
        train = [file for file in own if self.manifest.inputs[file].split == TRAIN]
        limit = inputs.recorded_options(self.manifest, number).limit
        pieces = self.found.pieces
        stored = large.compute(lambda some: some.file[np.isin(some.file, own)], pieces)
        chosen = own if self.everything or limit else self._sample(own, stored)
        # The first records decide the shape of all.
        earliest = stored.min(initial=train[-1])
        leading = [file for file in train if file <= earliest]
        opened = {file: self._open(file) for file in sorted({*chosen, *self._until_records(leading)})}
        if not all(opened.values()):
            return
        sources = {file: source for file, source in opened.items() if source}
        first, checked = (
            [sources[file] for file in leading if file in sources],
            {file: sources[file] for file in chosen},
        )
        encoder = inputs.encoder_of(
            self.manifest, number, first, checked, self.tokenizer, self.resources.executor, self.maps
        )
        examples = large.compute(lambda some: some.example[np.isin(some.file, chosen)], pieces)
        examples.sort()
        # Without a digest to compare, only a file's tokens can show that it has changed.
        has_digests = all(self.manifest.inputs[file].size is not None for file in chosen)
        stride = 1 if self.everything or not has_digests else max(1, len(large.run_ends(examples)) // SAMPLE_RECORDS)
        self._read(number, checked, limit, encoder, stride)

    def _until_records(self, leading: list[int]) -> Iterator[int]:
        for file in leading:
            yield file
            source = self._open(file, quietly=True)
            if not source or any(block.load().parse(()).values for block in source.blocks()):
                return

    def _sample(self, own: list[int], stored: Ints) -> list[int]:
        """All files if they are few and small, or else some at random from `stored`, which has each piece's file."""
        rng, chosen, size = generator(0, "verify"), [], 0
        drawn = rng.choice(stored, SAMPLE_RECORDS).tolist() if len(stored) else []
        for file in list(dict.fromkeys([*drawn, *own]))[:SAMPLE_RECORDS]:
            chosen.append(file)
            source = self._open(file, quietly=True)
            if (size := size + ((source and source.size) or 0)) >= SAMPLE_BYTES:
                break
        return sorted(chosen)

    def _open(self, file: int, *, quietly: bool = False) -> InputSource | None:
        entry = self.manifest.inputs[file]
        if (path := self.whereabouts.find(file)) is None:
            if not quietly and not any(problem.line is None for problem in self.tally.problems):
                fault = _NO_FILE
                if entry.path:
                    original = local_folders.original_path(entry)
                    fault = f"it is no longer at {original}" if original else "it was not found on this machine"
                remedy = "Pass --input with its new place" if entry.path else "Pass --input with a file of its records"
                self.tally.problems.append(Problem("source", f"{fault}. {remedy}", file=file, could_check=False))
            return None
        return inputs.source_of(self.manifest, file, path)

    def _read(
        self, number: int, sources: dict[int, InputSource], limit: int | None, encoder: Encoder, stride: int
    ) -> None:
        tally, entries = self.tally, self.manifest.inputs
        parts = [[file for file in sources if (entries[file].split == TRAIN) == is_train] for is_train in (True, False)]
        work = (
            (part[place], block)
            for part, most in zip(parts, (limit, None), strict=True)
            for place, block in reading.blocks_of([sources[file] for file in part], 0, most)
        )
        image_roots = ImageRoots.of(sorted(sources.items()), encoder.options.image_root)
        task = _Retokenizer(encoder, stride, None if self.resources.executor.is_cluster else 1, image_roots)
        results, narrowest = self.resources.executor.map(task, work, holds_gil=True), _narrowest(self.manifest, number)
        lines, seen = dict.fromkeys(sources, 0), {file: list[str]() for file in sources}
        size = None if limit else sum(source.size or 0 for source in sources.values())
        with contextlib.closing(results), self.resources.progress("tokenizing again", size, "B") as advance:
            for fresh in results:
                encoded, at = fresh.encoded, fresh.lines + lines[fresh.file]
                absent = self.comparison.add(fresh.file, at, encoded, fresh.hashes)
                tally.absent.add(fresh.file, at[encoded.records[absent]])
                tally.fitting.add(fresh.file, at[encoded.records[absent[encoded.lengths[absent] <= narrowest]]])
                tally.records += fresh.records
                tally.tokenized += len(at)
                tally.examples += len(encoded.lengths)
                tally.tokens += total(encoded.lengths)
                lines[fresh.file] += fresh.span
                seen[fresh.file].append(fresh.digest)
                advance(fresh.size)
        tally.read += sources
        with_digest = [file for file in sources if entries[file].size is not None]
        changed = [file for file in with_digest if digests.of_values(seen[file]) != entries[file].digest]
        for file in changed[:1]:
            what = "it, its index or its mask" if sources[file].holds_tokens else "it"
            tally.problems.append(Problem("source", f"{what} has changed since it was tokenized", file=file))


def check_source(
    location: str,
    manifest: Manifest,
    found: Found,
    tokenizer: dict[str, bytes],
    options: VerifyOptions,
    resources: Resources,
) -> tuple[dict[str, int], list[Problem]]:
    assert isinstance(options.input, tuple) and isinstance(options.map, tuple)
    everything, comparison = options.source == "all", Comparison(found, manifest)
    manifest = inputs.with_a_source_for_each_settings(manifest)
    check = _Check(
        manifest,
        found,
        tokenizer,
        inputs.Whereabouts(manifest.inputs, options.input, location),
        everything,
        resources,
        comparison,
        options.map,
    )
    tally = check.tally
    for number, source in enumerate(manifest.sources):
        try:
            check.source(number)
        except WorkerLostError:
            raise
        except VarprepError as error:
            tally.problems.append(
                Problem(
                    "source", f"{source.name} can't be tokenized again: {str(error).rstrip('.')}", could_check=False
                )
            )
    problems = comparison.problems(tally.read if everything else [])
    problems = problems or list(_ledger_problems(manifest, tally, everything))[:1]
    if manifest.varprep_version != __version__:
        cause = f" (varprep {manifest.varprep_version} wrote it; if the input is unchanged, tokenize it again)"
        problems = [dataclasses.replace(problem, fault=problem.fault + cause) for problem in problems]
    counts = {"files": len(manifest.inputs), "files_read": len(tally.read), "records": tally.records}
    return counts | {"tokenized": tally.tokenized}, problems + tally.problems


def _narrowest(manifest: Manifest, source: int) -> float:
    """The smallest length limit of any stage that this source went through."""
    stages = (*manifest.sources[source].stages, *manifest.stages)
    stages += tuple(stage for phase in manifest.phases for stage in phase.stages)
    widths = [s.options[key] for s in stages for key in ("seq_len", "max_length") if key in s.options]
    if manifest.rows and manifest.sides_in_row > 1:
        widths.append(manifest.rows.width // 2 - manifest.rows.align + 1)
    return min(widths, default=np.inf)


def _ledger_problems(manifest: Manifest, tally: _InputCounts, everything: bool) -> Iterator[Problem]:
    ledger = whole_ledger(manifest)
    gone = (ledger.all_dropped + left_out(ledger)).examples
    if manifest.run and manifest.run.joined:  # it keeps each source's validation set of one phase
        gone += ledger.held_out.examples
        if len({entry.name for entry in manifest.inputs}) < len(manifest.inputs):
            gone += tally.examples  # a record may be stored under another listing of its file
    if manifest.run and (manifest.run.joined or manifest.run.continued):
        # The pieces of different passes can't be counted against each other, but no example has under two tokens.
        gone += ledger.unscheduled.tokens // 2
    for_length = sum(count.examples for reason, count in ledger.dropped.items() if reason in _FOR_LENGTH)
    for absent, allowed in ((tally.fitting, gone - for_length), (tally.absent, gone)):
        if absent.count > allowed:
            fault = "the dataset lacks this record, and its ledger gives no reason"
            if allowed:
                fault = (
                    f"the dataset lacks {absent.count:,} records from this one on, and its ledger explains {allowed:,}"
                )
            yield Problem("source", fault, file=absent.place[0], line=absent.place[1])
    if len(tally.read) == len(manifest.inputs):
        totals = {"records": (tally.records, ledger.records)}
        if everything:
            totals |= {"examples": (tally.examples, ledger.read.examples), "tokens": (tally.tokens, ledger.read.tokens)}
        # The phases of a joined run may have read different versions of a file.
        for noun, (given, said) in () if manifest.run and manifest.run.joined else totals.items():
            if given != said:
                remedy = "" if everything else ". `--source all` finds the line"
                yield Problem("source", f"the inputs give {given:,} {noun}, and the ledger read {said:,}{remedy}")

"""The sources of several datasets as one list, in which each has one name and one number."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints
from varprep.base.frozen import frozen
from varprep.model.contents import Split
from varprep.model.ledger import Ledger
from varprep.model.manifest import InputFile, Manifest, Portion, Source, TokenizeSettings
from varprep.model.pieces import Pieces


@frozen
class Renumbering:
    """The new number of each of a dataset's sources and files."""

    sources: Ints
    files: Ints

    def pieces(self, pieces: Pieces) -> Pieces:
        return pieces.replace(source=_renumber(self.sources, pieces.source), file=_renumber(self.files, pieces.file))

    def ledger(self, ledger: Ledger) -> Ledger:
        own = dict(zip(self.sources.tolist(), ledger.by_source(len(self.sources)), strict=True))
        return dataclasses.replace(ledger, sources={n: each for n, each in sorted(own.items()) if each != Ledger()})

    def split(self, split: Split) -> Split:
        return split.replace(pieces=self.pieces(split.pieces), ledger=self.ledger(split.ledger))

    def portion(self, portion: Portion) -> Portion:
        sources = tuple(self.sources[list(portion.sources)].tolist())
        return dataclasses.replace(portion, sources=sources, parts=tuple(map(self.portion, portion.parts)))


def _renumber(numbers: Ints, column: Ints) -> Ints | int:
    if large.is_uniform(column):
        return int(numbers[column[0]])
    return column if np.array_equal(numbers, np.arange(len(numbers))) else large.take(numbers, column)


def with_settings(source: Source, settings: TokenizeSettings) -> tuple[Source, int]:
    """The source with these among its settings, and their place. A `--limit` holds for one `tokenize` alone."""
    if settings in source.all_settings and not settings.options.get("limit"):
        return source, source.all_settings.index(settings)
    return dataclasses.replace(source, other_settings=(*source.other_settings, settings)), len(source.all_settings)


def _with_settings_of(source: Source, other: Source) -> Source:
    return dataclasses.replace(source, **vars(other.all_settings[0]), other_settings=other.other_settings)


class SourceList:
    """A source is known by its records and how they were tokenized, or else by its name."""

    def __init__(self) -> None:
        self.sources: list[Source] = []
        self.inputs: list[InputFile] = []
        self._by_key = collections.defaultdict[str, list[int]](list)
        self._by_name: dict[str, int] = {}
        self._files: dict[tuple[object, ...], int] = {}
        self._has_files: set[int] = set()

    @classmethod
    def of(cls, sources: Iterable[Source]) -> "SourceList":
        known = cls()
        for source in sources:
            known._append(source)
        return known

    def has_records_of(self, source: Source) -> bool:
        return bool(self._by_key[source.key])

    def extend(self, manifest: Manifest, sources: Sequence[Source]) -> Renumbering:
        """Add `sources`, which stand for those of `manifest`, as new ones. Files that are here stay listed once."""
        numbers = [self._append(source) for source in sources]
        return self._with_files(manifest, numbers, [source.key for source in sources])

    def merge(self, manifest: Manifest) -> Renumbering:
        """Add those of a dataset's sources that are not here yet. The others keep their names and numbers."""
        return self._with_files(manifest, self.merge_sources(manifest.sources), [""] * len(manifest.sources))

    def merge_sources(self, sources: Sequence[Source]) -> list[int]:
        found: dict[int, int] = {}
        taken: set[int] = set()
        for candidates in (self._by_key_and_name, lambda s: self._by_key[s.key], self._by_name_alone):
            for old, source in enumerate(sources):
                if old not in found and (free := [n for n in candidates(source) if n not in taken]):
                    found[old] = free[0]
                    taken.add(free[0])
        for old, source in enumerate(sources):
            if old not in found:
                found[old] = self._append(source)
                continue
            known = self.sources[number := found[old]]
            groups = tuple(dict.fromkeys(known.groups + source.groups))
            merged = dataclasses.replace(known if known.tokens else source, name=known.name, groups=groups)
            self.sources[number] = _with_settings_of(merged, known) if number in self._has_files else merged
            if number not in self._by_key[source.key]:
                self._by_key[source.key].append(number)
        return [found[old] for old in range(len(sources))]

    def _by_key_and_name(self, source: Source) -> list[int]:
        return [number for number in self._by_key[source.key] if self.sources[number].name == source.name]

    def _by_name_alone(self, source: Source) -> list[int]:
        """A source that has gained or lost files, or was tokenized again with other options."""
        number = self._by_name.get(source.name)
        return [] if number is None or self.sources[number].shape != source.shape else [number]

    def _append(self, source: Source) -> int:
        names = (source.name if count == 1 else f"{source.name} ({count})" for count in range(1, len(self.sources) + 2))
        name, number = next(name for name in names if name not in self._by_name), len(self.sources)
        self.sources.append(dataclasses.replace(source, name=name))
        self._by_name[name] = number
        self._by_key[source.key].append(number)
        return number

    def _with_files(self, manifest: Manifest, numbers: Sequence[int], marks: Sequence[str]) -> Renumbering:
        """Two files are one if they have the same content, gave the same examples, and their sources the same mark."""
        files, seen = [], collections.Counter[tuple[object, ...]]()
        readings = [source.reading for source in manifest.sources]
        new_settings: dict[tuple[int, int], int] = {}
        had_files = set(self._has_files)
        for entry in manifest.inputs:
            number, examples = numbers[entry.source], entry.examples_digest or readings[entry.source]
            seen[identity := (entry.digest, entry.split, examples, marks[entry.source])] += 1
            file = self._files.setdefault((*identity, seen[identity]), len(self.inputs))
            if file == len(self.inputs):
                own, place = manifest.sources[entry.source], entry.settings
                if number not in self._has_files:
                    self.sources[number] = _with_settings_of(self.sources[number], own)
                    self._has_files.add(number)
                elif number in had_files:
                    if (number, place) not in new_settings:
                        added = with_settings(self.sources[number], own.all_settings[place])
                        self.sources[number], new_settings[number, place] = added
                    place = new_settings[number, place]
                self.inputs.append(dataclasses.replace(entry, source=number, settings=place))
            if self.inputs[file].source != number:
                self._shares_files(number)
            files.append(file)
        for number, source in zip(numbers, manifest.sources, strict=True):
            if source.shares_files:
                self._shares_files(number)
        return Renumbering(np.array(numbers, np.int32), np.array(files, np.int32))

    def _shares_files(self, number: int) -> None:
        self.sources[number] = dataclasses.replace(self.sources[number], shares_files=True)

"""What the stores of all layouts share: a manifest that lists shards, each with its provenance beside it."""

import contextlib
import itertools
import os
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property

import pyarrow as pa

from varprep.base import arrow, files, words
from varprep.errors import VarprepError
from varprep.model.contents import HISTORY_FOLDER, SKIPPED_FILE, TOKENIZER_FOLDER, Contents, PlacedPieces, Split
from varprep.model.manifest import MANIFEST, TRAIN, UNSCHEDULED, Manifest, Shard
from varprep.model.tokens import TokenBuffer, Tokens
from varprep.runtime import Executor
from varprep.runtime.resources import Resources
from varprep.store import image_files, provenance, shared_files
from varprep.store.listed_files import Identity, identity, read_listed, replaced_error
from varprep.store.manifest_file import read_manifest
from varprep.store.store import Store, finish_loading

ShardLoader = Callable[[Shard], tuple[PlacedPieces, list[TokenBuffer]]]
"""Reads one shard's pieces, and any tokens that the shard itself holds. It may run on another machine."""


class FolderStore(Store):
    location: str
    opens_in_datasets: bool
    """The `datasets` library can open the folder by itself."""

    def __init__(self, path: str, location: str, manifest: Manifest, opened_as: Identity | None) -> None:
        """`location` is where `path` leads, and `opened_as` the identity of a local manifest before it was read."""
        self.location, self.manifest, self._opened_as = location, manifest, opened_as
        own = path if files.is_url(path) else os.path.abspath(path)
        self.read_from = tuple(map(files.redact, [own, *shared_files.homes(manifest, location)]))
        self.images = image_files.open_images(location, manifest)

    @property
    def is_mapped(self) -> bool:
        """Whether the rendered rows lie as they are in local files, so that a byte's place in one finds it again."""
        return self.opens_in_datasets and not self.manifest.compression and not files.is_url(self.location)

    def shard_starts(self, split: str) -> list[int]:
        return self._shard_starts[split]

    @cached_property
    def _shard_starts(self) -> dict[str, list[int]]:
        splits = self.manifest.splits
        return {name: [0, *itertools.accumulate(shard.rows for shard in splits[name].shards)] for name in splits}

    def shard_plan(self, split: str, shard: int, columns: Collection[str] | None = None) -> Split:
        file = read_listed(self.location, self.manifest.splits[split].shards[shard].provenance)
        return provenance.as_split(provenance.read(file, self.manifest, columns), Tokens([], ()), self.manifest)

    def check_row_counts(self) -> None:
        for split, facts in self.manifest.splits.items():
            counts = {"shards": self.shard_starts(split)[-1]}
            if split == TRAIN and self.manifest.phases:
                counts["steps"] = self.manifest.phases[-1].rows.stop
            for place, count in counts.items():
                if count != facts.rows or not (count or self.manifest.part):
                    raise VarprepError(
                        f"{self.name}: its manifest is damaged (it gives {split} {words.counted(facts.rows, 'row')}, "
                        f"and its {place} have {count:,}). Copy the dataset or build it again."
                    )

    def attachments(self, prefix: str | tuple[str, ...]) -> dict[str, bytes]:
        found = {}
        for stored in self.manifest.other_files:
            if stored.path.startswith(prefix):
                data = read_listed(self.location, stored).data
                # A history has an entry for every piece that was trained, so it stays mapped.
                found[stored.path] = arrow.as_bytes(data) if stored.path.startswith(HISTORY_FOLDER) else bytes(data)
        return found

    def load(self, resources: Resources, *, tokens: bool = True) -> Contents:
        manifest, loader, splits = self.manifest, self._shard_loader(resources, tokens), {}
        listed = {name: facts.shards for name, facts in manifest.splits.items()}
        if manifest.unscheduled:
            listed[UNSCHEDULED] = manifest.unscheduled
        rows = sum(shard.rows for shards in listed.values() for shard in shards)
        with resources.progress("reading", rows, "row") as advance:
            for name, shards in listed.items():
                placed, buffers = provenance.GrowingPlaced(manifest), []
                with contextlib.closing(resources.executor.map(loader, shards, ahead=2)) as results:
                    for shard, (shard_placed, shard_buffers) in zip(shards, results, strict=True):
                        placed.extend([shard_placed])
                        buffers += shard_buffers
                        advance(shard.rows)
                splits[name] = self._split_of(placed.finish(), buffers)
        attachments = self.attachments((TOKENIZER_FOLDER, SKIPPED_FILE, HISTORY_FOLDER))
        return finish_loading(Contents(manifest, splits, attachments, self.read_from, images=self.images), self.name)

    def check_linked_files(self) -> None:
        shared_files.check_present(self.manifest, self.location)

    def faults_beside_shards(self, executor: Executor) -> list[str]:
        """For `verify`: reads the files that the rows point into, whole. Raises if one isn't there."""
        self.check_linked_files()
        return shared_files.faults(self.manifest, self.location, executor)

    @abstractmethod
    def as_rendered(
        self, shard: Shard, records: Iterator[pa.RecordBatch], origins: Iterator[pa.RecordBatch]
    ) -> Iterator[tuple[pa.RecordBatch, pa.RecordBatch]]:
        """For `verify`: from the batches of a shard's two files, the rows that a trainer gets and their provenance."""

    @abstractmethod
    def _shard_loader(self, resources: Resources, tokens: bool) -> ShardLoader: ...

    @abstractmethod
    def _split_of(self, placed: PlacedPieces, buffers: Sequence[TokenBuffer]) -> Split:
        """A split, from what the loader gave for all its shards."""

    def _check_not_replaced(self) -> None:
        """Raise if the folder now has another manifest."""
        if self._opened_as and identity(files.join(self.location, MANIFEST)) == self._opened_as:
            return
        if read_manifest(self.location) != self.manifest:
            raise replaced_error(self.location)

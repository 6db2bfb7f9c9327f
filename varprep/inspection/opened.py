"""A dataset to look at, and the workers and the memory to do that with."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property

from varprep.base import large
from varprep.model.contents import Contents, Split
from varprep.model.privacy import public_manifest
from varprep.options.job import JobOptions
from varprep.pipeline.dataset import DatasetLike, store_of
from varprep.runtime import Result
from varprep.runtime.resources import Resources
from varprep.store.publish.output import read_only_resources
from varprep.store.store import Store

MEMORY = 512_000_000
"""Arrays that are large beside this go to scratch files. Looking at a dataset gains little from more."""


class Opened:
    def __init__(self, store: Store, resources: Resources) -> None:
        self.store, self.resources = store, resources
        self.manifest = public_manifest(store.manifest)

    @cached_property
    def plan(self) -> Contents:
        """Every piece and its row, perhaps without tokens."""
        return self.store.load(self.resources, tokens=False)

    def map(self, split: str, function: Callable[[Split], Result]) -> Iterator[Result]:
        """The result for each shard of a split in turn."""
        return self.store.map_plan(split, function, self.resources.executor)


@contextlib.contextmanager
def open_for_inspection(dataset: DatasetLike) -> Iterator[Opened]:
    with (
        read_only_resources(JobOptions()) as resources,
        large.stored_in(resources.local_scratch, min(resources.memory, MEMORY)),
    ):
        yield Opened(store_of(dataset, resources), resources)

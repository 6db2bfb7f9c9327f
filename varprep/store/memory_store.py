"""The store of a dataset that has no folder: a stage's result, or what came through a pipe."""

from collections.abc import Collection, Iterator
from functools import cached_property

from varprep.base import large
from varprep.model.contents import Contents, Split
from varprep.model.manifest import TRAIN, Manifest
from varprep.runtime.resources import Resources
from varprep.store.describe import describe
from varprep.store.row_sources import PlannedRows, RowSource
from varprep.store.store import Store


class MemoryStore(Store):
    def __init__(self, contents: Contents) -> None:
        self._contents, self.read_from, self.images = contents, contents.read_from, contents.images

    @cached_property
    def manifest(self) -> Manifest:  # type: ignore[override]
        return describe(self._contents)

    def shard_starts(self, split: str) -> list[int]:
        """In place of shards it has stretches of whole steps, each with about a chunk of pieces."""
        facts, phases = self.manifest.splits[split], self.manifest.phases if split == TRAIN else ()
        starts: list[int] = []
        for rows, step_rows in [(phase.rows, phase.step_rows) for phase in phases] or [(range(facts.rows), 1)]:
            steps = max(large.CHUNK * facts.rows // facts.pieces // step_rows, 1)
            starts += rows[:: steps * step_rows]
        return [*starts, facts.rows]

    def shard_plan(self, split: str, shard: int, columns: Collection[str] | None = None) -> Split:
        whole = self._contents.splits[split]
        if columns is not None:
            whole = whole.replace(pieces=whole.pieces.only(*columns))
        return whole.part(*self.shard_starts(split)[shard : shard + 2])

    def _shard_with_tokens(self, split: str, shard: int) -> Iterator[Split]:
        yield self.shard_plan(split, shard)

    def rendering(self, split: str) -> RowSource:
        whole = self._contents.splits[split]
        return PlannedRows(self.manifest, [0, len(whole)], lambda shard: whole, is_remote=whole.tokens.is_remote)

    def attachments(self, prefix: str | tuple[str, ...]) -> dict[str, bytes]:
        return {path: data for path, data in self._contents.attachments.items() if path.startswith(prefix)}

    def load(self, resources: Resources, *, tokens: bool = True) -> Contents:
        return self._contents

    def check_linked_files(self) -> None:
        """They were checked when it was loaded."""

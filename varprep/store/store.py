"""`Store`: the one way to read a dataset, whatever its layout and wherever it lies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator

import numpy as np

from varprep.base import files
from varprep.base.arrays import Ints
from varprep.errors import VarprepError
from varprep.model.contents import TOKENIZER_FOLDER, Batch, Contents, Split
from varprep.model.images import Images
from varprep.model.ledger import Count
from varprep.model.manifest import TRAIN, UNSCHEDULED, Manifest
from varprep.model.pieces import Pieces
from varprep.model.tokens import Tokens
from varprep.runtime import Executor, Result
from varprep.runtime.resources import Resources
from varprep.store import old_formats
from varprep.store.row_sources import RowSource, gather_rows, overlaps


class Store(ABC):
    """Gives some rows of a split in three forms: their `plan`, their `tokens`, or their `rendering` for a trainer.

    It reads only what it is asked for, a shard at a time. `load` gives the whole dataset, as a stage takes it.
    """

    manifest: Manifest
    location: str | None = None
    """The folder or URL. None for a dataset in memory, and for one that came through a pipe."""
    read_from: tuple[str, ...]
    """The files and folders that it depends on, which an output must not replace."""
    images: Images
    """Gives the bytes of an image that its rows name."""

    @property
    def name(self) -> str:
        """What messages call it."""
        return files.redact(self.location or "this dataset")

    @abstractmethod
    def shard_starts(self, split: str) -> list[int]:
        """The first row of each shard, and last the number of rows. A run's shards hold whole steps."""

    @abstractmethod
    def shard_plan(self, split: str, shard: int, columns: Collection[str] | None = None) -> Split:
        """A shard's rows, with their pieces in stored order. It reads no token, and the result may have none.

        Naming the `columns` of `Pieces` that are needed makes it quicker. The others may then hold their defaults.
        """

    @abstractmethod
    def _shard_with_tokens(self, split: str, shard: int) -> Iterator[Split]:
        """The same in consecutive parts, from which tokens can be gathered."""

    @abstractmethod
    def rendering(self, split: str) -> RowSource:
        """Gives any rows of a split with their target's columns. A missing file raises at once, not hours later."""

    @abstractmethod
    def attachments(self, prefix: str | tuple[str, ...]) -> dict[str, bytes]:
        """The files that travel with the dataset and whose paths begin so: its tokenizer, say, or its history."""

    @abstractmethod
    def load(self, resources: Resources, *, tokens: bool = True) -> Contents:
        """The whole dataset. Without `tokens` it may be the plan alone."""

    @abstractmethod
    def check_linked_files(self) -> None:
        """Raise if another dataset no longer has the files that this one takes from it."""

    def plan(self, split: str, rows: range, columns: Collection[str] | None = None) -> Iterator[Split]:
        """These rows as `shard_plan` gives them, a part for each shard that has some."""
        for shard, low, high in overlaps(self.shard_starts(split), rows.start, rows.stop):
            whole = self.shard_plan(split, shard, columns)
            yield whole if high - low == len(whole) else whole.part(low, high)

    def map_plan(self, split: str, function: Callable[[Split], Result], executor: Executor) -> Iterator[Result]:
        """The result of `function` for each shard's plan. At the end, the pieces must be those of the ledger."""
        self.check_linked_files()

        def task(shard: int) -> tuple[Count, Result]:
            part = self.shard_plan(split, shard)
            return part.pieces.count(), function(part)

        found = Count()
        for count, result in executor.map(task, range(len(self.shard_starts(split)) - 1), ahead=2):
            found += count
            yield result
        _check_count(self.name, split, found, self.manifest.splits[split].ledger.stored)

    def tokens(self, split: str, rows: Ints) -> Iterator[tuple[Ints, Batch]]:
        """Just these ascending rows with their tokens, in batches. Each comes with the numbers of its rows."""
        bounds = np.searchsorted(rows, self.shard_starts(split))
        for shard in np.flatnonzero(np.diff(bounds)).tolist():
            wanted = rows[bounds[shard] : bounds[shard + 1]]
            for part in self._shard_with_tokens(split, shard):
                count = np.searchsorted(wanted, part.first_row + len(part))
                for batch in gather_rows(part, wanted[:count] - part.first_row, self.manifest):
                    yield wanted[: len(batch)], batch
                    wanted = wanted[len(batch) :]
                if not len(wanted):
                    break

    def tokenizer_files(self) -> dict[str, bytes]:
        """By their names in a tokenizer's folder."""
        return {path.removeprefix(TOKENIZER_FOLDER): data for path, data in self.attachments(TOKENIZER_FOLDER).items()}


def finish_loading(contents: Contents, name: str) -> Contents:
    """Give each split its ledger, which must count what was read, and put the unscheduled pieces back in train."""
    splits = {}
    for key, split in contents.splits.items():
        ledger = contents.manifest.splits[TRAIN if key == UNSCHEDULED else key].ledger
        _check_count(name, key, split.pieces.count(), ledger.unscheduled if key == UNSCHEDULED else ledger.stored)
        splits[key] = split.replace(ledger=ledger, first_row=0)
    if (left := splits.pop(UNSCHEDULED, None)) is not None:
        train, tokens, pieces = splits[TRAIN], splits[TRAIN].tokens, left.pieces
        if not contents.manifest.token_files:  # a pipe brought their tokens apart from those of train
            pieces, bases = pieces.with_addresses_shifted(tokens.end), left.tokens.bases + tokens.end
            tokens = Tokens([*tokens.buffers, *left.tokens.buffers], tokens.channels, np.append(tokens.bases, bases))
        splits[TRAIN] = train.replace(pieces=Pieces.join([train.pieces, pieces]), tokens=tokens)
    return old_formats.upgrade(contents.replace(splits=splits))


def _check_count(name: str, split: str, found: Count, expected: Count) -> None:
    if found != expected:
        raise VarprepError(
            f"{name}: {split} holds {found.tokens:,} tokens in {found.examples:,} pieces, and its ledger says "
            f"{expected.tokens:,} in {expected.examples:,}. Build the dataset again."
        )

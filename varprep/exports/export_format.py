"""What an export format is, and the messages that several formats share."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal

from varprep.base import files
from varprep.base.arrays import total
from varprep.base.frozen import frozen
from varprep.errors import UsageError
from varprep.exports import ids
from varprep.model.checked import CheckedWriter
from varprep.model.contents import TOKENIZER_FOLDER, Batch, Contents
from varprep.model.manifest import Manifest
from varprep.store.shard_writer import Written
from varprep.targets import advice


@frozen
class Exported:
    """An export whose shards are written."""

    name: str
    contents: Contents
    manifest: Manifest
    shards: Mapping[str, Sequence[Written]]
    """The written shards, by the name of their split."""

    def path(self, *parts: str) -> str:
        return files.join(self.name, *parts)

    @property
    def tokenizer(self) -> str:
        """What a trainer loads the dataset's tokenizer by."""
        is_own = advice.has_own_tokenizer(self.manifest)
        return self.path(TOKENIZER_FOLDER.rstrip("/")) if is_own else self.manifest.tokenizer.name

    def shard_tokens(self, split: str) -> list[int]:
        tokens = ids.row_tokens(self.contents.splits[split])
        return [total(tokens[shard.start : shard.stop]) for shard in self.shards[split]]


@frozen
class ExportFormat:
    holds: Literal["ids", "ids and mask", "columns"]
    """What its files have a place for. "columns" is all that the dataset's own folder holds."""
    paths: Callable[[Manifest, str, int, int], Sequence[str]]
    """The files of one shard, from its split, its index and the number of shards."""
    write: Callable[[Iterator[Batch], Sequence[CheckedWriter], Manifest], None]
    """Fills those files from the shard's rows. It may run on another machine."""
    settings: Callable[[Exported], list[str]]
    """How to give the export to its trainer."""
    warnings: Callable[[Exported], list[str]] = lambda exported: []
    check: Callable[[Manifest], object] = lambda manifest: None
    """Raises `UsageError`, naming what works, for a dataset that the format's reader would misread."""
    other_files: Callable[[Exported], Mapping[str, bytes]] = lambda exported: {}
    """Small files to write beside the shards, by their path."""
    is_parquet: bool = False
    """Its files say their own types, and can be compressed."""
    one_shard: bool = False
    """Its reader takes each split as a single file."""
    largest_shard: int | None = None
    """The largest `--shard-size` that it allows."""


def shard_number(index: int, count: int) -> str:
    """Such as 00002-of-00007. Readers sort by name, so all indexes have as many digits."""
    return f"{index:0{max(5, len(str(count)))}d}-of-{count:05d}"


def data_files(*suffixes: str) -> Callable[[Manifest, str, int, int], list[str]]:
    """The usual `ExportFormat.paths`: SPLIT/data-NUMBER with each of these suffixes."""
    return functools.partial(_data_files, suffixes)  # a lambda could not be sent to a worker


def _data_files(suffixes: Sequence[str], manifest: Manifest, split: str, index: int, count: int) -> list[str]:
    return [f"{split}/data-{shard_number(index, count)}{suffix}" for suffix in suffixes]


def refuse_rows(manifest: Manifest, trainer: str) -> None:
    if manifest.rows:
        raise UsageError(
            f"{trainer} makes and shuffles its own rows, so it would not train on these. "
            "Export the examples, before `pack` or `pad`."
        )


def lost_sort(manifest: Manifest, trainer: str) -> list[str]:
    """A warning if the dataset is sorted, for a trainer that shuffles."""
    return [f"{trainer} shuffles what it reads, which undoes the sort by {manifest.sort.by}."] if manifest.sort else []


def run_comment(manifest: Manifest) -> list[str]:
    """The shape of a run, as a comment for a trainer whose settings have no fixed names."""
    return [
        f"# {'then' if n else 'once and unshuffled'}: {line}" for n, line in enumerate(advice.phase_shapes(manifest))
    ]

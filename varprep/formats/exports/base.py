"""What an export format is."""

from collections.abc import Callable
from dataclasses import dataclass

from varprep.data.contents import Contents
from varprep.data.manifest import Manifest
from varprep.formats.shards import ShardFormat


@dataclass(frozen=True)
class Exported:
    """A finished export, as its summary sees it."""

    name: str
    contents: Contents
    manifest: Manifest
    shard_counts: dict[str, int]


@dataclass(frozen=True)
class Format:
    shards: ShardFormat
    settings: Callable[[Exported], list[str]]
    """How to give the export to its trainer."""
    warnings: Callable[[Exported], list[str]] = lambda exported: []
    check: Callable[[Manifest], None] = lambda manifest: None
    """Raises `UsageError`, naming what works, for a dataset that the format's reader would misread."""
    card: Callable[[Manifest, str], bytes] | None = None
    """The README.md, from the manifest and a digest of the shards."""
    ids_only: bool = True
    """It has no place for a mask, nor for the parts of a preference."""


def stem(split: str, index: int, count: int) -> str:
    """A shard's path without its suffix. Readers sort by name, so all indexes have as many digits."""
    return f"{split}/data-{index:0{max(5, len(str(count)))}d}-of-{count:05d}"

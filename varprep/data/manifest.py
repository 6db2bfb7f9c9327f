"""`varprep.json`: all that is known about a dataset without reading a shard. docs/format.md describes each key."""

import dataclasses
import json
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from varprep.base import files
from varprep.data.ledger import Ledger
from varprep.errors import VarprepError
from varprep.version import __version__

FORMAT_VERSION = 1
MANIFEST = "varprep.json"
DATASET_DICT = "dataset_dict.json"
EXPORT_MANIFEST = ".varprep-export.json"
"""Marks the output of `export`. Its key "files" lists each file's "path"."""
TRAIN, VALIDATION = "train", "validation"
KINDS = {
    "text": "text",
    "supervised": "supervised examples",
    "pairs": "preference pairs",
    "unpaired": "unpaired preferences",
}
"""Each kind of dataset, and what messages call it."""


@dataclass(frozen=True)
class TokenizerFacts:
    name: str
    digest: str
    vocab_size: int
    bos_id: int | None
    eos_id: int
    pad_id: int
    model_max_length: int | None = None
    architecture: str | None = None


@dataclass(frozen=True)
class InputFile:
    """A file that records came from. Provenance names it by its place in `Manifest.inputs`."""

    name: str
    path: str | None
    digest: str
    unit: str
    split: str
    source: int = 0


@dataclass(frozen=True)
class Stage:
    name: str
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Source:
    """The result of one `tokenize`. A dataset has several after `mix`."""

    name: str
    shape: str
    encoder: Mapping[str, Any]
    options: Mapping[str, Any]
    """The options of its `tokenize`."""
    stages: tuple[Stage, ...] = ()
    """What it went through before it was mixed."""
    passes: float = 1
    """How many times one epoch holds it."""
    epochs: float = 1
    """How many times the train split holds it."""
    tokens: int = 0


@dataclass(frozen=True)
class Sort:
    by: str
    descending: bool = False


@dataclass(frozen=True)
class RowShape:
    target: str
    seq_len: int
    width: int
    """`seq_len`, plus one for a trainer that shifts the row itself."""
    strategy: str | None = None
    """How rows were packed. None for padded rows."""
    max_per_row: int | None = None
    sequence_parallel: int = 1
    buckets: tuple[int, ...] = ()
    most_pieces: int = 1
    """The most pieces in any row of any split."""
    lower_bound: int | None = None
    """No packing of one epoch of `train` has fewer rows."""

    @property
    def packed(self) -> bool:
        return self.strategy is not None


@dataclass(frozen=True)
class RunShape:
    steps: int
    epochs: float
    full_epochs: int
    batch_size: int
    world_size: int
    grad_accum: int
    order: str

    @property
    def step_rows(self) -> int:
        return self.batch_size * self.world_size * self.grad_accum


@dataclass(frozen=True)
class StoredFile:
    path: str
    size: int
    checksum: str


@dataclass(frozen=True)
class Shard:
    rows: int
    data: StoredFile
    provenance: StoredFile


@dataclass(frozen=True)
class SplitFacts:
    rows: int
    pieces: int
    tokens: int
    trained_tokens: int
    padding: int
    ledger: Ledger
    shards: tuple[Shard, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = FORMAT_VERSION
    varprep_version: str = __version__
    kind: str
    """One of `KINDS`. A pipe may begin with tokenized, which turns out to be text or supervised."""
    tokenizer: TokenizerFacts
    kept_columns: Mapping[str, str] = field(default_factory=dict)
    sort: Sort | None = None
    rows: RowShape | None = None
    """None for examples."""
    run: RunShape | None = None
    """None before `repeat-epochs`."""
    stages: tuple[Stage, ...] = ()
    sources: tuple[Source, ...] = ()
    inputs: tuple[InputFile, ...] = ()
    splits: Mapping[str, SplitFacts] = field(default_factory=dict)
    other_files: tuple[StoredFile, ...] = ()
    compression: str | None = None
    fingerprint: str = ""
    """A digest of the inputs, the stages and their options."""
    recipe_key: str | None = None
    """What `run` compares to find its output up to date."""

    @property
    def is_preference(self) -> bool:
        return self.kind in ("pairs", "unpaired")

    @property
    def has_mask(self) -> bool:
        """Whether each token is marked as trained or not. In preference data the prompt's length says it."""
        return self.kind in ("supervised", "tokenized")

    @property
    def sides(self) -> int:
        """How many sequences one row is."""
        return 2 if self.kind == "pairs" else 1

    def stored_files(self) -> list[StoredFile]:
        shards = [shard for split in self.splits.values() for shard in split.shards]
        return [*(shard.data for shard in shards), *(shard.provenance for shard in shards), *self.other_files]

    def to_json(self) -> bytes:
        return json.dumps(dataclasses.asdict(self), indent=1).encode() + b"\n"

    @classmethod
    def from_json(cls, text: bytes, where: str) -> "Manifest":
        try:
            values = json.loads(text)
            if (version := values["format_version"]) > FORMAT_VERSION:
                raise VarprepError(
                    f"{where} has format version {version}, and varprep {__version__} reads up to {FORMAT_VERSION}. "
                    "Upgrade varprep."
                )
            manifest: Manifest = _build(cls, values)
            for stored in manifest.stored_files():
                if stored.path.startswith("/") or ".." in stored.path.split("/"):
                    raise ValueError(f"{stored.path} lies outside the dataset")
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise VarprepError(f"{where}: its manifest is damaged ({error}). Build the dataset again.") from error
        return manifest


def read_manifest(folder: str) -> Manifest:
    name = files.redact(folder)
    try:
        return Manifest.from_json(files.read(files.join(folder, MANIFEST)), name)
    except (FileNotFoundError, NotADirectoryError):
        if files.is_url(folder) or files.size(folder) is not None:
            raise VarprepError(
                f"{name} is not a varprep dataset: it has no {MANIFEST}. Make one from records with `varprep tokenize`."
            ) from None
        raise VarprepError(f"{name}: no such dataset. Check the path.") from None


def _build(kind: Any, value: Any) -> Any:
    """The value of type `kind` that this JSON stands for."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _build(arguments[0], value)
    if origin is tuple:
        return tuple(_build(arguments[0], item) for item in value)
    if origin is Mapping:
        return {key: _build(arguments[1], item) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(**{f.name: _build(f.type, value[f.name]) for f in dataclasses.fields(kind) if f.name in value})
    if kind is not Any and not isinstance(value, int | float if kind is float else kind):
        raise TypeError(f"{value!r} is no {kind.__name__}")
    return value

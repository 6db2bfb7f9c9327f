"""`varprep.json`: all that is known about a dataset without reading a shard. docs/format.md describes each key."""

import collections
import dataclasses
import functools
import json
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from dataclasses import field
from typing import TYPE_CHECKING, Any

from varprep.base import digests
from varprep.base.frozen import frozen
from varprep.errors import VarprepError
from varprep.model.channels import ID_TYPES, IDS, TRAINED, WEIGHTS, Channel, id_channel
from varprep.model.kinds import KINDS, kind_named
from varprep.model.ledger import Ledger
from varprep.options.job import LAYOUTS, RENDERED
from varprep.options.stages import STAGES, TARGET_NAMES
from varprep.version import __version__

if TYPE_CHECKING:
    from varprep.model.kinds.example_kind import ExampleKind

FORMAT_VERSION = 3
"""The format that is written. A key that older formats lack has a default, so the same types read them."""
MANIFEST = "varprep.json"
DATASET_DICT = "dataset_dict.json"
EXPORT_MANIFEST = ".varprep-export.json"
"""Marks the output of `export`. Its key "files" lists each file's "path"."""
TRAIN, VALIDATION = "train", "validation"
UNSCHEDULED = "unscheduled"
"""In place of a split's name: the pieces of train that a run of under one epoch leaves out."""
LENGTH = "length"
"""What examples can be sorted by, besides a kept column."""

_NO_EFFECT_ON_IDS = {"tokenizer", "revision", "chat_template", "validation_input", "keep", "limit", "on_bad_record"}
_NO_EFFECT_ON_IDS |= {"image_root", "images", "accelerator", "engine"}
"""Settings of `tokenize` that only name files, choose records or a library. What the files held is compared instead."""


@frozen
class TokenizerFacts:
    name: str
    digest: str
    vocab_size: int
    bos_id: int | None
    eos_id: int
    pad_id: int
    model_max_length: int | None = None
    architecture: str | None = None
    is_renamed: bool = False
    """`name` is only the end of an absolute path, so a trainer can't load the tokenizer by it."""


@frozen
class InputFile:
    """A file that records came from. Provenance names it by its place in `Manifest.inputs`."""

    name: str
    path: str | None
    """A URL, a path from `folder`, or None for a stream. Formats 1 and 2 have absolute paths."""
    digest: str
    """Of the bytes that were read."""
    unit: str
    split: str
    source: int = 0
    folder: str | None = None
    """An id from `local_folders`."""
    size: int | None = None
    """None for a stream, and for a file that was read into format 1 or 2, whose `digest` can't be made again."""
    format: str | None = None
    """The format that it was read in, if that was not left to its name."""
    lines: int | None = None
    """How many lines or rows were read."""
    prefixes: tuple[str, ...] = ()
    """Digests of its first 1, 2, 4 and so on examples: see `grown_files`."""
    records: int | None = None
    examples: int | None = None
    examples_digest: str | None = None
    settings: int = 0
    """Its place in its source's `all_settings`."""


@frozen
class Stage:
    name: str
    options: Mapping[str, Any]


@frozen
class TokenizeSettings:
    """How some of a source's files were tokenized. The keys are those of `Source`."""

    encoder: Mapping[str, Any]
    options: Mapping[str, Any]
    option_folders: Mapping[str, str]


@frozen
class Source:
    """The result of one `tokenize`, or of one value of its `--source-column`. Its number is its place in the list."""

    name: str
    shape: str
    encoder: Mapping[str, Any]
    options: Mapping[str, Any]
    """The options of its `tokenize`."""
    stages: tuple[Stage, ...] = ()
    """The stages that this source went through before it was mixed."""
    passes: float = 1
    """How many times one epoch of the blend repeats this source."""
    epochs: float = 1
    """How many times the whole train split repeats this source."""
    tokens: int = 0
    option_folders: Mapping[str, str] = field(default_factory=dict)
    """For each of `options` that was an absolute path, an id from `local_folders`."""
    key: str = ""
    """A digest of its records and how they were tokenized, by which other datasets know it."""
    value: str | None = None
    """Its value of `--source-column`."""
    shares_files: bool = False
    """Some of its files are listed under another source."""
    overlaps: bool = False
    """Another source has a notable share of its examples too."""
    groups: tuple[str, ...] = ()
    """The groups of weights that it is in."""
    passes_in_all: float | None = None
    """How many times its average token is trained, by its content and with the history. None until it is planned."""
    other_settings: tuple[TokenizeSettings, ...] = ()
    """Those of the files that a `join` added, if they were tokenized otherwise."""

    @property
    def all_settings(self) -> tuple[TokenizeSettings, ...]:
        return TokenizeSettings(self.encoder, self.options, self.option_folders), *self.other_settings

    @property
    def reading(self) -> str:
        """A digest of how its records became examples."""
        options = {name: value for name, value in self.options.items() if value and name not in _NO_EFFECT_ON_IDS}
        encoder = {name: value for name, value in self.encoder.items() if name not in _NO_EFFECT_ON_IDS}
        return digests.of_values(self.shape, encoder, options)


@frozen
class Portion:
    """A share of a mixture: some sources, which go by their size, or a group of portions."""

    name: str
    weight: float | None = None
    passes: float | None = None
    """In place of a weight. With neither, a group's portions go by their size."""
    sources: tuple[int, ...] = ()
    parts: "tuple[Portion, ...]" = ()

    @property
    def members(self) -> list[int]:
        return [*self.sources, *(source for part in self.parts for source in part.members)]


@frozen
class Mixture:
    """What `mix` asked for. Pieces are drawn by it when a run is planned or the blend is saved."""

    portions: tuple[Portion, ...] = ()
    """Empty without weights."""
    by: str = "tokens"
    tokens: int | None = None
    """The length of one epoch."""
    max_passes: float | None = None
    seed: int = 0
    after: tuple[str, ...] = ()
    """The files of the history that it begins after. Any other steps of the history are of its own first epoch."""
    is_drawn: bool = False
    """Train holds what was drawn. Otherwise it holds every example once, which only pipes and memory do."""


@frozen
class Draw:
    """What a run took of one source."""

    source: int
    size: int
    """The tokens that it chose among. A chat or a pair counts with its uncut length."""
    share: float | None
    """The share that it was to have, if the run was drawn by shares."""
    ledger: Ledger = field(metadata={"sparse": True})
    overlaps: bool = False
    """Another source had a notable share of its examples too."""
    examples: float | None = None
    """Where shares are of examples, how many it took. A piece of a split example is a fraction of one."""


@frozen
class Selection:
    """How a run chose its pieces. It lets `verify` check the choice."""

    by: str
    draws: tuple[Draw, ...]
    is_drawn: bool = False
    """It was drawn by shares, and a piece's `copy` is its pass. Otherwise each epoch is a pass."""
    is_whole: bool = True
    """All that was chosen is here: no `join` or `filter` has left any out."""


@frozen
class Sort:
    by: str
    descending: bool = False


@frozen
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
    align: int = 1
    """Every sequence of a row starts at a multiple of this."""
    loss_weights: str | None = None
    aligns_differ: bool = False
    """The phases of a joined run differ in it, so each piece has its own. `align` divides them all."""
    source_ids: bool = False
    """The rows have that column, and each row of `validation` has one source."""
    share_prefixes: bool = False
    """Each row is a tree, which stores the common prefixes of its sequences once."""

    @property
    def packed(self) -> bool:
        return self.strategy is not None


@frozen
class Phase:
    """Consecutive steps of one shape."""

    name: str
    first_step: int
    first_row: int
    steps: int
    batch_size: int
    world_size: int
    grad_accum: int
    seq_len: int
    widths: tuple[int, ...]
    """The widths that its steps may have: one, or the buckets."""
    origin: str
    """The fingerprint of the run that planned these steps."""
    origin_step: int
    """The number that the phase's first step had in that run."""
    stages: tuple[Stage, ...] = ()
    """The stages that made that run. Only a joined run records them."""
    selection: Selection | None = None
    after: tuple[tuple[Any, ...], ...] = ()
    """The origin, start and stop of the steps that it was planned after. Only a joined run records them."""
    may_repeat: bool = False
    """It repeats tokens of an earlier phase while others wait, and `join --allow-repeats` let it."""

    @property
    def step_rows(self) -> int:
        return self.batch_size * self.world_size * self.grad_accum

    @property
    def rows(self) -> range:
        return range(self.first_row, self.first_row + self.steps * self.step_rows)

    def row_of(self, step: int) -> int:
        """The first row of a step, both counted through the whole run."""
        return self.first_row + (step - self.first_step) * self.step_rows

    def place_of(self, row: int) -> tuple[int, int, int]:
        """A row's step in the whole run, its micro-batch in that step, and its rank."""
        step, within = divmod(row - self.first_row, self.step_rows)
        return self.first_step + step, *divmod(within // self.batch_size, self.world_size)


@frozen
class RunShape:
    """The whole run. The shape of its steps is that of its first phase: ask `Manifest.phases` for all."""

    steps: int
    epochs: float
    full_epochs: int
    batch_size: int
    world_size: int
    grad_accum: int
    order: str
    continued: bool = False
    """Its first epochs leave out what its history has trained."""
    joined: tuple[Phase, ...] = ()
    """The phases that `join` made it of."""
    selection: Selection | None = None
    """None for a joined run, whose phases have theirs, and in formats 1 and 2."""
    origin: str | None = None
    """After `filter`, the fingerprint of the run that planned its steps. They are still the same steps."""

    @property
    def step_rows(self) -> int:
        return self.batch_size * self.world_size * self.grad_accum

    @property
    def has_equal_epochs(self) -> bool:
        """Whether every epoch is a pass over the same pieces."""
        return not (self.continued or self.joined or (self.selection and self.selection.is_drawn))


@frozen
class EarlierSteps:
    """Steps `start` to `stop` of a run that was trained before this dataset."""

    name: str
    origin: str
    """That run's fingerprint."""
    start: int
    stop: int
    trained: str
    """The file that lists their pieces."""
    held_out: str | None = None
    """The file that lists that run's validation examples."""
    skipped: bool = False
    """A `join` left these steps out. Their data counts as spent, though not as seen."""


@frozen
class PoolFile:
    """The pieces that a phase chose among and that its history had trained."""

    pieces: str
    """The file that lists them."""
    sources: tuple[int, ...]
    """The place in `Manifest.sources` of each source number in that file."""
    after: tuple[str, ...]
    """The files of the earlier steps that were counted."""
    phase: int = 0


@frozen
class StoredFile:
    path: str
    size: int
    checksum: str


@frozen(kw_only=True)
class SharedFile:
    """A file that one dataset stores, and that linked datasets point to in place of a copy."""

    data: StoredFile
    folder: str | None = None
    """The indexed dataset that holds it, by relative path or URL. None for this one."""

    @property
    def parts(self) -> tuple[StoredFile, ...]:
        """`data`, and the files that belong beside it."""
        return (self.data,)


@frozen
class InputList(SharedFile):
    """Lists consecutive inputs of one source."""

    start: int
    """The place of the first among all the inputs."""
    count: int
    source: int


@frozen
class Shard:
    rows: int
    data: StoredFile
    provenance: StoredFile


@frozen
class TokenFile(SharedFile):
    tokens: int
    channels: tuple[Channel, ...]
    checksums: StoredFile
    """A checksum for each block of `data`."""

    @property
    def parts(self) -> tuple[StoredFile, ...]:
        return self.data, self.checksums


@frozen
class ImageFile(SharedFile):
    """The bytes of images, end to end in the order of their ids."""

    count: int
    first: str
    last: str
    """With `first`, the range of those ids, in hexadecimal."""
    index: StoredFile

    @property
    def parts(self) -> tuple[StoredFile, ...]:
        return self.data, self.index


@frozen
class ImageSettings:
    """How the tokens of images were counted. The processor's own files lie with the tokenizer's."""

    processor: str
    arguments: Mapping[str, Any]
    """Those of `--processor-arg`."""
    token_ids: tuple[int, ...]
    """The tokens that the model replaces by an image's features."""
    digest: str
    """Of the processor's settings, with the arguments."""


@frozen
class PartOfFile:
    """The consecutive blocks of an input file that one part read."""

    file: int
    lines: int
    digests: tuple[str, ...]
    sample: str | None = None
    """If other parts read the file too, a digest of bytes from all over it."""


@frozen
class Part:
    """The result of `tokenize --part`. Its lines count from where it began in each file, until `join` mends them."""

    index: int
    count: int
    whole: str
    """A digest of the inputs' names and sizes, the tokenizer and the options, which all parts of one whole share."""
    files: tuple[PartOfFile, ...]
    ledger: Ledger = field(default_factory=Ledger)
    """The counts of a part that has no example, and so no split to keep them in."""


@frozen
class SplitFacts:
    rows: int
    pieces: int
    tokens: int
    trained_tokens: int
    padding: int
    ledger: Ledger
    shards: tuple[Shard, ...] = ()


@frozen(kw_only=True)
class Manifest:
    """Of examples. Rows have a `RowsManifest`, and a run a `RunManifest`."""

    format_version: int = FORMAT_VERSION
    varprep_version: str = __version__
    kind: str
    """A key of `KINDS`."""
    tokenizer: TokenizerFacts
    kept_columns: Mapping[str, str] = field(default_factory=dict)
    sort: Sort | None = None
    rows: RowShape | None = None
    run: RunShape | None = None
    stages: tuple[Stage, ...] = ()
    sources: tuple[Source, ...] = ()
    inputs: Sequence[InputFile] = ()
    input_lists: tuple[InputList, ...] = ()
    """Only in a folder's own JSON, whose `inputs` then lacks these. `read_manifest` puts them back."""
    splits: Mapping[str, SplitFacts] = field(default_factory=dict)
    other_files: tuple[StoredFile, ...] = ()
    compression: str | None = None
    fingerprint: str = ""
    """A digest of the inputs, the stages and their options."""
    recipe_key: str | None = None
    """What `run` compares to find its output up to date."""
    extra_channels: tuple[Channel, ...] = ()
    """What each token has besides its id and its mask."""
    layout: str = RENDERED
    token_files: tuple[TokenFile, ...] = ()
    unscheduled: tuple[Shard, ...] = ()
    """The plan of the pieces that a run of under one epoch leaves out. Rendered rows don't keep them."""
    part: Part | None = None
    history: tuple[EarlierSteps, ...] = ()
    """The steps of earlier runs that this dataset continues. No step is listed twice."""
    pools: tuple[PoolFile, ...] = ()
    earlier_sources: tuple[Source, ...] = ()
    """The sources of its history, until the planner has given its own the same names and numbers."""
    mixture: Mixture | None = None
    images: ImageSettings | None = None
    """None if no piece has an image."""
    image_files: tuple[ImageFile, ...] = ()
    has_windows: bool = False
    """`--overflow window` has left some pieces that train only a part of their chat."""

    def __post_init__(self) -> None:
        if type(self) is not _manifest_type(self.rows, self.run):
            raise TypeError("use `with_rows`, `with_run`, `without_run` or `without_rows` to change a manifest's type")

    def with_rows(self, rows: RowShape) -> "RowsManifest":
        """A run stays a run."""
        return (RunManifest if self.run else RowsManifest)(**self._values(rows=rows))

    def without_run(self) -> "Manifest":
        return _manifest_type(self.rows, None)(**self._values(run=None))

    def without_rows(self) -> "Manifest":
        return Manifest(**self._values(rows=None, run=None))

    def _values(self, **changes: Any) -> dict[str, Any]:
        return {key.name: getattr(self, key.name) for key in dataclasses.fields(self)} | changes

    @property
    def is_weighted(self) -> bool:
        return bool(self.mixture and self.mixture.portions)

    @property
    def is_undrawn(self) -> bool:
        return bool(self.mixture and not self.mixture.is_drawn)

    @property
    def phases(self) -> tuple[Phase, ...]:
        """The phases of the train split, in order. A run has at least one, and any other dataset none."""
        return ()

    @property
    def changes_step_size(self) -> bool:
        """Whether its phases differ in the rows of a step or of a micro-batch."""
        return len({(phase.step_rows, phase.batch_size) for phase in self.phases}) > 1

    def phase_of_step(self, step: int) -> Phase:
        """The phase that a step belongs to. The step after the last one counts as the last phase's."""
        return next(phase for phase in reversed(self.phases) if phase.first_step <= step)

    def phase_of_row(self, row: int) -> Phase:
        return next(phase for phase in reversed(self.phases) if phase.first_row <= row)

    @property
    def example_kind(self) -> "ExampleKind":
        return kind_named(self.kind)

    @property
    def is_preference(self) -> bool:
        return self.example_kind.is_preference

    @property
    def has_mask(self) -> bool:
        return self.example_kind.has_mask

    @property
    def has_weights(self) -> bool:
        return WEIGHTS in self.extra_channels

    def with_weights(self) -> "Manifest":
        return dataclasses.replace(self, extra_channels=(*self.token_columns, WEIGHTS))

    @property
    def token_columns(self) -> tuple[Channel, ...]:
        """The channels that `--token-column` named."""
        return tuple(channel for channel in self.extra_channels if channel != WEIGHTS)

    @property
    def has_trees(self) -> bool:
        return bool(self.rows and self.rows.share_prefixes)

    @property
    def sides_in_row(self) -> int:
        """How many sequences of one piece lie beside each other in a row: two for a packed pair."""
        return len(self.example_kind.sides) if self.rows and self.rows.packed else 1

    @property
    def row_sides(self) -> int:
        """How many times a row has its width: twice for a padded pair, which has columns for each side."""
        return len(self.example_kind.sides) // self.sides_in_row

    @property
    def has_siblings(self) -> bool:
        """Whether a record may have several examples."""
        options = (settings.options for source in self.sources for settings in source.all_settings)
        return any(own.get("train_on") == "each" or own.get("map") for own in options)

    @property
    def piece_columns(self) -> tuple[str, ...]:
        """The columns of `Pieces` that it needs, beyond those that all datasets have."""
        needed = {
            "example_trained": self.rows and self.rows.loss_weights == "example",
            "align": self.rows and self.rows.aligns_differ,
            "shared": self.has_trees,
            "sibling": self.has_siblings,
            **dict.fromkeys(("context", "window_start", "window_stop"), self.has_windows),
        }
        return *self.example_kind.piece_columns, *(name for name, is_needed in needed.items() if is_needed)

    @property
    def channels(self) -> tuple[Channel, ...]:
        """What is stored for each token. The ids come first."""
        mask = [TRAINED] if self.has_mask else []
        return id_channel(self.tokenizer.vocab_size), *mask, *self.extra_channels

    @property
    def row_group(self) -> int:
        """How many rows are rendered together. KTO's rows borrow one another's completions; others stand alone."""
        return max(2, self.run.batch_size if self.run else 1) if self.rows and self.example_kind.compares_rows else 1

    @property
    def shared_files(self) -> tuple[SharedFile, ...]:
        """The files that its rows point into, in its own folder or in those of other datasets."""
        return *self.token_files, *self.image_files

    @property
    def linked_folders(self) -> list[str]:
        """The other datasets from which it takes files, by relative path or URL."""
        return sorted({file.folder for file in self.shared_files if file.folder})

    def stored_files(self) -> list[StoredFile]:
        """The files in the dataset's own folder."""
        shards = [*(shard for split in self.splits.values() for shard in split.shards), *self.unscheduled]
        shared = [part for file in self.shared_files if file.folder is None for part in file.parts]
        return [*(shard.data for shard in shards), *(shard.provenance for shard in shards), *shared, *self.other_files]

    @property
    def all_stages(self) -> list[Stage]:
        parts: list[Source | Phase] = [*self.sources, *self.phases]
        return [*(stage for part in parts for stage in part.stages), *self.stages]

    def with_source_keys(self) -> "Manifest":
        """With a key for each source that lacks one. The sources of a `--source-column` share all the files."""
        if all(source.key for source in self.sources):
            return self
        files = collections.defaultdict[int, list[str]](list)
        for entry in self.inputs:
            files[entry.source].append(entry.digest + entry.split)
        sources = []
        for number, source in enumerate(self.sources):
            read = files[number if source.value is None else 0]
            key = source.key or digests.of_values(read, source.value, source.reading, self.tokenizer.eos_id)
            sources.append(dataclasses.replace(source, key=key))
        return dataclasses.replace(self, sources=tuple(sources))

    def to_json(self) -> bytes:
        return json.dumps(_plain(self) | {"format_version": FORMAT_VERSION}, indent=1).encode() + b"\n"

    @staticmethod
    def from_json(text: bytes, where: str) -> "Manifest":
        try:
            values = json.loads(text)
            if (version := values["format_version"]) > FORMAT_VERSION:
                raise VarprepError(
                    f"{where} has format version {version}, and varprep {__version__} reads up to {FORMAT_VERSION}. "
                    "Upgrade varprep."
                )
            manifest: Manifest = from_plain(_manifest_type(values.get("rows"), values.get("run")), values)
            _check(manifest)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise VarprepError(f"{where}: its manifest is damaged ({error}). Build the dataset again.") from error
        return manifest.with_source_keys() if manifest.inputs else manifest


@frozen(kw_only=True)
class RowsManifest(Manifest):
    """Of the rows that `pack` or `pad` made."""

    rows: RowShape

    def with_run(self, run: RunShape) -> "RunManifest":
        return RunManifest(**self._values(run=run))


@frozen(kw_only=True)
class RunManifest(RowsManifest):
    """Of rows in training order, which `repeat-epochs` or `join` made."""

    run: RunShape

    @property
    def phases(self) -> tuple[Phase, ...]:
        run, rows = self.run, self.rows
        shape = run.steps, run.batch_size, run.world_size, run.grad_accum, rows.seq_len, rows.buckets or (rows.width,)
        return run.joined or (Phase("", 0, 0, *shape, run.origin or self.fingerprint, 0, (), run.selection),)


def _manifest_type(rows: object, run: object) -> type[Manifest]:
    if rows is None:
        return Manifest
    return RowsManifest if run is None else RunManifest


def _check(manifest: Manifest) -> None:
    """Raise `ValueError` for a value that has the right type and still means nothing."""
    rows, run, tokenizer = manifest.rows, manifest.run, manifest.tokenizer
    named: list[tuple[str, str, Collection[str]]] = [
        ("kind", manifest.kind, KINDS),
        ("layout", manifest.layout, LAYOUTS),
    ]
    named += [("target", rows.target, TARGET_NAMES)] if rows else []
    named += [("stage", stage.name, STAGES) for stage in manifest.all_stages]
    named += [("split", name, (TRAIN, VALIDATION)) for name in manifest.splits]
    named += [("column type", kind, ("string", "bool", "float64")) for kind in manifest.kept_columns.values()]
    named += [("channel type", channel.dtype, ("int32", "float32")) for channel in manifest.extra_channels]
    for what, value, known in named:
        if value not in known:
            raise ValueError(f"it has the unknown {what} {value!r}")
    if manifest.splits and TRAIN not in manifest.splits:
        raise ValueError("it has no train split")
    if any(shard.rows < 1 for split in manifest.splits.values() for shard in split.shards):
        raise ValueError("it lists a shard with no rows")
    inputs: list[InputFile | InputList] = [*manifest.inputs, *manifest.input_lists]
    if any(not 0 <= entry.source < len(manifest.sources) for entry in inputs):
        raise ValueError("its inputs and its sources don't agree")
    if any(not 0 <= entry.settings <= len(manifest.sources[entry.source].other_settings) for entry in manifest.inputs):
        raise ValueError("an input names settings that its source lacks")
    if not all(
        0 <= token < tokenizer.vocab_size for token in (tokenizer.bos_id or 0, tokenizer.eos_id, tokenizer.pad_id)
    ):
        raise ValueError("a special token's id is outside the vocabulary")
    if rows and not (
        rows.width - rows.seq_len in (0, 1)
        and all(0 < number < 2**30 for number in (rows.width, rows.most_pieces, rows.sequence_parallel, rows.align))
        and rows.width % rows.align == 0
        and (rows.loss_weights in ("token", "example") or (rows.loss_weights is None and not manifest.has_weights))
        and all(0 < width <= rows.width for width in rows.buckets)
    ):
        raise ValueError("its rows have an impossible shape")
    if run and not (rows and min(run.steps, run.batch_size, run.world_size, run.grad_accum) > 0):
        raise ValueError("its run has an impossible shape")
    _check_phases(manifest)
    if (manifest.layout == RENDERED) == bool(manifest.token_files):
        raise ValueError("its layout and its token files don't agree")
    for file in manifest.token_files:
        if file.tokens < 1 or [c.name for c in file.channels[:1]] != [IDS] or file.channels[0].dtype not in ID_TYPES:
            raise ValueError(f"{file.data.path} holds no ids of this tokenizer")
    linked = [part for file in (*manifest.shared_files, *manifest.input_lists) for part in file.parts]
    for stored in (*manifest.stored_files(), *linked):
        if stored.path.startswith("/") or ".." in stored.path.split("/"):
            raise ValueError(f"{stored.path} lies outside the dataset")


def _check_phases(manifest: Manifest) -> None:
    step = row = 0
    for phase in manifest.phases:
        sizes = phase.steps, phase.batch_size, phase.world_size, phase.grad_accum, len(phase.widths)
        if (phase.first_step, phase.first_row) != (step, row) or min(sizes) < 1:
            raise ValueError("its phases don't follow one another")
        step, row = step + phase.steps, phase.rows.stop
    if manifest.run and step != manifest.run.steps:
        raise ValueError("its phases and its steps don't agree")
    named = [draw.source for phase in manifest.phases if phase.selection for draw in phase.selection.draws]
    named += [
        source for portion in (manifest.mixture.portions if manifest.mixture else ()) for source in portion.members
    ]
    if not all(0 <= source < len(manifest.sources) for source in named):
        raise ValueError("its shares name a source that it lacks")
    for pool in manifest.pools:
        known = all(0 <= source < len(manifest.sources) for source in pool.sources)
        if not known or not 0 <= pool.phase < max(len(manifest.phases), 1):
            raise ValueError("its history names a source or a phase that it lacks")


def _plain(value: Any, sparse: bool = False) -> Any:
    """`value` as JSON. What is `sparse` leaves out the keys that have their default, or no entries."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_plain(item, sparse) for item in value]
    if isinstance(value, Mapping):
        return {key: _plain(item, sparse) for key, item in value.items()}
    if not dataclasses.is_dataclass(value):
        return value
    keys = [key for key in dataclasses.fields(value) if not sparse or getattr(value, key.name) not in (key.default, {})]
    return {key.name: _plain(getattr(value, key.name), sparse or "sparse" in key.metadata) for key in keys}


@functools.cache
def _parts_of(kind: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any] | None]:
    """A type's origin and arguments, and a dataclass's fields. A large manifest asks this a million times."""
    is_dataclass = isinstance(kind, type) and dataclasses.is_dataclass(kind)
    fields = typing.get_type_hints(kind) if is_dataclass else None
    return typing.get_origin(kind), typing.get_args(kind), fields


def from_plain(kind: Any, value: Any) -> Any:
    """The value of type `kind` that this JSON stands for."""
    if type(value) is kind:
        return value
    origin, arguments, fields = _parts_of(kind)
    if fields is not None:
        return kind(**{name: from_plain(own, value[name]) for name, own in fields.items() if name in value})
    if origin in (types.UnionType, typing.Union):
        return None if value is None else from_plain(arguments[0], value)
    if origin in (tuple, Sequence):
        return tuple(from_plain(arguments[0], item) for item in value)
    if origin is Mapping:
        return {arguments[0](key): from_plain(arguments[1], item) for key, item in value.items()}
    if kind is not Any and not isinstance(value, int | float if kind is float else kind):
        raise TypeError(f"{value!r} is no {kind.__name__}")
    return value

"""The handle that the library's stages take and give."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex

from varprep.base import files, words
from varprep.errors import UsageError, VarprepError
from varprep.options.declare import PathLike
from varprep.options.job import JobOptions

if TYPE_CHECKING:
    from varprep.model.contents import Contents
    from varprep.model.manifest import Manifest
    from varprep.runtime.resources import Resources
    from varprep.store.publish.output import Output
    from varprep.store.reader import Reader
    from varprep.store.store import Store


class Dataset:
    """The result of a stage: a folder if the stage was given `output`, or else a plan over tokens in scratch space.

    Pass it to the next stage, to `stats` or `show`, read its rows, or `save` it. Only stages make one.
    """

    def __init__(self, held: "str | Contents | None", scratch: Sequence[object] = ()) -> None:
        self._held = held
        self._scratch = tuple(scratch)  # each folder is deleted when the last dataset that reads it is collected

    @property
    def path(self) -> str | None:
        """The folder or URL that it was written to, if any."""
        return self._held if isinstance(self._held, str) else None

    def __fspath__(self) -> str:
        if self.path is None:
            raise UsageError("this dataset has no folder yet. Call its `save`, or pass `output` to the last stage.")
        return self.path

    def __repr__(self) -> str:
        if self._held is None:
            return "<varprep.Dataset sent to standard output>"
        from varprep.store.card import headline

        place = "not saved" if self.path is None else f"at {files.redact(self.path)!r}"
        try:
            manifest = self._reader._manifest
        except VarprepError:
            return f"<varprep.Dataset {place}>"
        noun = "row" if manifest.rows else "example"
        splits = "; ".join(
            f"{name}: {words.counted(facts.rows, noun)}, {words.counted(facts.tokens, 'token')}"
            for name, facts in manifest.splits.items()
        )
        return f"<varprep.Dataset {place} ({splits}). {headline(manifest)}>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_reader"}

    @functools.cached_property
    def _reader(self) -> "Reader":
        return open(self)

    def __len__(self) -> int:
        """The number of rows, or of examples, in the train split."""
        return len(self._reader)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: SupportsIndex | slice) -> dict[str, Any]:
        """A row of its train split, or several, as NumPy arrays. `varprep.open` also reads the validation split."""
        return self._reader[index]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self._reader)

    def batches(
        self, rank: int = 0, start_step: int = 0, *, world_size: int | None = None, batch_size: int | None = None
    ) -> Iterator[dict[str, Any]]:
        """One rank's micro-batches in the order of the plan, as `varprep.open(dataset).batches` gives them."""
        return self._reader.batches(rank, start_step, world_size=world_size, batch_size=batch_size)

    def to_datasets(self, split: str = "train") -> Any:
        """One split as a `datasets.Dataset`. A local rendered folder is mapped; any other is rendered into memory."""
        from varprep.store.publish.output import read_only_resources
        from varprep.store.to_datasets import to_datasets

        with read_only_resources(JobOptions(quiet=True)) as resources:
            return to_datasets(store_of(self, resources), split, resources)

    def save(self, output: PathLike, **options: Any) -> "Dataset":
        """Write it as a folder. Takes the options that every stage has, such as `overwrite` and `shard_size`."""
        return transform([self], JobOptions(output=output, **options), lambda datasets, resources: datasets[0])


DatasetLike = Dataset | PathLike


def open(path: DatasetLike, split: str = "train", *, source: str | int | None = None) -> "Reader":
    """Open one split for reading: of a folder or URL in any layout, or of a stage's result that was never saved.

    With `source`, a name or a number as in `stats`, only that source's validation rows are read.
    """
    from varprep.store.publish.output import job_resources
    from varprep.store.reader import Reader

    if source is not None and split != "validation":
        raise UsageError("`source` chooses among validation rows. Pass split='validation' too.")
    with job_resources(JobOptions(quiet=True)) as (resources, _):
        reader = Reader(store_of(path, resources), split, owner=_scratch_of([path], resources))
    return reader if source is None else reader._of_source(source)


def store_of(dataset: DatasetLike, resources: "Resources", *, may_miscount: bool = False) -> "Store":
    """The store of a dataset that is only read. A mixture that is not yet drawn is read as one epoch of it."""
    from varprep.store.open_store import open_store

    store = open_store(_held_by(dataset), resources, may_miscount=may_miscount)
    if not store.manifest.is_undrawn:
        return store
    from varprep.pipeline.driver import draw_if_mixed

    return open_store(draw_if_mixed(store.load(resources), resources), resources)


def _held_by(dataset: DatasetLike) -> "str | Contents":
    if isinstance(dataset, str | os.PathLike) and not isinstance(dataset, Dataset):
        return os.path.expanduser(dataset)
    if not isinstance(dataset, Dataset):
        raise UsageError(f"expected a dataset's path or the result of a stage, not {type(dataset).__name__}.")
    if dataset._held is None:
        raise UsageError("this dataset went to standard output, and can't be read again.")
    return dataset._held


def saved_at(output: str) -> Dataset:
    return Dataset(output if files.is_url(output) else os.path.abspath(output))


def transform(
    datasets: Sequence[DatasetLike],
    options: JobOptions,
    work: "Callable[[list[Contents], Resources], Contents]",
    check: "Callable[[Manifest], object]" = lambda manifest: None,
) -> Dataset:
    """Load the datasets, call `work` on them, and write its result where the options say."""
    from varprep.pipeline import driver

    with loading_inputs(datasets, options, check) as (given, resources, output):
        return as_dataset(driver.deliver(work(given, resources), resources, output), resources, output, datasets)


@contextlib.contextmanager
def loading_inputs(
    datasets: Sequence[DatasetLike], options: JobOptions, check: "Callable[[Manifest], object]"
) -> "Iterator[tuple[list[Contents], Resources, Output]]":
    """Takes the output, and loads the datasets. `check` sees each manifest before any data is read."""
    from varprep.pipeline import driver
    from varprep.store.open_store import is_pipe
    from varprep.store.publish.output import job_resources

    given = [_held_by(dataset) for dataset in datasets]
    has_pipe = any(map(is_pipe, given))
    with job_resources(options, resumable=not has_pipe) as (resources, output):
        yield driver.load_inputs(given, check, resources, output), resources, output


def as_dataset(contents: "Contents", resources: "Resources", output: "Output", inputs: Sequence[object]) -> Dataset:
    """What a stage gives its caller, once `contents` is written or not."""
    if output.options.output is not None:
        return Dataset(None) if output.is_pipe else saved_at(str(output.options.output))
    return Dataset(contents, _scratch_of(inputs, resources))


def _scratch_of(inputs: Sequence[object], resources: "Resources") -> list[object]:
    """The scratch folders in which the tokens of a result may lie: those of its inputs, and its own."""
    inherited = [scratch for dataset in inputs if isinstance(dataset, Dataset) for scratch in dataset._scratch]
    return [*inherited, resources.temporary]

"""What `verify` checks beyond the dataset's own promises."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from varprep.base.frozen import frozen
from varprep.errors import UsageError
from varprep.options.declare import FRACTION, SIZE, WIDTH, Options, PathLike, choice, option, path, several, text, whole
from varprep.options.encoding import MAP

_DEPTH = choice("sample", "all")
_SOURCE = dataclasses.replace(
    _DEPTH,
    metavar="[sample|all]",
    convert=lambda v: {True: "sample", False: None}[v] if isinstance(v, bool) else _DEPTH.convert(v),
)


@frozen(kw_only=True)
class VerifyOptions(Options):
    """Check a dataset by reading all of it.

    Checks the files, every column of every row, the steps, the epochs and the ledger, and then any gates. A failed
    check names the first bad shard and row. The command then exits with status 1; the function returns what --json
    prints, with "ok" false.
    """

    source: bool | str | None = option(_SOURCE, "Tokenize the inputs again and compare: a sample, or all records.")
    input: PathLike | Sequence[PathLike] = option(
        several(path("FILE|DIR")), "For --source: where an input is now, or a copy of a stream. May be repeated.", ()
    )
    map: str | Callable[[Any], Any] | Sequence[Any] = option(
        several(MAP), "For --source: the --map that the inputs were read with, to be run again. May be repeated.", ()
    )
    min_fill: float | None = option(FRACTION, "Fail if less of train's rows is filled with tokens.")
    max_dropped: float | None = option(FRACTION, "Fail if more of the records were dropped, or skipped as bad.")
    max_cut: float | None = option(FRACTION, "Fail if more of the examples lost tokens.")
    tokenizer: PathLike | None = option(
        path("NAME|DIR|FILE", or_name=True), "Fail unless every id means the same in this tokenizer."
    )
    seq_len: int | None = option(WIDTH, "Fail unless the rows were made for this length.", alias="max_length")
    steps: int | str | None = option(whole(metavar="S", scaled=True), "Fail unless the run has this many steps.")
    batch_size: int | None = option(whole(), "Fail unless the run was planned for this batch size.")
    world_size: int | None = option(whole(), "Fail unless the run was planned for this many data-parallel ranks.")
    grad_accum: int | None = option(whole(), "Fail unless the run was planned for this gradient accumulation.")
    workers: int | None = option(whole(1, 4096), "Tasks to run at once. Default: the cores this process may use.")
    memory: int | str | None = option(
        SIZE, "Memory to work in; more goes to scratch files. Default: half the machine's."
    )
    temp_dir: PathLike | None = option(path("DIR"), "Where scratch files go. Default: the system's.")
    scheduler: str | None = option(text("ADDRESS"), "Run the tasks on this Dask cluster. Needs a shared --temp-dir.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.input and not self.source:
            raise UsageError("--input says where --source finds the records. Pass --source too.")
        if self.map and not self.source:
            raise UsageError("--map says how --source reshapes the records. Pass --source too.")
        if self.scheduler and not self.temp_dir:
            raise UsageError("--scheduler needs storage that the workers share. Pass --temp-dir.")

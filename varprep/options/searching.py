"""The options of `find` and `diff`."""

from dataclasses import fields
from typing import Any

from varprep.base.frozen import frozen
from varprep.options.declare import SWITCH, Options, PathLike, option, whole
from varprep.options.job import JobOptions


def _of_every_stage(name: str) -> Any:
    declared = next(field.metadata for field in fields(JobOptions) if field.name == name)
    return option(declared["kind"], declared["help"].replace("beside OUT, or ", ""))


@frozen(kw_only=True)
class ScanOptions(Options):
    limit: int = option(whole(scaled=True), "The most examples to list. All are counted.", 20, alias="n")
    workers: int | None = _of_every_stage("workers")
    memory: int | str | None = _of_every_stage("memory")
    temp_dir: PathLike | None = _of_every_stage("temp_dir")
    scheduler: str | None = _of_every_stage("scheduler")

    @property
    def job(self) -> JobOptions:
        return JobOptions(workers=self.workers, memory=self.memory, temp_dir=self.temp_dir, scheduler=self.scheduler)


@frozen(kw_only=True)
class FindOptions(ScanOptions):
    """Say where a text is: its file and line, and in a run the steps that train it.

    Case, and the spaces and line breaks between words, don't count.
    """


@frozen(kw_only=True)
class DiffOptions(ScanOptions):
    """Compare two datasets: which examples were added, removed or changed, and which options differ.

    Examples are matched by their tokens, so a new file name or layout changes none. The command exits with status 1 if
    anything differs; the function returns what --json prints, with "same" false.
    """

    ignore_options: bool = option(SWITCH, "Compare only the examples, their order and the vocabulary.", False)

"""What `decontaminate` looks for in all its test sets, and what it says of each."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from varprep.base import words
from varprep.base.arrays import Bools, Ints, ends_of, starts_of
from varprep.base.frozen import frozen
from varprep.curate.evaluation_records import EvaluationFile
from varprep.curate.passages import Passages, Placement, choose_passages
from varprep.errors import VarprepError
from varprep.model.privacy import public_name


@frozen
class EvaluationSets:
    files: Sequence[EvaluationFile]
    passages: Passages
    """Their records are numbered through all the files."""
    common: Sequence[str | None]
    """For each file, a sample of the passages that were left out since many of its records hold them."""

    @classmethod
    def of(cls, files: Sequence[EvaluationFile], size: int | None) -> "EvaluationSets":
        each, common = zip(*(choose_passages(file.records, size) for file in files), strict=True)
        firsts = starts_of(np.array([len(file.records) for file in files])).tolist()
        passages = Passages.join(
            [replace(one, records=one.records + first) for one, first in zip(each, firsts, strict=True)]
        )
        if not len(passages):
            raise VarprepError(
                f"every record of {files[0].name} is too short to look for. Check that it is the right file and "
                "column, or lower --words."
            )
        return cls(files, passages, common)

    @property
    def digests(self) -> list[list[str]]:
        return [file.digests for file in self.files]

    @cached_property
    def _ends(self) -> Ints:
        return ends_of(np.array([len(file.records) for file in self.files]))

    def described(self, entry: int) -> dict[str, Any]:
        """A passage and its record, as `--rejects` lists them."""
        number = int(np.searchsorted(self._ends, record := self.passages.records[entry], side="right"))
        file = self.files[number]
        record -= self._ends[number] - len(file.records)
        name = public_name(file.name).encode(errors="replace").decode()
        return {"file": name, "line": file.lines[record], "passage": self.passages.quoted(entry, file.records[record])}

    def summary(self, found: Ints) -> Iterator[str]:
        """`found` has an entry of each quote that some example holds."""
        passages = self.passages
        is_anywhere = passages.placements != Placement.MESSAGE
        marks = np.isin(passages.quotes, passages.quotes[found]), np.ones(len(passages), bool), is_anywhere
        counts = zip(*map(self._records_with, marks), strict=True)
        for file, common, (held, sought, anywhere) in zip(self.files, self.common, counts, strict=True):
            line = f"{file.name}: found {held:,} of {words.counted(len(file.records), 'test record')}"
            if sought < len(file.records):
                line += f"; {len(file.records) - sought:,} too short to look for"
            if anywhere < sought:
                line += f"; {sought - anywhere:,} looked for only as a whole message"
            if file.skipped:
                line += f"; skipped {words.counted(file.skipped, 'bad record')}"
            yield line
            if common:
                yield f"{file.name}: didn't look for text that many of its records share, such as {common!r}"

    def _records_with(self, chosen: Bools) -> list[int]:
        """For each file, how many of its records have one of the chosen passages."""
        files = np.searchsorted(self._ends, np.unique(self.passages.records[chosen]), side="right")
        return list(np.bincount(files, minlength=len(self.files)).tolist())

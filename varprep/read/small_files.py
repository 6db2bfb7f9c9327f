"""Many small files in one block, since a block costs a task, a call of the tokenizer and several scratch files."""

import dataclasses
import os
import zlib
from collections.abc import Container, Iterable, Iterator

from varprep.base import digests
from varprep.base.frozen import frozen
from varprep.read.blocks import BadRecord, Loaded, ParsedRecords, Record
from varprep.read.input_source import InputSource

SMALL = 1 << 16
"""The bytes of a file that may share a block."""
FEWEST = 16
"""Fewer small files than this keep their own blocks, which the cache can reuse one by one."""
_USUAL_BYTES, _MOST_BYTES = 1 << 20, 1 << 22
_BYTES_FOR_A_FILE = 1000  # opening one takes as long as tokenizing so many


@frozen
class SharedBlock:
    """Blocks of neighbouring files, end to end. Their lines count on from one to the next."""

    size: int
    members: tuple[Loaded, ...]
    files: tuple[int, ...]
    """The place of each member's file in its `SmallFiles`."""

    def load(self) -> "SharedBlock":
        return self

    @property
    def held(self) -> int:
        return sum(member.held for member in self.members)

    @property
    def digest(self) -> str:
        return digests.of_parts(member.digest.encode() for member in self.members)

    @property
    def parsing(self) -> str:
        return "\n".join(member.parsing for member in self.members)

    def parse(self, columns: Container[str] | None = None) -> ParsedRecords:
        import numpy as np

        values: list[Record] = []
        bad: list[BadRecord] = []
        lines, members, span = [], [], 0
        for member in self.members:
            records = member.parse(columns)
            bad += [dataclasses.replace(b, line=b.line + span, after=b.after + len(values)) for b in records.bad]
            values += records.values
            lines += [line + span for line in records.lines.tolist()]
            members.append((records.span, len(records.values) + len(records.bad)))
            span += records.span
        return ParsedRecords(values, np.array(lines, np.int64), bad, span, members)


@frozen
class SmallFiles:
    """Neighbouring inputs that one worker opens and reads."""

    sources: tuple[InputSource, ...]

    def blocks(self) -> Iterator[SharedBlock]:
        members: list[Loaded] = []
        files, size, held = [], 0, 0
        for file, source in enumerate(self.sources):
            for block in source.blocks():
                members.append(block.load())
                files.append(file)
                size, held = size + block.size, held + members[-1].held
                if held >= _MOST_BYTES:  # a small file may be compressed
                    yield SharedBlock(size, tuple(members), tuple(files))
                    members, files, size, held = [], [], 0, 0
        if members:
            yield SharedBlock(size, tuple(members), tuple(files))


def is_small(source: InputSource) -> bool:
    return source.size is not None and source.size <= SMALL and not source.holds_tokens


def group_small_files(sources: Iterable[InputSource]) -> Iterator[SmallFiles]:
    """Small files in groups of about a megabyte.

    A file's name decides whether a group ends with it. So one more file changes one group, and the cache has the rest.
    """
    group, size = [], 0
    for source in sources:
        cost = (source.size or 0) + _BYTES_FOR_A_FILE
        group.append(source)
        size += cost
        chance = zlib.crc32(os.fsencode(os.path.basename(source.name))) / 2**32
        if chance < cost / _USUAL_BYTES or size >= _MOST_BYTES:
            yield SmallFiles(tuple(group))
            group, size = [], 0
    if group:
        yield SmallFiles(tuple(group))

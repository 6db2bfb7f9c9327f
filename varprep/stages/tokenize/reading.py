"""The order of work in `tokenize`: which blocks are read, and what the encoder is chosen from."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from varprep.base import files
from varprep.errors import VarprepError
from varprep.read import BadRecord, Block, Source, first_records

_SAMPLE = 1000

Work = tuple[int, Block | Source]


def bad_record(source: Source, line: int, fault: BadRecord) -> VarprepError:
    return VarprepError(
        f"{source.name} {source.unit} {line}: {fault.message.rstrip('.')}. "
        "To go on without it, pass --on-bad-record skip."
    )


def blocks_of(sources: Sequence[Source], first: int, limit: int | None) -> Iterator[tuple[int, Block]]:
    """The blocks of these sources, each with its source's number, up to `limit` records."""
    for file, source in enumerate(sources, first):
        for block in source.blocks():
            if limit is not None:
                block, taken = first_records(block, limit)
                limit -= taken
            yield file, block
            if limit == 0:
                return


def cluster_work(sources: Sequence[Source], first: int) -> Iterator[Work]:
    """Work that names its data: a file that can be read only from its start goes to one worker whole."""
    for file, source in enumerate(sources, first):
        if source.splittable or source.is_stream:
            yield from blocks_of([source], file, None)
        else:
            yield file, source


def sample(
    blocks: Iterator[tuple[int, Block]], sources: Sequence[Source], *, skip_bad: bool
) -> tuple[list[dict[str, Any]], Iterator[tuple[int, Block]]]:
    """The first records, and the same blocks from their start."""
    seen: list[tuple[int, Block]] = []
    lines, first_fault = [0] * len(sources), None
    for file, block in blocks:
        seen.append((file, block))
        records = block.load().parse()
        if records.values:
            return records.values[:_SAMPLE], itertools.chain(iter(seen), blocks)
        if records.bad and first_fault is None:
            first_fault = sources[file], lines[file] + records.bad[0].line, records.bad[0]
            if not skip_bad:
                raise bad_record(*first_fault)
        lines[file] += records.span
    if first_fault:
        source, line, fault = first_fault
        raise VarprepError(f"every record is bad. The first is {source.name} {source.unit} {line}: {fault.message}")
    raise VarprepError(f"{sources[0].name} has no records. Check that it is the right file.")


def stamps(sources: Sequence[Source]) -> list[object]:
    """What tells, afterwards, that a file was changed while it was read."""
    return files.stamps([source.path for source in sources])

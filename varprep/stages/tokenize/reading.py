"""The order of work in `tokenize`: which blocks are read, and what the encoder is chosen from."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from varprep.base import files, words
from varprep.encode.encoder import Encoder, layout_of, make_encoder
from varprep.errors import VarprepError
from varprep.read import BadRecord, Block, Source, first_records
from varprep.runtime import Executor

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


def with_other_shapes(first: Encoder, sources: Mapping[int, Source], executor: Executor) -> Encoder:
    """`first`, with an encoder for each of these files that is written otherwise but gives the same kind of example."""
    if first.kind not in ("supervised", "pairs"):
        return first
    stored = {file: source for file, source in sources.items() if not source.is_stream}
    found = list(executor.map(functools.partial(_layout, first), stored.values(), holds_gil=True)) if stored else []
    layouts = dict(zip(stored, found, strict=True))
    groups: dict[object, list[int]] = {}
    for file, source in sources.items():
        layout = layouts[file] if file in layouts else _layout(first, source)
        if layout and layout != (first.schema, first.columns):
            groups.setdefault(layout, []).append(file)
    others: dict[int, Encoder] = {}
    notes, warnings, facts = list(first.notes), list(first.warnings), dict(first.facts)
    for group in groups.values():
        encoder = make_encoder(_first_records(sources[group[0]]), first.tokenizer, first.options, first.kept)
        others |= dict.fromkeys(group, encoder)
        name = sources[group[0]].name + f" and {words.counted(len(group) - 1, 'other file')}" * (len(group) > 1)
        notes += [f"{name}: {line}" for line in encoder.notes if line not in first.notes]
        warnings += [f"{name}: {line}" for line in encoder.warnings if line not in first.warnings]
        facts |= {key: facts[key] or encoder.facts[key] for key in ("template", "date")}
        facts["other_shapes"] = sorted({*facts.get("other_shapes", ()), encoder.shape})
    return dataclasses.replace(first, others=others, notes=notes, warnings=warnings, facts=facts)


def _first_records(source: Source) -> list[dict[str, Any]]:
    return sample(((0, block) for block in source.peek()), [source], skip_bad=True)[0]


def _layout(first: Encoder, source: Source) -> object:
    """None if the file can't be read as examples of the same kind. Tokenizing it then names the line and the cause."""
    try:
        layout = layout_of(_first_records(source), first.tokenizer, first.options)
    except VarprepError:
        return None
    return layout if layout[0].kind == first.kind else None


def stamps(sources: Sequence[Source]) -> list[object]:
    """What tells, afterwards, that a file was changed while it was read."""
    return files.stamps([source.path for source in sources])

"""The order of work in `tokenize`: which blocks are read, and what the encoder is chosen from."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from varprep.base import files, words
from varprep.encode.encoder import Encoder, column_rule_of, has_images, make_encoder
from varprep.encode.records.mapping import RecordMap
from varprep.encode.tokenized import TokenRecords
from varprep.encode.tokenizer.loading import Tokenizer
from varprep.errors import VarprepError
from varprep.read import BadRecord, Block, IdRange, Inputs, InputSource, ParsedRecords, first_records, small_files
from varprep.read.small_files import SmallFiles
from varprep.runtime import Executor
from varprep.stages.tokenize.image_paths import folder_of
from varprep.stages.tokenize.parts import FileShare

_SAMPLE = 1000

Work = tuple[int, Block | InputSource | SmallFiles]
"""The number of a file, or of the first of several, and what one task reads."""


def bad_record(source: InputSource, line: int, fault: BadRecord) -> VarprepError:
    return VarprepError(
        f"{source.name} {source.unit} {line}: {fault.message.rstrip('.')}. "
        "To go on without it, pass --on-bad-record skip."
    )


def with_tokenizer(inputs: Inputs, tokenizer: Tokenizer) -> Inputs:
    """The inputs, of which those that hold token ids can now be read."""
    eos_id = tokenizer.facts["eos_id"]
    special_ids = frozenset([eos_id, *tokenizer.engine.added])
    return inputs.with_vocabulary(IdRange(tokenizer.facts["vocab_size"], eos_id, special_ids))


def blocks_of(sources: Sequence[InputSource], first: int, limit: int | None) -> Iterator[tuple[int, Block]]:
    """The blocks of these sources, each with its source's number, up to `limit` records."""
    for file, source in enumerate(sources, first):
        for block in source.blocks():
            if limit is not None:
                block, taken = first_records(block, limit)
                limit -= taken
            yield file, block
            if limit == 0:
                return


def work_of(shares: Iterable[FileShare], encoder: Encoder, train_files: int, *, is_cluster: bool) -> Iterator[Work]:
    """The tasks for these files. Small neighbours of one split and one shape share a task."""
    takes_images = encoder.takes_images

    def sharing(numbered: tuple[int, FileShare]) -> object:
        place, share = numbered
        if share.blocks is not None or not small_files.is_small(share.source):
            return None
        image_folder = folder_of(share.source) if takes_images and not encoder.options.image_root else None
        return share.file - place, share.file < train_files, id(encoder.others.get(share.file)), image_folder

    for key, numbered in itertools.groupby(enumerate(shares), sharing):
        alike = [share for _, share in numbered]
        if key is not None and len(alike) >= small_files.FEWEST:
            file = alike[0].file
            for group in small_files.group_small_files(share.source for share in alike):
                yield file, group
                file += len(group.sources)
            continue
        for share in alike:
            # On a cluster, work names its data: a file that can be read only from its start goes to one worker whole.
            is_whole = is_cluster and not share.source.splittable
            yield from [(share.file, share.source)] if is_whole else share.work()


def sample(
    blocks: Iterator[tuple[int, Block]],
    sources: Sequence[InputSource],
    *,
    skip_bad: bool,
    record_map: RecordMap | None = None,
) -> tuple[list[dict[str, Any]], Iterator[tuple[int, Block]]]:
    """The first records, reshaped by the map if there is one, and the same blocks from their start."""
    seen: list[tuple[int, Block]] = []
    lines, first_fault, has_records = [0] * len(sources), None, False
    for file, block in blocks:
        seen.append((file, block))
        records = block.load().parse()
        count = 1 if isinstance(records.values, TokenRecords) else _SAMPLE  # documents of ids all have one shape
        values, bad = _first_mapped(records, record_map) if record_map else (list(records.values[:count]), records.bad)
        if values:
            return values, itertools.chain(iter(seen), blocks)
        has_records |= bool(records.values)
        if bad and first_fault is None:
            first_fault = sources[file], lines[file] + bad[0].line, bad[0]
            if not skip_bad:
                raise bad_record(*first_fault)
        lines[file] += records.span
    if first_fault:
        source, line, fault = first_fault
        raise VarprepError(f"every record is bad. The first is {source.name} {source.unit} {line}: {fault.message}")
    if has_records:
        raise VarprepError(f"--map left out every record of {sources[0].name}. Check that its function returns them.")
    raise VarprepError(f"{sources[0].name} has no records. Check that it is the right file.")


def _first_mapped(records: ParsedRecords, record_map: RecordMap) -> tuple[list[dict[str, Any]], list[BadRecord]]:
    values: list[dict[str, Any]] = []
    bad = list(records.bad)
    for start in range(0, len(records.values), _SAMPLE):
        mapped = record_map.apply(records.values[start : start + _SAMPLE])
        values += mapped.records
        bad += [BadRecord(int(records.lines[start + at]), one.reason, one.message) for at, one in mapped.bad.items()]
        if len(values) >= _SAMPLE:
            break
    return values[:_SAMPLE], sorted(bad, key=lambda fault: fault.line)


def with_other_shapes(first: Encoder, sources: Mapping[int, InputSource], executor: Executor) -> Encoder:
    """`first`, with an encoder for each of these files that is written otherwise but gives the same kind of example."""
    if first.kind not in ("supervised", "pairs"):
        return first
    stored = {file: source for file, source in sources.items() if not source.is_stream}
    tasks: list[Sequence[InputSource]] = []
    for are_small, some in itertools.groupby(stored.values(), small_files.is_small):
        tasks += (
            [group.sources for group in small_files.group_small_files(some)]
            if are_small
            else [[source] for source in some]
        )
    found = executor.map(functools.partial(_layouts, first), tasks, holds_gil=True)
    layouts = dict(zip(stored, itertools.chain.from_iterable(found), strict=True))
    groups: dict[object, list[int]] = {}
    for file, source in sources.items():
        layout = layouts[file] if file in layouts else _layouts(first, [source])[0]
        if layout and layout != (first.rule, tuple(first.facts["columns"])):
            groups.setdefault(layout, []).append(file)
    others: dict[int, Encoder] = {}
    notes, warnings, facts = list(first.notes), list(first.warnings), dict(first.facts)
    for group in groups.values():
        records = _first_records(sources[group[0]], first.record_map)
        encoder = make_encoder(records, first.tokenizer, first.options, first.kept, first.record_map)
        others |= dict.fromkeys(group, encoder)
        name = sources[group[0]].name
        if len(group) > 1:
            name += f" and {words.counted(len(group) - 1, 'other file')}"
        notes += [f"{name}: {line}" for line in encoder.notes if line not in first.notes]
        warnings += [f"{name}: {line}" for line in encoder.warnings if line not in first.warnings]
        facts |= {key: facts[key] or encoder.facts[key] for key in ("template", "date")}
        facts["other_shapes"] = sorted({*facts.get("other_shapes", ()), encoder.shape})
    return dataclasses.replace(first, others=others, notes=notes, warnings=warnings, facts=facts)


def have_images(sources: Sequence[InputSource], encoder: Encoder) -> bool:
    """Whether the first records of any of these files have images."""
    for source in sources:
        with contextlib.suppress(VarprepError):  # tokenizing the file will name the fault
            if has_images(_first_records(source, encoder.record_map), encoder.tokenizer, encoder.options):
                return True
    return False


def _first_records(source: InputSource, record_map: RecordMap | None) -> list[dict[str, Any]]:
    return sample(((0, block) for block in source.peek()), [source], skip_bad=True, record_map=record_map)[0]


def _layouts(first: Encoder, sources: Sequence[InputSource]) -> list[object]:
    """None for a file that gives no examples of the same kind. Tokenizing it then names the line and the cause."""
    layouts: list[object] = []
    known: dict[frozenset[Hashable], object] = {}
    for source in sources:
        try:
            records = _first_records(source, first.record_map)
            outline = frozenset(map(_outline, records))
            if outline not in known:
                rule, read = column_rule_of(records, first.tokenizer, first.options)
                known[outline] = (rule, tuple(read)) if rule.schema.kind == first.kind else None
            layouts.append(known[outline])
        except VarprepError:
            layouts.append(None)
    return layouts


def _outline(value: Any, depth: int = 3) -> Hashable:
    """A record's keys and types, down to those of its first message. Small files with one outline have one layout."""
    if isinstance(value, dict) and depth:
        return tuple((key, _outline(item, depth - 1)) for key, item in value.items())
    if isinstance(value, list) and value and depth:
        return list, _outline(value[0], depth - 1)
    if isinstance(value, str):  # it may be empty, or spell JSON
        return str, bool(value), value.lstrip()[:1] in ("[", "{")
    return type(value).__name__


def stamps(sources: Sequence[InputSource]) -> list[object]:
    """What tells, afterwards, that a file was changed while it was read."""
    return files.stamps([source.path for source in sources])

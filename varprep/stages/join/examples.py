"""`join` of examples: the parts of one `tokenize`, or a store and the new files for it, as one."""

import dataclasses
import itertools
import json
import shlex
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from varprep.base import digests, large, words
from varprep.base.arrays import Ints
from varprep.errors import UsageError, VarprepError
from varprep.model.channels import WEIGHTS
from varprep.model.contents import SKIPPED_FILE, Contents, Split
from varprep.model.grown_files import overlapping, with_prefix_digests
from varprep.model.ledger import Ledger
from varprep.model.manifest import TRAIN, VALIDATION, InputFile, Manifest, Part
from varprep.model.sources import Numbering
from varprep.options.declare import flag_name
from varprep.transforms.merging import join

_MAY_DIFFER = ("tokenizer", "revision", "chat_template", "validation_input", "accelerator")
"""Options that name files, or change no id. What those files held is compared instead."""


@dataclasses.dataclass(frozen=True)
class _Placed:
    """A dataset, and for each of its input files the number in the whole and the lines that came before."""

    dataset: Contents
    files: Ints
    lines: Ints


def join_examples(datasets: Sequence[Contents]) -> Contents:
    """The examples that one `tokenize` of all the inputs would give. A curated store keeps what it has."""
    for dataset in datasets:
        _check_alike(datasets[0], dataset)
    placed, inputs = _of_parts(datasets) if any(d.manifest.part for d in datasets) else _of_wholes(datasets)
    first, manifests = placed[0].dataset, [dataset.manifest for dataset in datasets]
    is_raw = all(_is_raw(other) for other in manifests)
    values = sorted({source.value for other in manifests for source in other.sources if source.value is not None})
    if not is_raw:  # the sources that a store has keep their numbers
        values = list(dict.fromkeys(s.value for other in manifests for s in other.sources if s.value is not None))
    origin = dataclasses.replace(first.manifest.sources[0], key="")
    sources = tuple(dataclasses.replace(origin, name=value, value=value, shares_files=True) for value in values)
    later = [stage for other in manifests for stage in other.stages[1:] if stage.name != "join"]
    manifest = dataclasses.replace(
        first.manifest,
        sources=sources or (origin,),
        sort=None,
        kept_columns=next(other.kept_columns for other in manifests if other.splits),
        kind=next((other.kind for other in manifests if other.has_mask and other.splits), first.manifest.kind),
        extra_channels=(*first.manifest.token_columns, *[WEIGHTS] * any(other.has_weights for other in manifests)),
        stages=(*first.manifest.stages[:1], *later),
        inputs=tuple(inputs),
        part=None,
    )
    splits, examples = {}, 0
    # A raw dataset's validation examples are numbered after all of train. A curated one's lie among its train's.
    firsts = itertools.accumulate((_example_numbers(dataset) for dataset in datasets), initial=0)
    shifts = dict(zip(map(id, datasets), firsts, strict=False))
    for name in (TRAIN, VALIDATION):
        renumbered = []
        for each in (each for each in placed if name in each.dataset.splits):
            own = each.dataset.splits[name].pieces
            shift = examples - int(own.example[0]) if is_raw else shifts[id(each.dataset)]
            renumbered.append(_renumbered(each, name, shift, values))
            examples += len(own)
        if renumbered:
            splits[name] = join(renumbered, manifest)
    if is_raw:
        manifest = dataclasses.replace(
            manifest, inputs=with_prefix_digests(inputs, [s.pieces for s in splits.values()])
        )
    of_empty_parts = sum((other.part.ledger for other in manifests if other.part), Ledger())
    splits[TRAIN] = splits[TRAIN].replace(ledger=splits[TRAIN].ledger + of_empty_parts)
    skipped = b"".join(map(_skipped, placed))
    joined = Contents(
        manifest,
        splits,
        {
            **{path: data for dataset in reversed(datasets) for path, data in dataset.attachments.items()},
            **({SKIPPED_FILE: skipped} if skipped else {}),
        },
        tuple(path for dataset in datasets for path in dataset.read_from),
    )
    read = splits[TRAIN].ledger.kept
    return joined.noting(
        f"joined {words.counted(len(datasets), 'part' if manifests[0].part else 'dataset')} into "
        f"{words.counted(len(values), 'source') if values else 'one source'}: "
        f"{words.counted(read.examples, 'example')} of {words.counted(read.tokens, 'token')}"
    )


def _name(dataset: Contents) -> str:
    return dataset.location or dataset.manifest.sources[0].name


def _is_raw(manifest: Manifest) -> bool:
    """Whether its examples are all that were read, in that order."""
    return all(stage.name in ("tokenize", "join") for stage in manifest.stages)


def _example_numbers(dataset: Contents) -> int:
    return sum(split.ledger.read.examples for split in dataset.splits.values())


def _check_alike(first: Contents, other: Contents) -> None:
    if any(stage.name == "mix" for stage in other.manifest.stages):
        raise UsageError(
            f"{_name(other)} was mixed from several datasets. Join the new files to one of those and mix again, "
            "or add them as a source of their own with `varprep mix`."
        )
    if difference := _difference(first.manifest, other.manifest):
        raise VarprepError(
            f"{_name(other)} doesn't belong with {_name(first)}: {difference}. Tokenize it as the others were, "
            "or keep it a source of its own with `varprep mix`."
        )


def _difference(first: Manifest, other: Manifest) -> str | None:
    ours, theirs = first.sources[0], other.sources[0]
    if first.tokenizer.digest != other.tokenizer.digest:
        return "it has another tokenizer"
    for name in ours.options.keys() & theirs.options.keys():
        if ours.options[name] != theirs.options[name] and name not in _MAY_DIFFER:
            return f"its {flag_name(name)} differs"
    has_other_columns = first.kept_columns != other.kept_columns and bool(first.splits and other.splits)
    if has_other_columns or (ours.shape, first.token_columns) != (theirs.shape, other.token_columns):
        return "its records have another shape or other columns"
    if ours.encoder != theirs.encoder or _special_ids(first) != _special_ids(other):
        return "its template or its special tokens differ"
    if first.part and other.part and first.part.whole != other.part.whole:
        return "it is a part of other inputs, or of another number of parts"
    return None if bool(first.part) == bool(other.part) else "only one of them is a --part, so join the parts first"


def _special_ids(manifest: Manifest) -> tuple[int | None, ...]:
    return manifest.tokenizer.bos_id, manifest.tokenizer.eos_id, manifest.tokenizer.pad_id


def _of_parts(datasets: Sequence[Contents]) -> tuple[list[_Placed], list[InputFile]]:
    by_index: dict[int, tuple[Contents, Part]] = {}
    for dataset in datasets:
        part = dataset.manifest.part
        assert part is not None
        if part.index in by_index:
            raise VarprepError(
                f"{_name(by_index[part.index][0])} and {_name(dataset)} are both part {part.index}/{part.count}. "
                "Leave one out."
            )
        by_index[part.index] = dataset, part
        count = part.count
    if missing := [f"{index}/{count}" for index in range(count) if index not in by_index]:
        more = f" and {len(missing) - 8:,} more" if len(missing) > 8 else ""
        raise VarprepError(
            f"missing {'part' if len(missing) == 1 else 'parts'} {', '.join(missing[:8])}{more}. "
            f"Run `varprep tokenize --part {missing[0]}`, and give `join` every part."
        )
    inputs = list(datasets[0].manifest.inputs)
    placed, lines, blocks = [], np.zeros(len(inputs), np.int64), defaultdict[int, list[str]](list)
    first_reader: dict[int, tuple[Contents, str | None]] = {}
    for _, (dataset, part) in sorted(by_index.items()):
        placed.append(_Placed(dataset, np.arange(len(inputs)), lines.copy()))
        for share in part.files:
            earlier, sample = first_reader.setdefault(share.file, (dataset, share.sample))
            if sample != share.sample:
                raise VarprepError(
                    f"{inputs[share.file].name} changed between {_name(earlier)} and {_name(dataset)}, so some records "
                    "would be lost and others trained twice. Tokenize all the parts from one version of it."
                )
            lines[share.file] += share.lines
            blocks[share.file] += share.digests
            inputs[share.file] = dataset.manifest.inputs[share.file]
    return placed, [
        dataclasses.replace(entry, digest=digests.of_values(blocks[file]), lines=int(lines[file]))
        for file, entry in enumerate(inputs)
    ]


def _of_wholes(datasets: Sequence[Contents]) -> tuple[list[_Placed], list[InputFile]]:
    holders: dict[str, Contents] = {}
    for dataset in datasets:
        own = {entry.digest: entry for entry in dataset.manifest.inputs if entry.digest != digests.of_values([])}
        for digest in own.keys() & holders.keys():
            raise VarprepError(
                f"{_name(holders[digest])} and {_name(dataset)} both hold {own[digest].name}, which would be trained "
                "twice. Tokenize only the new files."
            )
        holders |= dict.fromkeys(own, dataset)
    for old, new in itertools.combinations(datasets, 2):
        _check_not_grown(old, new)
    inputs = [entry for dataset in datasets for entry in dataset.manifest.inputs]
    order = np.argsort([entry.split != TRAIN for entry in inputs], kind="stable")
    numbers = np.split(np.argsort(order), np.cumsum([len(dataset.manifest.inputs) for dataset in datasets])[:-1])
    placed = [_Placed(dataset, files, np.zeros_like(files)) for dataset, files in zip(datasets, numbers, strict=True)]
    return placed, [inputs[number] for number in order.tolist()]


def _check_not_grown(first: Contents, second: Contents) -> None:
    """Refuse a file and its longer self, unless the lines that both have were filtered out of the longer."""
    if not (pair := overlapping(*(_with_prefixes(dataset) for dataset in (first, second)))):
        return
    (old, earlier), (new, later) = sorted(zip((first, second), pair, strict=True), key=lambda each: each[1].lines or 0)
    file = [entry.digest for entry in new.manifest.inputs].index(later.digest)
    lines = earlier.lines or max(int(split.pieces.line.max()) for split in old.splits.values())
    tables = (split.pieces for split in new.splits.values())
    if any(large.total(lambda some: (some.file == file) & (some.line <= lines), pieces) for pieces in tables):
        name = later.name.replace("'", "''")
        condition = f"line > {lines}" + (f" or file != '{name}'" if len(new.manifest.inputs) > 1 else "")
        raise VarprepError(
            f"{later.name} in {_name(new)} begins with the records of {earlier.name} in {_name(old)}, which would be "
            f"trained twice. Add only the new ones: varprep filter {shlex.quote(_name(new))} --where "
            f"{shlex.quote(condition)} | varprep join {shlex.quote(_name(old))} - -o OUT"
        )


def _with_prefixes(dataset: Contents) -> Sequence[InputFile]:
    """Formats 1 and 2 don't record how each file begins."""
    inputs = dataset.manifest.inputs
    if any(entry.prefixes for entry in inputs) or not _is_raw(dataset.manifest):
        return inputs
    return with_prefix_digests(inputs, [split.pieces for split in dataset.splits.values()])


def _renumbered(placed: _Placed, name: str, shift: int, values: Sequence[str]) -> Split:
    split, sources = placed.dataset.splits[name], placed.dataset.manifest.sources
    numbers = [values.index(source.value) if source.value is not None else 0 for source in sources]
    pieces = split.pieces.replace(
        example=large.compute(lambda example: example + shift, split.pieces.example),
        line=large.compute(lambda line, file: line + placed.lines[file], split.pieces.line, split.pieces.file),
    )
    return Numbering(np.array(numbers, np.int32), placed.files.astype(np.int32)).split(split.replace(pieces=pieces))


def _skipped(placed: _Placed) -> bytes:
    lines = dict(zip((entry.name for entry in placed.dataset.manifest.inputs), placed.lines.tolist(), strict=True))
    entries = map(json.loads, placed.dataset.attachments.get(SKIPPED_FILE, b"").splitlines())
    return "".join(json.dumps(e | {"line": e["line"] + lines[e["file"]]}) + "\n" for e in entries).encode()

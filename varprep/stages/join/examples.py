"""`join` of examples: the parts of one `tokenize`, or a store and the new files for it, as one."""

import dataclasses
import itertools
import json
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from varprep.base import digests, words
from varprep.base.arrays import Ints
from varprep.base.frozen import frozen
from varprep.errors import UsageError, VarprepError
from varprep.model.contents import SKIPPED_FILE, Contents, Split
from varprep.model.grown_files import with_example_digests
from varprep.model.images import Images
from varprep.model.ledger import Ledger
from varprep.model.manifest import TRAIN, VALIDATION, InputFile, Manifest, Part, Source
from varprep.model.sources import Renumbering, with_settings
from varprep.options.declare import flag_name
from varprep.stages.join.file_versions import earlier_versions, is_raw, name_of, only_new_records
from varprep.transforms.merging import common_image_settings, join, tokenizer_files
from varprep.transforms.vocabularies import Vocabulary, ids_agree

_SHAPING_ANSWERS = ("train_on", "system", "prompt_format", "completion_format", "as_chat", "template_arg")
"""The options that decide how a prompt and its answer become an example. They mean nothing for text or ids."""
_NAMING_FILES = ("tokenizer", "revision", "chat_template", "validation_input", "accelerator", "image_root")
"""The only options in which the parts of one `tokenize` may differ. What those files held is compared instead."""


@frozen
class _PlacedDataset:
    """A dataset, and for each of its input files the number in the whole and the lines that came before."""

    dataset: Contents
    files: Ints
    lines: Ints


def join_examples(datasets: Sequence[Contents]) -> Contents:
    """The examples that one `tokenize` of all the inputs would give. A curated store keeps what it has.

    Curated stores come first, so that a later `dedup` removes the new copies.
    """
    datasets = sorted(datasets, key=lambda dataset: is_raw(dataset.manifest))
    for dataset in datasets:
        _check_alike(datasets[0], dataset)
    widest = max(datasets, key=lambda dataset: dataset.manifest.tokenizer.vocab_size)
    are_parts, all_raw = bool(datasets[0].manifest.part), is_raw(datasets[0].manifest)
    placed, inputs, origin = _of_parts(datasets) if are_parts else _of_wholes(datasets)
    first, manifests = placed[0].dataset.manifest, [dataset.manifest for dataset in datasets]
    values = list(dict.fromkeys(s.value for other in manifests for s in other.sources if s.value is not None))
    if all_raw:  # otherwise the sources that a store has keep their numbers
        values.sort()
    origin = dataclasses.replace(origin, key="")
    sources = tuple(dataclasses.replace(origin, name=value, value=value, shares_files=True) for value in values)
    later = [stage for other in manifests for stage in other.stages[1:] if stage.name != "join"]
    with_examples = [dataset.manifest for dataset in datasets if dataset.splits]
    manifest = dataclasses.replace(
        first,
        tokenizer=widest.manifest.tokenizer,
        sources=sources or (origin,),
        sort=None,
        kept_columns=with_examples[0].kept_columns,
        kind=next((other.kind for other in with_examples if other.has_mask), first.kind),
        stages=(*first.stages[:1], *later),
        inputs=tuple(inputs),
        part=None,
        images=common_image_settings(datasets, list(map(name_of, datasets))),
    )
    if any(other.has_weights for other in manifests):
        manifest = manifest.with_weights()
    splits = _splits(placed, manifest, values, all_raw=all_raw)
    if are_parts:
        manifest = dataclasses.replace(
            manifest, inputs=with_example_digests(inputs, [split.pieces for split in splits.values()])
        )
    of_empty_parts = sum((other.part.ledger for other in manifests if other.part), Ledger())
    splits[TRAIN] = splits[TRAIN].replace(ledger=splits[TRAIN].ledger + of_empty_parts)
    attachments = {path: data for dataset in reversed(datasets) for path, data in dataset.attachments.items()}
    attachments |= tokenizer_files(widest, datasets)
    if skipped := b"".join(map(_skipped_records, placed)):
        attachments[SKIPPED_FILE] = skipped
    joined = Contents(manifest, splits, attachments, tuple(path for dataset in datasets for path in dataset.read_from))
    joined = joined.replace(images=Images.join(dataset.images for dataset in datasets))
    held = splits[TRAIN].ledger.kept
    joined = joined.with_message(
        f"joined {words.counted(len(datasets), 'part' if are_parts else 'dataset')} into "
        f"{words.counted(len(values), 'source') if values else 'one source'}: "
        f"{words.counted(held.examples, 'example')} of {words.counted(held.tokens, 'token')}"
    )
    if known := sum(map(_examples_read, datasets)) - sum(_examples_read(each.dataset) for each in placed):
        joined = joined.with_message(
            f"left out {words.counted(known, 'example')} that an earlier version of their file gave"
        )
    return joined


def _splits(
    placed: Sequence[_PlacedDataset], manifest: Manifest, values: Sequence[str], *, all_raw: bool
) -> dict[str, Split]:
    """A raw dataset's validation examples are numbered after all of train. A curated one's lie among its train's."""
    firsts = list(itertools.accumulate((_examples_read(each.dataset) for each in placed), initial=0))
    splits, examples = {}, 0
    for name in (TRAIN, VALIDATION):
        renumbered = []
        for each, first in zip(placed, firsts, strict=False):
            if (split := each.dataset.splits.get(name)) is None:
                continue
            shift = examples - int(split.pieces.example[0]) if all_raw and len(split) else first
            renumbered.append(_renumber(each, name, shift, values))
            examples += len(split)
        if renumbered:
            splits[name] = join(renumbered, manifest)
    return splits


def _examples_read(dataset: Contents) -> int:
    return sum(split.ledger.read.examples for split in dataset.splits.values())


def _check_alike(first: Contents, other: Contents) -> None:
    if any(stage.name == "mix" for stage in other.manifest.stages):
        raise UsageError(
            f"{name_of(other)} was mixed from several datasets. Join the new files to one of those and mix again, "
            "or add them as a source of their own with `varprep mix`."
        )
    difference = _difference(first.manifest, other.manifest, have_examples=bool(first.splits and other.splits))
    if not ids_agree(Vocabulary.of(first), Vocabulary.of(other)):
        difference = "it has another tokenizer"
    if difference:
        raise VarprepError(
            f"{name_of(other)} doesn't belong with {name_of(first)}: {difference}. Tokenize it as the others were, "
            "or keep it a source of its own with `varprep mix`."
        )


def _difference(first: Manifest, other: Manifest, *, have_examples: bool) -> str | None:
    ours, theirs = first.sources[0], other.sources[0]
    if bool(first.part) != bool(other.part):
        return "only one of them is a --part, so join the parts first"
    has_other_columns = first.kept_columns != other.kept_columns and have_examples
    if has_other_columns or (ours.shape, first.token_columns) != (theirs.shape, other.token_columns):
        return "its records have another shape or other columns"
    must_agree = ["source_column"]
    if first.part:
        must_agree = [name for name in ours.options if name not in _NAMING_FILES]
    elif ours.shape not in ("text", "tokenized"):
        must_agree += _SHAPING_ANSWERS
    for name in must_agree:
        if (ours.options.get(name) or None) != (theirs.options.get(name) or None):
            given, wanted = (source.options.get(name) or "not given" for source in (theirs, ours))
            return f"its {flag_name(name)} is {given}, where the other's is {wanted}"
    if ours.encoder.get("template") != theirs.encoder.get("template") or _special_ids(first) != _special_ids(other):
        return "its template or its special tokens differ"
    if first.part and other.part and first.part.whole != other.part.whole:
        return "it is a part of other inputs, or of another number of parts"
    return None


def _special_ids(manifest: Manifest) -> tuple[int | None, ...]:
    return manifest.tokenizer.bos_id, manifest.tokenizer.eos_id, manifest.tokenizer.pad_id


def _of_parts(datasets: Sequence[Contents]) -> tuple[list[_PlacedDataset], list[InputFile], Source]:
    by_index: dict[int, tuple[Contents, Part]] = {}
    for dataset in datasets:
        part = dataset.manifest.part
        assert part is not None
        if part.index in by_index:
            raise VarprepError(
                f"{name_of(by_index[part.index][0])} and {name_of(dataset)} are both part {part.index}/{part.count}. "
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
        placed.append(_PlacedDataset(dataset, np.arange(len(inputs)), lines.copy()))
        for share in part.files:
            earlier, sample = first_reader.setdefault(share.file, (dataset, share.sample))
            if sample != share.sample:
                raise VarprepError(
                    f"{inputs[share.file].name} changed between {name_of(earlier)} and {name_of(dataset)}, so some "
                    "records would be lost and others trained twice. Tokenize all the parts from one version of it."
                )
            lines[share.file] += share.lines
            blocks[share.file] += share.digests
            inputs[share.file] = dataset.manifest.inputs[share.file]
    records = np.sum([[entry.records or 0 for entry in dataset.manifest.inputs] for dataset in datasets], axis=0)
    inputs = [
        dataclasses.replace(
            entry, digest=digests.of_values(blocks[file]), lines=int(lines[file]), records=int(records[file])
        )
        for file, entry in enumerate(inputs)
    ]
    return placed, inputs, placed[0].dataset.manifest.sources[0]


def _of_wholes(datasets: Sequence[Contents]) -> tuple[list[_PlacedDataset], list[InputFile], Source]:
    """A file that several hold is listed once, in its first place and as its longest version has it."""
    earlier = earlier_versions(datasets)
    later = {(old.dataset, old.file): (new.dataset, new.file) for new, old in earlier.items()}
    longest = {}
    for number, dataset in enumerate(datasets):
        for file in range(len(dataset.manifest.inputs)):
            version = number, file
            while version in later:
                version = later[version]
            longest[number, file] = version
    entries = {(number, file): datasets[number].manifest.inputs[file] for number, file in longest.values()}
    listed = sorted(entries, key=lambda version: entries[version].split != TRAIN)
    places = {version: place for place, version in enumerate(listed)}
    source, settings, inputs = datasets[0].manifest.sources[0], {}, []
    for number, file in listed:
        entry = entries[number, file]
        if number and (number, entry.settings) not in settings:
            own = datasets[number].manifest.sources[0].all_settings[entry.settings]
            source, settings[number, entry.settings] = with_settings(source, own)
        inputs.append(dataclasses.replace(entry, settings=settings.get((number, entry.settings), entry.settings)))
    placed = []
    for number, dataset in enumerate(datasets):
        files = np.array([places[longest[number, file]] for file in range(len(dataset.manifest.inputs))])
        placed.append(_PlacedDataset(only_new_records(datasets, number, earlier), files, np.zeros_like(files)))
    return placed, inputs, source


def _renumber(placed: _PlacedDataset, name: str, shift: int, values: Sequence[str]) -> Split:
    split, sources = placed.dataset.splits[name], placed.dataset.manifest.sources
    numbers = [values.index(source.value) if source.value is not None else 0 for source in sources]
    pieces = split.pieces.replace(
        example=split.pieces.example + shift,
        line=split.pieces.compute(lambda some: some.line + placed.lines[some.file]),
    )
    return Renumbering(np.array(numbers, np.int32), placed.files.astype(np.int32)).split(split.replace(pieces=pieces))


def _skipped_records(placed: _PlacedDataset) -> bytes:
    lines = dict(zip((entry.name for entry in placed.dataset.manifest.inputs), placed.lines.tolist(), strict=True))
    entries = map(json.loads, placed.dataset.attachments.get(SKIPPED_FILE, b"").splitlines())
    return "".join(json.dumps(e | {"line": e["line"] + lines[e["file"]]}) + "\n" for e in entries).encode()

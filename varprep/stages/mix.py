"""Blend datasets of examples, or join them."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from varprep.base import words
from varprep.base.arrays import Ints, starts_of, total
from varprep.data.channels import WEIGHTS
from varprep.data.contents import SKIPPED_FILE, Contents, Split
from varprep.data.ledger import Ledger
from varprep.data.manifest import TRAIN, VALIDATION, InputFile, Manifest, Sort, Source
from varprep.data.pieces import Pieces
from varprep.errors import VarprepError
from varprep.formats.describe import source_tokens
from varprep.options.stages import MixOptions
from varprep.plan.mixing import blend
from varprep.runtime.resources import Resources
from varprep.stages.joining import join
from varprep.stages.summary import leaked_examples

_MANY_PASSES = 4


def apply(datasets: Sequence[Contents], options: MixOptions, resources: Resources) -> Contents:
    names = [dataset.location or dataset.manifest.sources[0].name for dataset in datasets]
    manifest, renumbered = _merged([dataset.manifest for dataset in datasets], names), _renumbered(datasets)
    splits = {
        name: join([each[name] for each in renumbered if name in each], manifest)
        for name in (TRAIN, VALIDATION)
        if any(name in each for each in renumbered)
    }
    available = source_tokens(splits[TRAIN], len(manifest.sources))
    if options.weights:
        splits[TRAIN] = _blended(splits[TRAIN], datasets, options)
    taken = source_tokens(splits[TRAIN], len(manifest.sources))
    passes = (taken / np.maximum(available, 1) * [source.passes for source in manifest.sources]).tolist()
    sources = [dataclasses.replace(s, passes=n, epochs=n) for s, n in zip(manifest.sources, passes, strict=True)]

    skipped = b"".join(dataset.attachments.get(SKIPPED_FILE, b"") for dataset in datasets)
    with_template = next((dataset for dataset in datasets if dataset.manifest.kind != "text"), datasets[0])
    mixed = Contents(
        dataclasses.replace(manifest, sources=tuple(sources)),
        splits,
        {**with_template.attachments, **({SKIPPED_FILE: skipped} if skipped else {})},
        tuple(path for dataset in datasets for path in dataset.read_from),
        tuple(remark for dataset in datasets for remark in dataset.remarks),
    )
    return _summary(mixed, datasets, options, taken)


def _merged(manifests: Sequence[Manifest], names: Sequence[str]) -> Manifest:
    first = manifests[0]
    for name, other in zip(names, manifests, strict=True):
        if other.tokenizer.digest != first.tokenizer.digest:
            raise VarprepError(
                f"{names[0]} and {name} were made with different tokenizers ({first.tokenizer.name} and "
                f"{other.tokenizer.name}), so their ids mean different things. Tokenize both with one."
            )
        if other.kind != first.kind and (other.is_preference or first.is_preference):
            raise VarprepError(
                f"{names[0]} ({first.kind}) and {name} ({other.kind}) need different columns, and can't be mixed. "
                "Train on them one after the other."
            )
        if odd := sorted({*first.token_columns} ^ {*other.token_columns}, key=lambda column: column.name):
            raise VarprepError(
                f"{names[0]} and {name} don't both have the token column {odd[0].name} with one type and width. "
                "Tokenize both with the same --token-column."
            )
    sources: list[Source] = []
    inputs: list[InputFile] = []
    for name, other in zip(names, manifests, strict=True):
        inputs += [dataclasses.replace(entry, source=entry.source + len(sources)) for entry in other.inputs]
        sources += [
            dataclasses.replace(s, name=name if len(other.sources) == 1 else s.name, stages=s.stages + other.stages)
            for s in other.sources
        ]
    return Manifest(
        kind="supervised" if any(other.has_mask for other in manifests) else first.kind,
        tokenizer=first.tokenizer,
        kept_columns={
            n: t for n, t in first.kept_columns.items() if all(m.kept_columns.get(n) == t for m in manifests)
        },
        extra_channels=(*first.token_columns, *[WEIGHTS] * any(other.has_weights for other in manifests)),
        sort=_merged_sort([other.sort for other in manifests]),
        sources=tuple(sources),
        inputs=tuple(inputs),
    )


def _merged_sort(sorts: Sequence[Sort | None]) -> Sort | None:
    """Each dataset keeps its order in the blend. Only a sort that all share is one of the whole."""
    if len(set(sorts)) == 1:
        return sorts[0]
    return Sort(f"{' and '.join(sorted({sort.by for sort in sorts if sort}))} within sources")


def _renumbered(datasets: Sequence[Contents]) -> list[dict[str, Split]]:
    """Each dataset's splits, with sources and files numbered as in the merged manifest."""
    found, sources, inputs = [], 0, 0
    for dataset in datasets:
        found.append(
            {
                name: split.replace(
                    pieces=split.pieces.replace(source=split.pieces.source + sources, file=split.pieces.file + inputs)
                )
                for name, split in dataset.splits.items()
            }
        )
        sources, inputs = sources + len(dataset.manifest.sources), inputs + len(dataset.manifest.inputs)
    return found


def _sizes(pieces: Pieces, by: str) -> Ints:
    return {"tokens": pieces.length, "trained-tokens": pieces.trained, "examples": np.ones(len(pieces), np.int32)}[by]


def _blended(joined: Split, datasets: Sequence[Contents], options: MixOptions) -> Split:
    tables = [dataset.train.pieces for dataset in datasets]
    plan = blend(
        [_sizes(pieces, options.by) for pieces in tables],
        [pieces.length for pieces in tables],
        [float(weight) for weight in options.weights],
        tokens=int(options.tokens) if options.tokens else None,
        seed=options.seed,
        keep_order=[dataset.manifest.sort is not None for dataset in datasets],
    )
    chosen = starts_of(np.array([len(pieces) for pieces in tables]))[plan.source] + plan.index
    pieces, unused = joined.pieces.take(chosen), np.ones(len(joined), bool)
    unused[chosen] = False
    earlier_copies = np.array([int(table.copy.max()) + 1 for table in tables])
    change = Ledger(copied=pieces.count(plan.copy > 0), unused=joined.pieces.count(unused))
    copies = pieces.copy + plan.copy * earlier_copies[plan.source]
    return joined.replace(pieces=pieces.replace(copy=copies), ledger=joined.ledger + change)


def _summary(mixed: Contents, datasets: Sequence[Contents], options: MixOptions, taken: Ints) -> Contents:
    train, sources = mixed.train, mixed.manifest.sources
    mixed = mixed.noting(
        f"{'blended' if options.weights else 'joined'} {words.counted(len(datasets), 'dataset')} into "
        f"{words.counted(len(train), 'example')} of {words.counted(total(taken), 'token')}"
    )
    shares = np.bincount(train.pieces.source, _sizes(train.pieces, options.by), len(sources))
    for source, share in zip(sources, shares.tolist(), strict=True):
        passes = f"{words.decimal(source.passes)} pass{'' if source.passes == 1 else 'es'}"
        portion = f"{words.percent(share, shares.sum())} of the {options.by.replace('-', ' ')}"
        mixed = mixed.noting(f"  {source.name}: {portion}, {passes}")
    for source in sources:
        if source.passes > _MANY_PASSES:
            mixed = mixed.warning(
                f"each epoch holds {source.name} {words.decimal(source.passes)} times. "
                "Lower its weight, or shorten the blend with --tokens."
            )
    kept = {name for dataset in datasets for name in dataset.manifest.kept_columns}
    if lost := sorted(kept - set(mixed.manifest.kept_columns)):
        mixed = mixed.warning(f"left out the columns that not every dataset keeps with one type: {', '.join(lost)}")
    if leaked := leaked_examples(mixed):
        mixed = mixed.warning(
            f"{words.counted(leaked, 'validation example')} also in train. `varprep dedup` removes them from train."
        )
    return mixed

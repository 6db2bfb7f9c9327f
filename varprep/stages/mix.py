"""Blend datasets of examples, or join them."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from varprep.base import large, words
from varprep.base.arrays import Ints, total
from varprep.data.contents import Contents, Split
from varprep.data.history import counts_of, spans_of, trained_before, trained_tokens, with_files
from varprep.data.manifest import TRAIN, VALIDATION, InputFile, Manifest, Sort, Source
from varprep.formats.describe import source_tokens
from varprep.options.stages import MixOptions
from varprep.runtime.resources import Resources
from varprep.stages import blending, history
from varprep.stages.joining import gathered, in_common, join
from varprep.stages.summary import MANY_PASSES, leaked_examples


def apply(datasets: Sequence[Contents], options: MixOptions, resources: Resources) -> Contents:
    names = [dataset.location or dataset.manifest.sources[0].name for dataset in datasets]
    mixed = _end_to_end(datasets, names)
    manifest, joined, counts = mixed.manifest, mixed.train, None
    if options.after:
        mixed = history.remembering(mixed, options.after, resources)
        trained, tables = trained_before(mixed), [dataset.train.pieces for dataset in datasets]
        counts = [counts_of(spans_of(pieces), trained, pieces.source, resources.local.map) for pieces in tables]
        is_related = any(each.most.any() for each in counts) or large.isin(joined.pieces.hash, trained.key).any()
        history.require_related(bool(is_related), options.after)
        earlier = tuple(dataclasses.replace(steps, in_blend=True) for steps in mixed.manifest.history)
        mixed = mixed.declaring(history=earlier)
    train = blending.blended(joined, datasets, names, counts, options, mixed.manifest)
    available, taken = (source_tokens(split, len(manifest.sources)) for split in (joined, train))
    passes = (taken / np.maximum(available, 1) * [source.passes for source in manifest.sources]).tolist()
    sources = [dataclasses.replace(s, passes=n, epochs=n) for s, n in zip(manifest.sources, passes, strict=True)]
    mixed = mixed.replace(splits={**mixed.splits, TRAIN: train}).declaring(sources=tuple(sources))
    if counts:
        each = zip(datasets, counts, strict=True)
        before = np.concatenate([trained_tokens(d.train.pieces, own, len(d.manifest.sources)) for d, own in each])
        passes_before = before / np.maximum(available, 1) * [source.passes for source in manifest.sources]
        mixed = history.with_pool(mixed, options.NAME, joined.pieces, mixed.manifest.history, passes_before)
    return _summary(mixed, datasets, options, taken)


def _end_to_end(datasets: Sequence[Contents], names: Sequence[str]) -> Contents:
    manifest, renumbered = _merged([dataset.manifest for dataset in datasets], names), _renumbered(datasets)
    splits = {
        name: join([each[name] for each in renumbered if name in each], manifest)
        for name in (TRAIN, VALIDATION)
        if any(name in each for each in renumbered)
    }
    files = {path: data for dataset in datasets for path, data in dataset.attachments.items()}
    earlier = history.united((steps for dataset in datasets for steps in dataset.manifest.history), files)
    return with_files(gathered(datasets, dataclasses.replace(manifest, history=earlier), splits), files)


def _merged(manifests: Sequence[Manifest], names: Sequence[str]) -> Manifest:
    sources: list[Source] = []
    inputs: list[InputFile] = []
    for name, other in zip(names, manifests, strict=True):
        inputs += [dataclasses.replace(entry, source=entry.source + len(sources)) for entry in other.inputs]
        sources += [
            dataclasses.replace(s, name=name if len(other.sources) == 1 else s.name, stages=s.stages + other.stages)
            for s in other.sources
        ]
    sort = _merged_sort([other.sort for other in manifests])
    return dataclasses.replace(in_common(manifests, names), sort=sort, sources=tuple(sources), inputs=tuple(inputs))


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
                    pieces=split.pieces.replace(
                        source=_raised(split.pieces.source, sources), file=_raised(split.pieces.file, inputs)
                    )
                )
                for name, split in dataset.splits.items()
            }
        )
        sources, inputs = sources + len(dataset.manifest.sources), inputs + len(dataset.manifest.inputs)
    return found


def _raised(numbers: Ints, amount: int) -> Ints | int:
    return int(numbers[0]) + amount if large.is_uniform(numbers) else large.compute(lambda some: some + amount, numbers)


def _summary(mixed: Contents, datasets: Sequence[Contents], options: MixOptions, taken: Ints) -> Contents:
    train, sources = mixed.train, mixed.manifest.sources
    mixed = mixed.noting(
        f"{'blended' if options.weights else 'joined'} {words.counted(len(datasets), 'dataset')} into "
        f"{words.counted(len(train), 'example')} of {words.counted(total(taken), 'token')}"
    )
    if options.after:
        mixed = mixed.noting(f"{history.described(mixed.manifest)}: the least-trained tokens were taken first")
    shares = large.bincount(train.pieces.source, len(sources), blending.sizes_of(train.pieces, options.by))
    for source, share in zip(sources, shares.tolist(), strict=True):
        passes = f"{words.decimal(source.passes)} pass{'' if source.passes == 1 else 'es'}"
        portion = f"{words.percent(share, shares.sum())} of the {options.by.replace('-', ' ')}"
        mixed = mixed.noting(f"  {source.name}: {portion}, {passes}")
    for source in sources:
        if source.passes > MANY_PASSES:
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

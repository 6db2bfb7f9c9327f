"""`mix`: put datasets together and record their weights. The planner draws by those, once all cuts are made."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from varprep.base import words
from varprep.errors import UsageError
from varprep.model import mixture
from varprep.model.contents import Contents, Split
from varprep.model.history import with_files
from varprep.model.ledger import Count, Ledger
from varprep.model.manifest import TRAIN, VALIDATION, Manifest, Mixture, Portion, Sort
from varprep.model.sources import Renumbering, SourceList
from varprep.options.stages import MixOptions
from varprep.options.weights import Amount, passes_in
from varprep.plan.mixing import Amounts
from varprep.runtime.resources import Resources
from varprep.transforms.merging import in_common, join, merged_contents
from varprep.transforms.planner import continuing
from varprep.transforms.source_summary import leaked_examples, source_lines


def apply(datasets: Sequence[Contents], options: MixOptions, resources: Resources) -> Contents:
    mixed, inputs = together(datasets)
    mixed = continuing.add_history(mixed, options.after, resources)
    return _summary(with_mixture(mixed, inputs, options), datasets, options)


def together(datasets: Sequence[Contents]) -> tuple[Contents, list[Portion]]:
    """The datasets end to end, and for each one its name and how it divides among the sources."""
    names = [dataset.location or dataset.manifest.sources[0].name for dataset in datasets]
    common, known, earlier = in_common(datasets, names), SourceList(), SourceList()
    inputs, splits = [], {TRAIN: list[Split](), VALIDATION: list[Split]()}
    for name, dataset in zip(names, datasets, strict=True):
        own = dataset.manifest
        sources = [
            dataclasses.replace(s, name=name if len(own.sources) == 1 else s.name, stages=s.stages + own.stages)
            for s in own.sources
        ]
        are_known = list(map(known.has_records_of, sources))
        numbering = known.extend(own, sources)
        for split_name, split in dataset.splits.items():
            splits[split_name].append(numbering.split(split.replace(ledger=_counted_once(split.ledger, are_known))))
        inputs.append(_as_portion(dataset, known.sources[-1].name if len(sources) == 1 else name, numbering))
        earlier.merge_sources(own.earlier_sources)
    files = {path: data for dataset in datasets for path, data in dataset.attachments.items()}
    manifest = dataclasses.replace(
        common.manifest,
        sort=_merged_sort([dataset.manifest.sort for dataset in datasets]),
        sources=tuple(known.sources),
        inputs=tuple(known.inputs),
        history=continuing.unite_steps((steps for dataset in datasets for steps in dataset.manifest.history), files),
        earlier_sources=tuple(earlier.sources),
    )
    joined = {name: join(parts, manifest) for name, parts in splits.items() if parts}
    return with_files(merged_contents(datasets, common.replace(manifest=manifest), joined), files), inputs


def _counted_once(ledger: Ledger, are_known: Sequence[bool]) -> Ledger:
    """Records that another source has read already are not read again."""
    if not any(are_known):
        return ledger
    unread = {"records": 0, "skipped": {}, "extra_examples": 0, "read": Count()}
    own = [
        dataclasses.replace(each, listed_again=each.listed_again + each.read, **unread) if is_known else each  # type: ignore[arg-type]
        for each, is_known in zip(ledger.by_source(len(are_known)), are_known, strict=True)
    ]
    return Ledger.of_sources(dict(enumerate(own))) if all(are_known) else ledger.replace_sources(own)


def _as_portion(dataset: Contents, name: str, numbering: Renumbering) -> Portion:
    """A dataset that has weights of its own is a group, in which each source has what one of its epochs gives it."""
    manifest, numbers = dataset.manifest, numbering.sources.tolist()
    if not manifest.is_weighted:
        return Portion(name, sources=tuple(numbers))
    amounts, sizes = _one_epoch(dataset)
    each = zip(manifest.sources, amounts.tolist(), sizes.passes(amounts).tolist(), numbers, strict=True)
    return Portion(name, parts=tuple(Portion(s.name, amount, passes, (n,)) for s, amount, passes, n in each))


def _one_epoch(contents: Contents) -> tuple[Amounts, mixture.SourceSizes]:
    """What an epoch takes of each source, before any cut and without a history."""
    manifest, pieces = contents.manifest, contents.train.pieces
    assert manifest.mixture is not None
    sizes = mixture.SourceSizes.of(pieces, mixture.sizes_of(pieces, manifest.mixture.by), len(manifest.sources))
    lacking = [bool(ledger.unused.tokens) for ledger in contents.train.ledger.by_source(len(manifest.sources))]
    return mixture.epoch_amounts(manifest, sizes, lacking, first=False), sizes


def _merged_sort(sorts: Sequence[Sort | None]) -> Sort | None:
    """Each dataset keeps its order in the blend. Only a sort that all share is one of the whole."""
    if len(set(sorts)) == 1:
        return sorts[0]
    return Sort(f"{' and '.join(sorted({sort.by for sort in sorts if sort}))} within sources")


def with_mixture(
    contents: Contents, inputs: Sequence[Portion], options: MixOptions, *, by_phase: bool = False
) -> Contents:
    """With the mixture that the options ask for. A phase need not name the sources that it leaves out."""
    manifest, weights = contents.manifest, options.weights
    if isinstance(weights, Mapping):
        portions = tuple(_portions_of(weights, _PortionsByName(manifest, inputs)))
        _check_members(portions, manifest, must_be_all=not by_phase)
    elif weights:
        portions = _in_order(weights, inputs, manifest)
    else:
        portions = _as_they_are(inputs) if any(each.parts for each in inputs) else ()
    if portions and not any(portion.weight or portion.passes for portion in portions):
        raise UsageError("every weight is 0, which leaves nothing to train. Raise one.")
    if len(manifest.sources) == 1 and not options.tokens and not any(portion.passes for portion in portions):
        portions = ()  # a lone source has it all
    if not (portions or options.max_passes or manifest.history):
        return contents.with_manifest(mixture=None)
    tokens = int(options.tokens) if options.tokens else None
    after = tuple(steps.trained for steps in manifest.history)
    result = contents.with_manifest(
        mixture=Mixture(portions, options.by, tokens, options.max_passes, options.seed, after)
    )
    groups = [list(source.groups) for source in manifest.sources]
    for group in _groups(portions):
        for number in group.members:
            if group.name not in groups[number]:
                groups[number].append(group.name)
    sources = tuple(dataclasses.replace(s, groups=tuple(own)) for s, own in zip(manifest.sources, groups, strict=True))
    if portions:
        amounts, sizes = _one_epoch(result)
        each = zip(sources, sizes.passes(amounts).tolist(), strict=True)
        sources = tuple(dataclasses.replace(source, passes=passes, epochs=passes) for source, passes in each)
    return result.with_manifest(sources=sources)


def _in_order(weights: Sequence[Any], inputs: Sequence[Portion], manifest: Manifest) -> tuple[Portion, ...]:
    """A weight for each input, or else for each source."""
    for portions in (inputs, _sources(manifest)):
        if len(weights) == len(portions):
            return tuple(map(_with_amount, portions, weights))
    sources = f" with {len(manifest.sources)} sources" if len(manifest.sources) > len(inputs) else ""
    raise UsageError(f"--weights has {len(weights)} numbers for {len(inputs)} datasets{sources}. Give one for each.")


def _sources(manifest: Manifest) -> list[Portion]:
    return [Portion(source.name, sources=(number,)) for number, source in enumerate(manifest.sources)]


def _with_amount(portion: Portion, amount: Amount | None) -> Portion:
    passes = passes_in(amount)
    return dataclasses.replace(portion, weight=None if isinstance(amount, str) else amount, passes=passes)


def _as_they_are(inputs: Sequence[Portion]) -> tuple[Portion, ...]:
    """One pass over each input, which for a blend is one of its epochs."""
    each = (part for portion in inputs for part in portion.parts or [dataclasses.replace(portion, passes=1)])
    return tuple(dataclasses.replace(part, weight=None) for part in each)


class _PortionsByName:
    """The inputs and the sources by their names, and by those that earlier runs gave them.

    In a recipe's keys, a dash and an underscore are the same.
    """

    def __init__(self, manifest: Manifest, inputs: Sequence[Portion]) -> None:
        sources, earlier = _sources(manifest), SourceList.of(manifest.earlier_sources)
        numbers = earlier.merge_sources(manifest.sources)
        self._exact = {earlier.sources[number].name: source for number, source in zip(numbers, sources, strict=True)}
        self._exact |= {portion.name: portion for portion in (*inputs, *sources)}
        self._dashed = {name.replace("_", "-"): portion for name, portion in self._exact.items()}

    def __getitem__(self, name: str) -> Portion:
        if found := self._exact.get(name) or self._dashed.get(name.replace("_", "-")):
            return found
        raise UsageError(f"the weights name {name}, which is no input or source. {words.suggestion(name, self._exact)}")


def _portions_of(weights: Mapping[str, Any], names: _PortionsByName) -> Iterator[Portion]:
    for name, entry in weights.items():
        if isinstance(entry, Mapping):
            yield _with_amount(Portion(name, parts=tuple(_portions_of(entry["of"], names))), entry["weight"])
        else:
            yield _with_amount(names[name], entry)


def _check_members(portions: Sequence[Portion], manifest: Manifest, *, must_be_all: bool) -> None:
    members = sorted(number for portion in portions for number in portion.members)
    if twice := [number for number, following in itertools.pairwise(members) if number == following]:
        raise UsageError(
            f"the weights name {manifest.sources[twice[0]].name} twice, by itself or with others. Drop one."
        )
    missing = [manifest.sources[number].name for number in sorted({*range(len(manifest.sources))} - {*members})]
    if missing and must_be_all:
        raise UsageError(f"the weights leave out {words.some(missing)}. Give each a weight; 0 trains none of it.")


def _groups(portions: Sequence[Portion]) -> Iterator[Portion]:
    for portion in portions:
        if portion.parts or len(portion.sources) > 1:
            yield portion
        yield from _groups(portion.parts)


def _summary(mixed: Contents, datasets: Sequence[Contents], options: MixOptions) -> Contents:
    manifest, held = mixed.manifest, mixed.train.pieces.count()
    mixed = mixed.with_message(
        f"{'mixed' if manifest.is_weighted else 'joined'} {words.counted(len(datasets), 'dataset')}: "
        f"{words.counted(held.examples, 'example')} of {words.counted(held.tokens, 'token')}"
    )
    if manifest.history:
        mixed = mixed.with_message(
            f"{continuing.describe_history(manifest)}: the least-trained tokens will be taken first"
        )
    if manifest.is_weighted:
        amounts, passes = _one_epoch(mixed)[0], [source.passes for source in manifest.sources]
        mixed = mixed.with_message(*source_lines(manifest.sources, {options.by: amounts.tolist()}, passes, " an epoch"))
    else:
        counts = mixed.train.pieces.counts()
        tokens = [counts.get(number, Count()).tokens for number in range(len(manifest.sources))]
        mixed = mixed.with_message(*source_lines(manifest.sources, {"tokens": tokens}))
    kept = {name for dataset in datasets for name in dataset.manifest.kept_columns}
    if lost := sorted(kept - set(manifest.kept_columns)):
        mixed = mixed.with_warning(
            f"left out the columns that not every dataset keeps with one type: {', '.join(lost)}"
        )
    if leaked := leaked_examples(mixed):
        mixed = mixed.with_warning(
            f"{words.counted(leaked, 'validation example')} also in train. `varprep dedup` removes them from train."
        )
    return mixed

"""`diff`: how two datasets differ. docs/guides/checking.md describes each key."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from varprep.base import large
from varprep.base.arrays import Ints, ramps, run_sums, starts_of
from varprep.base.frozen import frozen
from varprep.base.hashes import of_columns, of_spans
from varprep.curate.scan import ScannedTokens, Scanner
from varprep.curate.sorted_arrays import is_among, is_new, sorted_unique
from varprep.curate.stored_examples import stored_examples
from varprep.curate.whole_examples import WholeExamples, identities
from varprep.errors import UsageError
from varprep.model.channels import TRAINED, WEIGHTS, Channel
from varprep.model.contents import Contents, RowSplit, Split
from varprep.model.manifest import Manifest, Stage
from varprep.options.declare import flag_name
from varprep.options.job import STANDARD_STREAM
from varprep.options.searching import DiffOptions
from varprep.options.stages import STAGES
from varprep.pipeline.dataset import DatasetLike, store_of
from varprep.store.card import command_line
from varprep.store.publish.output import read_only_resources

CHANGES = ("came", "went", "cut", "mask", "values")


def diff(dataset: DatasetLike, other: DatasetLike, **options: Any) -> dict[str, Any]:
    """Which examples came, went or changed from `dataset` to `other`, and which options differ.

    Takes the options of the command.
    """
    chosen, given = DiffOptions.from_keywords(options), [dataset, other]
    if given == [STANDARD_STREAM] * 2:
        raise UsageError("standard input can be read only once. Write one of the datasets to a folder.")
    with read_only_resources(chosen.job) as resources:
        both = [store_of(each, resources).load(resources) for each in given]
        manifests = [each.manifest for each in both]
        # Rows that weigh by example keep a weight only to its last bit.
        roughly = any(each.rows and each.rows.loss_weights == "example" for each in manifests)
        splits, reordered = {}, []
        for name in {**both[0].splits, **both[1].splits}:
            tables = [_table(each, name, Scanner(resources, f"{n} {name}"), roughly) for n, each in enumerate(both)]
            splits[name] = _compare_examples(tables[0], tables[1], manifests, chosen.limit)
            pair = [each.splits.get(name) for each in both]
            reordered.append(place := _first_difference(_stored_digests, *pair))
            splits[name]["first_different_row"] = (
                place if chosen.ignore_options else _first_difference(_row_digests, *pair)
            )
    differing = list(_different_options(*(_settings(manifest, chosen) for manifest in manifests)))
    is_changed = any(split[change]["examples"] for split in splits.values() for change in CHANGES)
    same_vocabulary = manifests[0].tokenizer.digest == manifests[1].tokenizer.digest
    same_examples = same_vocabulary and not is_changed and all(place is None for place in reordered)
    same_rows = all(split["first_different_row"] is None for split in splits.values())
    return {
        "same": same_examples and same_rows and not differing,
        "same_examples": same_examples,
        "options": differing,
        "splits": splits,
    }


_COLUMNS = ("ids", "cut", "mask", "values", "line", "file")
_Table = dict[str, Ints]
"""Digests of each example's uncut ids, of what is left of them, of its mask and of its numbers; then its origin."""


def _table(contents: Contents, name: str, scanner: Scanner, roughly: bool) -> _Table:
    """A split's examples as columns to compare. Of several copies of an example, the most complete is taken."""
    if name not in contents.splits:
        return dict.fromkeys(_COLUMNS, np.zeros(0, np.uint64))
    stored = stored_examples(contents.splits[name], name, contents.manifest)
    parts = [_entries(part.examples, contents.manifest, scanner, roughly) for part in stored]
    table = {column: large.concatenate(part[column] for part in parts) for column in parts[0]}
    order = large.argsort(table["owner"], table["lacking"], table["cut"])
    chosen = large.compute(np.compress, is_new(large.take(table["owner"], order)), order)
    return {column: large.take(table[column], chosen) for column in _COLUMNS}


def _entries(examples: WholeExamples, manifest: Manifest, scanner: Scanner, roughly: bool) -> _Table:
    firsts, (masks, values) = examples.firsts, (large.zeros(len(examples), np.uint64) for _ in range(2))
    lacking = large.compute(np.subtract, firsts.full_length, examples.lengths)
    if not (kind := manifest.example_kind).has_token_loss:
        masks = large.compute(lambda some: of_columns(kind.structure_hashes(some), some.trained), firsts)
    elif manifest.has_mask:
        masked = large.where(lambda some: some.trained < some.length - 1, firsts)
        large.put(masks, masked, scanner.each("masks", _Digest(TRAINED), np.uint64, examples, masked))
    for channel in manifest.extra_channels:
        digest, everything = _Digest(channel, roughly), large.arange(len(examples))
        values += scanner.each(channel.name, digest, np.uint64, examples, everything)
    cut = large.compute(
        lambda some, lost: (
            of_columns(lost, np.where(some.plain, some.last_span()[0].astype(np.uint64), some.cut_hashes()))
            * (lost != 0)
        ),
        firsts,
        lacking,
    )
    table = dict(zip(_COLUMNS, (firsts.hash, cut, masks, values, firsts.line, firsts.file), strict=True))
    return table | {"owner": large.compute(identities, firsts), "lacking": lacking}


@frozen
class _Digest:
    """A digest of one channel of each example."""

    channel: Channel
    roughly: bool = False

    def __call__(self, batch: ScannedTokens) -> Ints:
        values = batch.tokens.values(self.channel).copy()
        if self.channel == TRAINED:
            values[starts_of(batch.lengths)] = False  # a first token is never trained, and rows don't say if it was
        if self.channel == WEIGHTS:
            return self._of_weights(values, batch)
        lengths = batch.lengths * (self.channel.size or 1)
        return of_spans(np.ascontiguousarray(values).reshape(-1), starts_of(lengths), lengths)

    def _of_weights(self, weights: Ints, batch: ScannedTokens) -> Ints:
        """A digest of where the weight of trained tokens changes, from 1 at first. Rows keep no other weights."""
        counted = (weights > 0) & batch.tokens.values(TRAINED)
        counted[starts_of(batch.lengths)] = False
        owners = np.repeat(np.arange(len(batch.lengths)), batch.lengths)[counted]
        weights = weights[counted].astype(np.float16 if self.roughly else np.float32).astype(np.float32)
        changes = weights != np.where(is_new(owners), 1, np.roll(weights, 1))
        digests = of_columns(ramps(batch.lengths)[counted][changes], weights[changes].view(np.uint32)).view(np.int64)
        return run_sums(digests, np.bincount(owners[changes], minlength=len(batch.lengths))).view(np.uint64)


def _compare_examples(before: _Table, after: _Table, manifests: Sequence[Manifest], limit: int) -> dict[str, Any]:
    """Examples are paired off by as much as they agree on. The first thing that a pair differs in names its change."""
    left, right, changed = large.arange(len(before["ids"])), large.arange(len(after["ids"])), {}
    for count in range(len(_COLUMNS) - 1, 0, -1):
        ours, theirs = (
            _occurrence_digests(before, left, _COLUMNS[:count]),
            _occurrence_digests(after, right, _COLUMNS[:count]),
        )
        (paired, right), (_, left) = _partition(right, theirs, ours), _partition(left, ours, theirs)
        changed[_COLUMNS[count]] = _list_origins(after, paired, manifests[1], limit)
    changed |= {
        "came": _list_origins(after, right, manifests[1], limit),
        "went": _list_origins(before, left, manifests[0], limit),
    }
    return {change: changed[change] for change in CHANGES}


def _occurrence_digests(table: _Table, chosen: Ints, columns: Sequence[str]) -> Ints:
    """For the chosen examples, a digest of these columns and of how many earlier ones have the same."""
    digests = large.compute(lambda some: of_columns(*(table[column][some] for column in columns)), chosen)
    order = large.argsort(digests) if len(chosen) else chosen
    ordered, places = large.take(digests, order), large.arange(len(order))
    large.put(digests, order, large.compute(lambda d, n: of_columns(d, n - ordered.searchsorted(d)), ordered, places))
    return digests


def _partition(chosen: Ints, digests: Ints, others: Ints) -> tuple[Ints, Ints]:
    """The chosen examples whose digests are among `others`, and the rest."""
    ordered = sorted_unique(large.copy(others))
    found = large.compute(lambda some: is_among(some, ordered), digests)
    return large.compute(np.compress, found, chosen), large.compute(lambda mask, some: some[~mask], found, chosen)


def _list_origins(table: _Table, chosen: Ints, manifest: Manifest, limit: int) -> dict[str, Any]:
    places = zip(table["file"][chosen[:limit]].tolist(), table["line"][chosen[:limit]].tolist(), strict=True)
    return {"examples": len(chosen), "first": [{"file": manifest.inputs[f].name, "line": line} for f, line in places]}


def _first_difference(digests_of: Callable[[Split], Ints], one: Split | None, other: Split | None) -> int | None:
    if one is None or other is None:
        return 0
    ours, theirs = digests_of(one), digests_of(other)
    count = min(len(ours), len(theirs))
    differs = large.compute(np.not_equal, ours[:count], theirs[:count])
    return int(differs.argmax()) if differs.any() else None if len(ours) == len(theirs) else count


def _piece_digests(split: Split) -> Ints:
    """Masks don't count."""
    return large.compute(lambda some: of_columns(some.hash, some.cut_hashes()), split.pieces)


def _stored_digests(split: Split) -> Ints:
    """Of the pieces one after another, wherever the rows end."""
    return split.stored(_piece_digests(split))


def _row_digests(split: Split) -> Ints:
    """Of each row's pieces and width."""
    digests = _piece_digests(split)
    if not isinstance(split, RowSplit):
        return digests
    sums = large.concatenate(
        run_sums(of_columns(digests[rows.order], ramps(rows.counts)).view(np.int64), rows.counts)
        for rows in split.rows.chunks()
    )
    return large.compute(of_columns, sums, split.cells)


def _settings(manifest: Manifest, chosen: DiffOptions) -> dict[str, Any]:
    """The stages by their names, and digests of what the tokenizer's name may hide."""
    settings: dict[str, Any] = {"vocabulary": manifest.tokenizer.digest}
    if chosen.ignore_options:
        return settings
    for number, source in enumerate(manifest.sources, 1):
        prefix = f"source {number}: " if len(manifest.sources) > 1 else ""
        settings |= {f"{prefix}chat template": source.encoder.get("template")} | dict(_of_stages(source.stages, prefix))
    return settings | dict(_of_stages(manifest.stages, ""))


def _of_stages(stages: Sequence[Stage], prefix: str) -> Iterator[tuple[str, Any]]:
    seen = Counter[str]()
    for stage in stages:
        seen[stage.name] += 1
        name = f"{prefix}{stage.name}"
        if seen[stage.name] > 1:
            name += f" #{seen[stage.name]}"
        yield name, stage


def _different_options(before: dict[str, Any], after: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for name in before | after:
        a, b = before.get(name), after.get(name)
        if isinstance(a, Stage) and isinstance(b, Stage):
            # An option that a release didn't have is missing from its datasets.
            defaults = {f.name: f.default or None for f in dataclasses.fields(STAGES[a.name])}
            for key in sorted({*a.options, *b.options} - {"rejects"}):
                values = [stage.options.get(key, defaults.get(key)) for stage in (a, b)]
                if values[0] != values[1] and any(values):
                    yield {"option": f"{name} {flag_name(key)}", "a": values[0], "b": values[1]}
        elif a != b:
            a, b = (command_line(value) if isinstance(value, Stage) else value for value in (a, b))
            yield {"option": name, "a": a, "b": b}

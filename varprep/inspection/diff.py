"""`diff`: how two datasets differ. docs/curating.md describes each key."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from varprep.base.arrays import Ints, ramps, run_sums, starts_of
from varprep.curate.exact import hash_spans
from varprep.curate.examples import Examples, first_of_run, identities, is_new
from varprep.curate.scan import Batch, Scanner
from varprep.curate.stored import stored_examples
from varprep.data.channels import TRAINED, WEIGHTS, Channel
from varprep.data.contents import Contents, Split
from varprep.data.manifest import Manifest, Stage
from varprep.dataset import DatasetLike, resolve
from varprep.errors import UsageError
from varprep.formats.card import command_line
from varprep.formats.load import load
from varprep.inspection.verify.hashes import of_columns
from varprep.options.declare import flag_name
from varprep.options.job import STANDARD_STREAM
from varprep.options.searching import DiffOptions
from varprep.options.stages import STAGES
from varprep.publish.output import inspecting

CHANGES = ("came", "went", "cut", "mask", "values")


def diff(dataset: DatasetLike, other: DatasetLike, **options: Any) -> dict[str, Any]:
    """Which examples came, went or changed from `dataset` to `other`, and which options differ.

    Takes the options of the command.
    """
    chosen, given = DiffOptions.from_keywords(options), [resolve(dataset), resolve(other)]
    if given == [STANDARD_STREAM] * 2:
        raise UsageError("standard input can be read only once. Write one of the datasets to a folder.")
    with inspecting(chosen.job) as resources:
        both = [load(held, resources) if isinstance(held, str) else held for held in given]
        # Rows that weigh by example keep a weight only to its last bit.
        roughly = any(each.manifest.rows and each.manifest.rows.loss_weights == "example" for each in both)
        splits = {}
        for name in {**both[0].splits, **both[1].splits}:
            tables = [_table(each, name, Scanner(resources, f"{n} {name}"), roughly) for n, each in enumerate(both)]
            splits[name] = _compared(tables[0], tables[1], [each.manifest for each in both], chosen.limit)
            splits[name]["first_different_row"] = _first_different_row(*(each.splits.get(name) for each in both))
    differing = list(_different_options(*(_settings(each.manifest) for each in both)))
    changed = [s["first_different_row"] is not None or any(s[c]["examples"] for c in CHANGES) for s in splits.values()]
    return {"same": not differing and not any(changed), "options": differing, "splits": splits}


_TABLE = np.dtype([(name, "u8") for name in ("ids", "cut", "mask", "values", "line")] + [("file", "i4")])
"""Each example's origin, and digests of its uncut ids, of what is left of them, of its mask and of its numbers."""


def _table(contents: Contents, name: str, scanner: Scanner, roughly: bool) -> Ints:
    """An entry for each example of a split. Of several copies, it describes the fullest."""
    if name not in contents.splits:
        return np.zeros(0, _TABLE)
    parts = [stored.examples for stored in stored_examples(contents.splits[name], name, contents.manifest)]
    table = np.concatenate([_entries(examples, contents.manifest, scanner, roughly) for examples in parts])
    owners = np.concatenate([identities(examples.firsts) for examples in parts])
    order = np.lexsort((table["cut"], -np.concatenate([examples.lengths for examples in parts]), owners))
    return np.asarray(table[order[is_new(owners[order])]])


def _entries(examples: Examples, manifest: Manifest, scanner: Scanner, roughly: bool) -> Ints:
    firsts, table = examples.firsts, np.zeros(len(examples), _TABLE)
    table["ids"], table["file"], table["line"] = firsts.hash, firsts.file, firsts.line
    table["cut"] = of_columns(examples.lengths, firsts.offset, firsts.tail) * (examples.lengths != firsts.full_length)
    if manifest.is_preference:
        table["mask"] = of_columns(firsts.prompt, firsts.tail, firsts.label)
    elif manifest.has_mask:
        masked = np.flatnonzero(firsts.trained < firsts.length - 1)
        table["mask"][masked] = scanner.each("masks", _Digest(TRAINED), np.uint64, examples, masked)
    for channel in manifest.extra_channels:
        digest, everything = _Digest(channel, roughly), np.arange(len(examples))
        table["values"] += scanner.each(channel.name, digest, np.uint64, examples, everything)
    return table


@dataclass(frozen=True)
class _Digest:
    """A digest of one channel of each example."""

    channel: Channel
    roughly: bool = False

    def __call__(self, batch: Batch) -> Ints:
        values = batch.tokens.values(self.channel).copy()
        if self.channel == TRAINED:
            values[starts_of(batch.lengths)] = False  # a first token is never trained, and rows don't say if it was
        if self.channel == WEIGHTS:
            return self._of_weights(values, batch)
        return hash_spans(values.reshape(-1), batch.lengths * (self.channel.size or 1))

    def _of_weights(self, weights: Ints, batch: Batch) -> Ints:
        """A digest of where the weight of trained tokens changes, from 1 at first. Rows keep no other weights."""
        counted = (weights > 0) & batch.tokens.values(TRAINED)
        counted[starts_of(batch.lengths)] = False
        owners = np.repeat(np.arange(len(batch.lengths)), batch.lengths)[counted]
        weights = weights[counted].astype(np.float16 if self.roughly else np.float32).astype(np.float32)
        changes = weights != np.where(is_new(owners), 1, np.roll(weights, 1))
        digests = of_columns(ramps(batch.lengths)[counted][changes], weights[changes].view(np.uint32)).view(np.int64)
        return run_sums(digests, np.bincount(owners[changes], minlength=len(batch.lengths))).view(np.uint64)


def _compared(before: Ints, after: Ints, manifests: Sequence[Manifest], limit: int) -> dict[str, Any]:
    """Examples are paired off by as much as they agree on. The first thing that a pair differs in names its change."""
    left, right, changed = np.arange(len(before)), np.arange(len(after)), {}
    keys = ["ids", "cut", "mask", "values", "line"]
    for dropped in ("", "line", "values", "mask", "cut"):
        keys = [key for key in keys if key != dropped]
        ours, theirs = (_numbered(table[rest], keys) for table, rest in ((before, left), (after, right)))
        _, paired_left, paired_right = np.intersect1d(ours, theirs, assume_unique=True, return_indices=True)
        changed[dropped] = after[np.sort(right[paired_right])], manifests[1]
        left, right = np.delete(left, paired_left), np.delete(right, paired_right)
    changed |= {"came": (after[right], manifests[1]), "went": (before[left], manifests[0])}
    return {change: _listed(*changed[change], limit) for change in CHANGES}


def _numbered(table: Ints, keys: Sequence[str]) -> Ints:
    """A digest of these columns, and of how many earlier entries have the same."""
    digests = of_columns(*(table[key] for key in keys))
    order, places = np.argsort(digests, kind="stable"), np.arange(len(table))
    digests[order] = of_columns(digests[order], places - first_of_run(places, is_new(digests[order])))
    return digests


def _listed(table: Ints, manifest: Manifest, limit: int) -> dict[str, Any]:
    places = table[["file", "line"]][:limit].tolist()
    return {"examples": len(table), "first": [{"file": manifest.inputs[f].name, "line": line} for f, line in places]}


def _first_different_row(one: Split | None, other: Split | None) -> int | None:
    """The first row, or example, that holds other pieces or has another width. Masks don't count."""
    if one is None or other is None:
        return 0
    ours, theirs, count = _row_digests(one), _row_digests(other), min(len(one), len(other))
    differs = np.append(ours[:count] != theirs[:count], len(one) != len(other))
    return int(differs.argmax()) if differs.any() else None


def _row_digests(split: Split) -> Ints:
    pieces = split.pieces
    digests = split.stored(of_columns(pieces.hash, pieces.offset, pieces.length, pieces.tail))
    if split.rows is None:
        return digests
    placed = of_columns(digests, ramps(split.rows.counts)).view(np.int64)
    return of_columns(run_sums(placed, split.rows.counts), split.cells)


def _settings(manifest: Manifest) -> dict[str, Any]:
    """The stages by their names, and digests of what the tokenizer's name may hide."""
    settings: dict[str, Any] = {"vocabulary": manifest.tokenizer.digest}
    for number, source in enumerate(manifest.sources, 1):
        prefix = f"source {number}: " * (len(manifest.sources) > 1)
        settings |= {f"{prefix}chat template": source.encoder.get("template")} | dict(_of_stages(source.stages, prefix))
    return settings | dict(_of_stages(manifest.stages, ""))


def _of_stages(stages: Sequence[Stage], prefix: str) -> Iterator[tuple[str, Any]]:
    seen = Counter[str]()
    for stage in stages:
        seen[stage.name] += 1
        name = f"{prefix}{stage.name}" + f" #{seen[stage.name]}" * (seen[stage.name] > 1)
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

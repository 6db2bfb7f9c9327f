"""A dataset's figures as plain JSON values. docs/inspecting.md describes each key."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from varprep.base.arrays import starts_of, total
from varprep.data.contents import Contents, Split
from varprep.data.manifest import TRAIN, Manifest, Phase
from varprep.data.passes import passes_of
from varprep.data.steps import step_edges
from varprep.dataset import DatasetLike
from varprep.errors import UsageError
from varprep.formats.targets import TARGETS, carried, trainer_settings
from varprep.inspection import usage
from varprep.inspection.lengths import Lengths, identities
from varprep.inspection.opened import Opened, opening
from varprep.inspection.tables import Figures
from varprep.inspection.widths import likely_widths, outcomes
from varprep.options.function import public
from varprep.options.stats import StatsOptions

_BINS = 18
_RUN = ("steps", "epochs", "order")
_STEP = ("batch_size", "world_size", "grad_accum")


def _stats(dataset: DatasetLike, options: StatsOptions) -> Figures:
    with opening(dataset) as opened:
        if options.widths and opened.manifest.rows:
            raise UsageError("--widths is for examples, and these are rows. Give it what `pack` or `pad` was given.")
        return figures_of(opened, sorted({int(width) for width in options.widths}))


stats = public("stats", StatsOptions, _stats)


def figures_of(opened: Opened, widths: Sequence[int] = ()) -> Figures:
    manifest, train = opened.manifest, opened.plan.train
    shape, run = manifest.rows, manifest.run
    splits = {name: _split(name, opened) for name in manifest.splits}
    lengths = Lengths.of(train.stored(train.pieces.room))
    return {
        "kind": manifest.kind,
        "tokenizer": manifest.tokenizer.name,
        **{key: value for key, value in splits[TRAIN].items() if key != "ledger"},
        **{key: getattr(shape, key) if shape else None for key in ("seq_len", "target", "strategy", "lower_bound")},
        **{key: getattr(shape, key) if shape else None for key in ("align", "loss_weights")},
        "extra_columns": [{"name": c.name, "dtype": c.dtype, "size": c.size} for c in carried.columns(manifest)],
        "rows_above_bound": _above_bound(train, manifest),
        "buckets": _buckets(train, manifest),
        **{key: getattr(run, key) if run else None for key in _RUN},
        **{key: _if_alike([getattr(phase, key) for phase in manifest.phases]) for key in _STEP},
        "phases": [_phase(phase, train, manifest) for phase in manifest.phases] if run else None,
        "history": [{"name": steps.name, "start": steps.start, "stop": steps.stop} for steps in manifest.history],
        "balance": _balance(train, manifest),
        "sources": _sources(opened.plan, manifest),
        "splits": splits,
        "lengths": {
            **lengths.summary(),
            "histogram": [{"min": low, "max": high, "count": count} for low, high, count in lengths.bins(_BINS)],
        },
        "widths": None if shape else outcomes(opened, widths or likely_widths(lengths)),
        "trainer_settings": trainer_settings(manifest),
    }


def _if_alike(values: list[int]) -> int | None:
    return values[0] if len(set(values)) == 1 else None


def _phase(phase: Phase, train: Split, manifest: Manifest) -> Figures:
    assert train.rows is not None
    held = train.rows.order[train.entries(phase.rows.start, phase.rows.stop)]
    tokens = np.bincount(train.pieces.source[held], train.pieces.length[held], len(manifest.sources)).astype(np.int64)
    return {
        **{key: getattr(phase, key) for key in ("name", "first_step", "steps", "seq_len", *_STEP)},
        "tokens": total(tokens),
        "source_tokens": tokens.tolist(),
    }


def _split(name: str, opened: Opened) -> Figures:
    manifest, split = opened.manifest, opened.plan.splits[name]
    facts, ledger = manifest.splits[name], split.ledger
    cells = total(split.cells) * manifest.row_sides
    any_split = any(other.ledger.extra_pieces for other in manifest.splits.values())
    any_split |= bool(manifest.run and not manifest.run.has_equal_epochs)
    return {
        "examples": _examples(split) if any_split else ledger.kept.examples - ledger.unscheduled.examples,
        "pieces": facts.pieces,
        "rows": facts.rows if manifest.rows else None,
        "tokens": facts.tokens,
        "trained_tokens": facts.trained_tokens,
        "padding": facts.padding if manifest.rows else None,
        "fill": (cells - facts.padding) / cells if manifest.rows else None,
        "ledger": {
            **dataclasses.asdict(ledger),
            "kept": dataclasses.asdict(ledger.kept),
            "stored": dataclasses.asdict(ledger.stored),
        },
    }


def _examples(split: Split) -> int:
    keys = split.stored(identities(split.pieces))
    keys.sort()
    return 1 + int(np.count_nonzero(keys[1:] != keys[:-1]))


def _above_bound(train: Split, manifest: Manifest) -> int | None:
    """The bound is for one epoch, so a run is judged by its first."""
    is_partial = manifest.run and not (manifest.run.full_epochs and manifest.run.has_equal_epochs)
    if manifest.rows is None or manifest.rows.lower_bound is None or is_partial:
        return None
    return (len(train) if train.epochs is None else total(train.epochs == 0)) - manifest.rows.lower_bound


def _buckets(train: Split, manifest: Manifest) -> list[Figures] | None:
    if not (manifest.rows and manifest.rows.buckets and manifest.run):
        return None
    step_widths = train.cells[step_edges(manifest, len(train))[:-1]]
    return [{"width": width, "steps": total(step_widths == width)} for width in manifest.rows.buckets]


def _balance(train: Split, manifest: Manifest) -> Figures | None:
    if all(phase.world_size == 1 for phase in manifest.phases):
        return None
    ratios = usage.imbalance(train, manifest)
    return {"mean": float(ratios.mean()), "worst": float(ratios.max())}


def _sources(plan: Contents, manifest: Manifest) -> list[Figures]:
    train = plan.train
    trained = train.stored(train.pieces.trained)
    if manifest.rows and train.rows and TARGETS[manifest.rows.target].trains_on_padding:
        trained = train.stored(train.pieces.length)
        trained[starts_of(train.rows.counts)] -= 1  # such a trainer knows no boundaries but the row's
    by_source = np.bincount(train.stored(train.pieces.source), trained, len(manifest.sources)).tolist()
    return [
        {
            "name": source.name,
            "tokens": source.tokens,
            "trained_tokens": int(count),
            "epochs": float(source.epochs),
            "passes": passes.mean,
            "seen": passes.shares,
        }
        for source, count, passes in zip(manifest.sources, by_source, passes_of(plan), strict=True)
    ]

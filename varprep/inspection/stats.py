"""A dataset's figures as plain JSON values. docs/guides/checking.md describes each key."""

import dataclasses
from collections.abc import Sequence

from varprep.base.arrays import Ints, total
from varprep.errors import UsageError
from varprep.inspection.opened import Opened, open_for_inspection
from varprep.inspection.survey import Survey, survey
from varprep.inspection.tables import Figures
from varprep.inspection.widths import likely_widths, outcomes
from varprep.model.ledger import Ledger
from varprep.model.manifest import TRAIN, Manifest, Phase
from varprep.model.passes import passes_from
from varprep.options.function import public
from varprep.options.stats import StatsOptions
from varprep.pipeline.dataset import DatasetLike
from varprep.targets import trainer_settings
from varprep.targets.extra_columns import extra_columns
from varprep.transforms.source_summary import worst_losses

_BINS = 18
_RUN = ("steps", "epochs", "order")
_STEP = ("batch_size", "world_size", "grad_accum")


def _stats(dataset: DatasetLike, options: StatsOptions) -> Figures:
    with open_for_inspection(dataset) as opened:
        if options.widths and opened.manifest.rows:
            raise UsageError("--widths is for examples, and these are rows. Give it what `pack` or `pad` was given.")
        return figures_of(opened, survey(opened, TRAIN), sorted({int(width) for width in options.widths}))


stats = public("stats", StatsOptions, _stats)


def figures_of(opened: Opened, train: Survey, widths: Sequence[int] = ()) -> Figures:
    manifest, lengths = opened.manifest, train.lengths
    shape, run, sources = manifest.rows, manifest.run, _sources(opened, train)
    splits = {
        name: _split(name, train if name == TRAIN else survey(opened, name), manifest) for name in manifest.splits
    }
    return {
        "kind": manifest.kind,
        "tokenizer": manifest.tokenizer.name,
        **{key: value for key, value in splits[TRAIN].items() if key != "ledger"},
        **{key: getattr(shape, key) if shape else None for key in ("seq_len", "target", "strategy", "lower_bound")},
        **{key: getattr(shape, key) if shape else None for key in ("align", "loss_weights")},
        "extra_columns": [{"name": c.name, "dtype": c.dtype, "size": c.size} for c in extra_columns(manifest)],
        "shared_tokens": train.shared_tokens if manifest.has_trees else None,
        "rows_above_bound": _above_bound(train, manifest),
        "buckets": _buckets(train, manifest),
        **{key: getattr(run, key) if run else None for key in _RUN},
        **{key: _if_alike([getattr(phase, key) for phase in manifest.phases]) for key in _STEP},
        "phases": list(map(_phase, manifest.phases, train.phase_tokens)) if run else None,
        "history": [
            {key: getattr(steps, key) for key in ("name", "start", "stop", "skipped")} for steps in manifest.history
        ],
        "balance": _balance(train),
        "sources": sources,
        "groups": _groups(sources),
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


def _phase(phase: Phase, tokens: Ints) -> Figures:
    lost = {draw.source: draw.ledger.lost_share for draw in phase.selection.draws} if phase.selection else {}
    return {
        **{key: getattr(phase, key) for key in ("name", "first_step", "steps", "seq_len", *_STEP)},
        "tokens": total(tokens),
        "source_tokens": tokens.tolist(),
        "source_lost": [lost.get(source) for source in range(len(tokens))],
    }


def _split(name: str, split: Survey, manifest: Manifest) -> Figures:
    facts, cells = manifest.splits[name], split.cells * manifest.row_sides
    ledger = facts.ledger
    any_split = any(other.ledger.extra_pieces for other in manifest.splits.values())
    any_split |= manifest.is_weighted or bool(manifest.run and not manifest.run.has_equal_epochs)
    return {
        "examples": total(split.examples.counts) if any_split else ledger.kept.examples - ledger.unscheduled.examples,
        "pieces": facts.pieces,
        "rows": facts.rows if manifest.rows else None,
        "tokens": facts.tokens,
        "trained_tokens": facts.trained_tokens,
        "images": split.images if manifest.images else None,
        "distinct_images": len(split.image_ids) if manifest.images else None,
        "image_tokens": split.image_tokens if manifest.images else None,
        "padding": facts.padding if manifest.rows else None,
        "fill": (cells - facts.padding) / cells if manifest.rows else None,
        "ledger": _ledger(ledger),
    }


def _ledger(ledger: Ledger) -> Figures:
    sums = {name: dataclasses.asdict(getattr(ledger, name)) for name in ("removed", "lost", "kept", "stored")}
    return {name: value for name, value in dataclasses.asdict(ledger.flat()).items() if name != "sources"} | sums


def _above_bound(train: Survey, manifest: Manifest) -> int | None:
    """The bound is for one epoch, so a run is judged by its first."""
    is_partial = manifest.run and not (manifest.run.full_epochs and manifest.run.has_equal_epochs)
    if manifest.rows is None or manifest.rows.lower_bound is None or is_partial:
        return None
    return train.first_epoch_rows - manifest.rows.lower_bound


def _buckets(train: Survey, manifest: Manifest) -> list[Figures] | None:
    if not (manifest.rows and manifest.rows.buckets and manifest.run):
        return None
    return [{"width": width, "steps": train.step_widths[width]} for width in manifest.rows.buckets]


def _balance(train: Survey) -> Figures | None:
    ratios = train.imbalance
    return {"mean": float(ratios.mean()), "worst": float(ratios.max())} if len(ratios) else None


def _sources(opened: Opened, train: Survey) -> list[Figures]:
    manifest = opened.manifest
    seen = passes_from(manifest, lambda: opened.plan)
    losses = worst_losses(manifest, manifest.splits[TRAIN].ledger)
    ledgers = manifest.splits[TRAIN].ledger.by_source(len(manifest.sources))
    return [
        {
            "name": source.name,
            "tokens": source.tokens,
            "trained_tokens": int(count),
            "epochs": float(source.epochs),
            "passes": passes.mean,
            "seen": passes.shares,
            "groups": list(source.groups),
            "lost": worst.lost_share,
            "ledger": _ledger(ledger),
        }
        for source, count, passes, ledger, (_, worst) in zip(
            manifest.sources, train.source_trained, seen, ledgers, losses, strict=True
        )
    ]


def _groups(sources: list[Figures]) -> list[Figures]:
    names = dict.fromkeys(group for source in sources for group in source["groups"])
    members = {name: [source for source in sources if name in source["groups"]] for name in names}
    return [
        {"name": name, "sources": [source["name"] for source in own]}
        | {key: sum(source[key] for source in own) for key in ("tokens", "trained_tokens")}
        for name, own in members.items()
    ]

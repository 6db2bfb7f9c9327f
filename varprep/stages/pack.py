"""`pack`: put several examples in each row."""

import dataclasses

from varprep.base import digests, words
from varprep.errors import UsageError
from varprep.model.contents import Contents
from varprep.model.manifest import LENGTH, TRAIN, Manifest, RowShape
from varprep.options.stages import PackOptions
from varprep.plan.packing import ORDERED_REACH
from varprep.runtime.resources import Resources
from varprep.targets import TARGETS
from varprep.transforms import row_fitting
from varprep.transforms.packing import arrange_in_rows

_EXTRA_ROWS_TO_WARN = 0.1


def _shape(manifest: Manifest, options: PackOptions) -> RowShape:
    if reason := manifest.example_kind.why_not_packed:
        raise UsageError(f"{manifest.example_kind.noun} can't be packed, since {reason}. Use `varprep pad`.")
    needs_concat, has_curriculum = (
        TARGETS[options.target].trains_on_padding,
        manifest.sort and manifest.sort.by != LENGTH,
    )
    strategy = options.strategy or ("concat" if needs_concat else "ordered" if has_curriculum else "best")
    shape = row_fitting.shape(manifest, options, strategy, options.max_per_row, options.align, options.share_prefixes)
    if needs_concat and strategy != "concat":
        raise UsageError(
            f"{options.target} would train on the padding of --strategy {strategy}. Use --strategy concat."
        )
    if strategy == "concat" and not manifest.example_kind.may_be_plain:
        raise UsageError("--strategy concat would separate answers from their prompts. Use --strategy best or ordered.")
    if strategy == "concat" and (options.max_per_row or options.align > 1):
        flag = "--max-per-row" if options.max_per_row else "--align"
        raise UsageError(f"--strategy concat fills every row, whatever it takes. Drop {flag}, or use best.")
    if shape.width < (least := len(manifest.example_kind.sides) * shape.align):
        raise UsageError(f"--seq-len {shape.seq_len} has no room for both sides of a pair. Use at least {least}.")
    if shape.share_prefixes:
        _check_trees(manifest, shape)
    return shape


def _check_trees(manifest: Manifest, shape: RowShape) -> None:
    if not manifest.has_mask:
        raise UsageError(
            "--share-prefixes shares the tokens that an example doesn't train, and plain text trains them all. Drop it."
        )
    if manifest.images:
        raise UsageError("--share-prefixes compares ids, and those of two different images are alike. Drop it.")
    if shape.strategy == "concat":
        raise UsageError("--strategy concat cuts examples wherever a row ends, so it can't --share-prefixes. Drop one.")
    given = {
        "--max-per-row": shape.max_per_row,
        "--align": shape.align > 1,
        "--sequence-parallel": shape.sequence_parallel > 1,
    }
    if flag := next(filter(given.get, given), None):
        raise UsageError(f"--share-prefixes makes each row one tree, which has no place for {flag}. Drop one of them.")


def check(manifest: Manifest, options: PackOptions) -> None:
    _shape(manifest, options)


def apply(contents: Contents, options: PackOptions, resources: Resources) -> Contents:
    shape, sort = _shape(contents.manifest, options), contents.manifest.sort
    fitted, changes = row_fitting.fit(contents, options, shape)
    splits, bounds = {}, {}
    for name, split in fitted.splits.items():
        splits[name], change, bounds[name] = arrange_in_rows(split, fitted.manifest, options.seed, name)
        changes[name] += change
    if fitted.manifest.is_weighted:
        mixture = fitted.manifest.mixture
        assert mixture is not None
        seed = int(digests.of_values(mixture.seed, options.seed)[:15], 16) if options.seed else mixture.seed
        fitted = fitted.with_manifest(mixture=dataclasses.replace(mixture, seed=seed))

    excess = len(splits[TRAIN]) - bounds[TRAIN]
    quality = f"; no packing has fewer than {bounds[TRAIN]:,} rows" if excess else "; no packing has fewer rows"
    shape = dataclasses.replace(shape, lower_bound=None if fitted.manifest.is_weighted else bounds[TRAIN])
    done = row_fitting.finish(contents, fitted.replace(splits=splits), shape, changes, quality)
    if shape.strategy == "ordered":
        if excess > max(1, _EXTRA_ROWS_TO_WARN * bounds[TRAIN]):
            done = done.with_warning(
                f"keeping the order takes up to {words.percent(excess, bounds[TRAIN])} more rows. "
                "If it doesn't matter, pass --strategy best."
            )
        return done.with_message(f"kept the order: no example moved more than {words.counted(ORDERED_REACH, 'place')}")
    if shape.strategy == "best" and sort and sort.by == LENGTH:
        return done.with_message("kept the sort: rows are in the order of their longest piece")
    if shape.strategy == "best" and sort:
        undone = f"--strategy best undoes the sort by {sort.by}. Pass --strategy ordered to keep it."
        return done.with_manifest(sort=None).with_warning(undone)
    return done

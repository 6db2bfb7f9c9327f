"""The planner's two results, a run and a saved blend, with their accounts."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from varprep.base import large, words
from varprep.base.arrays import total
from varprep.model import history
from varprep.model.contents import Contents, RowContents, RunContents, Split
from varprep.model.distinct import counts_held
from varprep.model.ledger import Count
from varprep.model.manifest import TRAIN, Draw, PoolFile, RowsManifest, RunShape, Selection
from varprep.model.mixture import ONE_EXAMPLE, by_source
from varprep.model.prefixes import with_shared
from varprep.plan.mixing import Amounts
from varprep.plan.rows import Rows
from varprep.plan.steps import RunRequest
from varprep.runtime.resources import Resources
from varprep.transforms import row_fitting
from varprep.transforms.planner import repack_tasks
from varprep.transforms.planner.continuing import seed_after, with_earlier_numbers
from varprep.transforms.planner.drawer import in_rows
from varprep.transforms.planner.holding_out import with_validation_apart
from varprep.transforms.planner.pool import SIZE_COLUMNS, PiecePool
from varprep.transforms.planner.undoing import without_row_cuts
from varprep.transforms.planner.unweighted import plan_epochs
from varprep.transforms.planner.weighted import check_passes, draw_epochs, plan_weighted
from varprep.transforms.source_summary import sharing_lines, with_repeat_warnings


def planned_run(contents: Contents, request: RunRequest, resources: Resources) -> RunContents:
    """Every row of the run, in training order. `contents` is rows, of which those of a mixture are not drawn yet."""
    contents = with_validation_apart(with_earlier_numbers(contents))
    manifest, repack = contents.as_rows().manifest, functools.partial(repack_tasks.as_tasks, resources)
    amounts = taken = None
    if _is_drawn(contents, request, resources):
        if manifest.rows.strategy == "concat" and not manifest.is_weighted:
            contents = without_row_cuts(contents)
        given = contents.train.entry_pieces(slice(None))
        pool = PiecePool.by_source(contents.with_manifest(sort=None) if request.shuffle else contents, given, resources)
        run, drawn, epochs = plan_weighted(pool, manifest, request, repack)
        pieces, distinct, amounts = drawn.pieces, counts_held(given, drawn.pieces), drawn.amounts
        has_equal_epochs, taken = False, drawn.sizes
    else:
        contents = _with_places(contents.as_rows())
        pool = PiecePool(contents, contents.train.pieces, resources)
        seeded = dataclasses.replace(request, seed=seed_after(request.seed, manifest))
        run, pieces, distinct, has_equal_epochs = plan_epochs(pool, seeded, repack, resources)
        epochs = large.total(pieces.length.__getitem__, run.rows.order) / total(pool.pieces.length)

    widths = np.broadcast_to(np.int32(manifest.rows.width), len(run.rows)) if run.widths is None else run.widths
    train = with_shared(contents.train.replace(pieces=pieces).in_rows(run.rows, widths, run.epochs), manifest)
    stored, ledgers = train.stored_counts(), train.ledger.by_source(len(manifest.sources))
    ledgers = [each.as_run(stored.get(n, Count()), distinct.get(n, Count())) for n, each in enumerate(ledgers)]
    spans = history.spans_of(pool.pieces)
    sizes = by_source(pool.pieces, large.compute(np.subtract, spans.stop, spans.start), len(ledgers))
    draws = tuple(
        Draw(
            source=number,
            size=int(sizes[number]),
            share=None if amounts is None else float(amounts[number] / amounts.sum()),
            ledger=ledger,
            overlaps=number in pool.overlapping,
            examples=float(taken[number] / ONE_EXAMPLE) if taken is not None and pool.by == "examples" else None,
        )
        for number, ledger in enumerate(ledgers)
        if sizes[number]
    )
    shape_of_run = RunShape(
        steps=int(run.steps),
        epochs=epochs,
        full_epochs=int(run.full_epochs),
        batch_size=request.batch_size,
        world_size=request.world_size,
        grad_accum=request.grad_accum,
        order="shuffle" if request.shuffle else "keep",
        continued=bool(manifest.history) and not has_equal_epochs,
        selection=Selection(pool.by, draws, is_drawn=amounts is not None),
    )
    train = train.replace(ledger=train.ledger.replace_sources(ledgers))
    result = _with_train_and_passes(contents, train, pool, stored).as_rows().with_run(shape_of_run)
    check_passes(pool, _passes(result), request)
    return with_repeat_warnings(result).as_run().with_message(*run.notes).with_warning(*run.warnings)


def _is_drawn(contents: Contents, request: RunRequest, resources: Resources) -> bool:
    """Whether the run is drawn from queues. Otherwise it repeats the given rows."""
    manifest = contents.manifest
    if manifest.is_weighted:
        return True
    is_whole_epochs = request.epochs is not None and request.epochs == int(request.epochs)
    if is_whole_epochs or not request.shuffle or len(contents.train.pieces.counts()) < 2:
        return False
    # What is left of the sources' passes says nothing of the shares that a run of a given length should have.
    if manifest.history and request.epochs is None and manifest.rows and manifest.rows.strategy != "concat":
        return True
    # Random rows of an epoch would hold some examples twice, and others not at all.
    return bool(PiecePool(contents, contents.train.pieces, resources).overlapping)


def drawn_blend(contents: Contents, resources: Resources) -> Contents:
    """One epoch of a mixture, for whatever takes the dataset as it stands: a folder, an export or a reader."""
    if not contents.manifest.is_undrawn:
        return contents
    contents = with_validation_apart(with_earlier_numbers(contents))
    manifest, given = contents.manifest, contents.train
    pieces = given.entry_pieces(slice(None))
    pool = PiecePool.by_source(contents, pieces, resources)
    drawn = in_rows(draw_epochs(pool, None)[1], pool)
    train = Split(drawn.pieces, given.tokens, given.ledger)
    if isinstance(manifest, RowsManifest) and drawn.rows:
        train = with_shared(row_fitting.in_rows(train, drawn.rows, manifest.rows.width), manifest)
    stored, distinct, ledgers = train.stored_counts(), counts_held(pieces, drawn.pieces), []
    for number, ledger in enumerate(given.ledger.by_source(len(manifest.sources))):
        ledgers.append(ledger.as_blend(stored.get(number, Count()), distinct.get(number, Count())))
    train = train.replace(ledger=given.ledger.replace_sources(ledgers))
    result = _with_train_and_passes(contents, train, pool, stored)
    check_passes(pool, _passes(result), None)
    sources = tuple(dataclasses.replace(source, passes=source.epochs) for source in result.manifest.sources)
    size = words.counted(len(train), "row" if manifest.rows else "example")
    line = f"one epoch of the blend is {size} of {words.counted(total(train.pieces.length), 'token')}"
    return with_repeat_warnings(
        result.with_manifest(sources=sources).with_message(line, *sharing_lines(train, manifest))
    )


def _with_places(contents: RowContents) -> RowContents:
    """Each piece notes its place in the given rows, so that the run can be planned again from its first epoch.

    With a history they are put in that order too, so that their numbering decides nothing.
    """
    splits = dict(contents.splits)
    for name, split in splits.items():
        is_in_order = large.is_sorted(split.rows.order)
        if contents.manifest.history and not is_in_order:
            in_order = Rows(large.arange(len(split.pieces)), split.rows.ends)
            split, is_in_order = split.replace(pieces=split.pieces.take(split.rows.order), rows=in_order), True
        place, row = split.rows.order, large.repeat(large.arange(len(split)), split.rows.counts)
        if not is_in_order:
            place = large.zeros(len(split.pieces))
            large.put(place, split.rows.order, large.arange(len(place)))
            row = large.take(row, place)
        splits[name] = split.replace(pieces=split.pieces.replace(packed_row=row, packed_piece=place))
    return contents.replace(splits=splits)


def _with_train_and_passes(contents: Contents, train: Split, pool: PiecePool, stored: Mapping[int, Count]) -> Contents:
    """With this train split, each source's passes, and the list of the pool's pieces that were trained otherwise."""
    manifest, files = contents.manifest, dict[str, bytes]()
    passes = (pool.passes_before + pool.passes_added(train, stored)).tolist()
    sources = tuple(
        dataclasses.replace(
            source,
            epochs=stored.get(number, Count()).tokens / max(float(pool.sizes.tokens[number]), 1),
            passes_in_all=passes[number],
            overlaps=number in pool.overlapping,
        )
        for number, source in enumerate(manifest.sources)
    )
    pools: tuple[PoolFile, ...] = ()
    if pool.counts or pool.overlapping:
        is_listed = pool.is_shared(pool.pieces)
        if pool.counts:
            is_listed = large.compute(np.logical_or, is_listed, pool.counts.most)
        light, empty = pool.pieces.only("hash", "source", "example", *SIZE_COLUMNS), pool.empty_stretches
        listed = history.columns_of(light.filter(is_listed))
        if len(empty):
            more = history.columns_of(light.take(empty.key).replace(length=0)) | {
                "start": empty.start,
                "stop": empty.stop,
            }
            listed = {name: large.concatenate([column, more[name]]) for name, column in listed.items()}
        path = history.write(files, history.POOL, listed)
        pools = (PoolFile(path, tuple(range(len(sources))), tuple(steps.trained for steps in manifest.history)),)
    mixture = manifest.mixture and dataclasses.replace(manifest.mixture, is_drawn=True)
    result = contents.replace(splits={**contents.splits, TRAIN: train})
    if not manifest.has_windows and train.pieces.window_stop.any():  # it takes parts of chats
        result = result.with_manifest(has_windows=True)
    return history.with_files(result.with_manifest(sources=sources, pools=pools, mixture=mixture), files)


def _passes(result: Contents) -> Amounts:
    """The passes over each source that the result takes any of, with its history."""
    return np.array([source.passes_in_all if source.epochs else 0 for source in result.manifest.sources], float)

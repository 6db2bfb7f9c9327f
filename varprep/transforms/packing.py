"""Puts pieces that fit into rows, by the manifest's strategy."""

import itertools

import numpy as np

from varprep.base import large, words
from varprep.base.arrays import ends_of, starts_of, total
from varprep.errors import VarprepError
from varprep.model import row_costs
from varprep.model.contents import Split
from varprep.model.kinds.text import in_parts
from varprep.model.ledger import NO_TRAINED_TOKEN, Ledger, ledger_of_dropped
from varprep.model.manifest import LENGTH, TRAIN, Manifest, RowShape, RowsManifest
from varprep.model.pieces import Pieces
from varprep.model.prefixes import Prefixes, with_shared
from varprep.model.tokens import Tokens
from varprep.plan.packing import Packing, by_longest, pack_best, pack_ordered
from varprep.plan.rows import Rows
from varprep.plan.steps.tree_repacking import TreeFit
from varprep.plan.text_splitting import concatenate
from varprep.targets import TARGETS
from varprep.transforms import row_fitting


def arrange_in_rows(split: Split, manifest: Manifest, seed: int, name: str) -> tuple[Split, Ledger, int]:
    """Pieces that fit, in the manifest's rows if it has any, what that changed, and a lower bound on the rows.

    The train pieces of a mixture stand alone until they are drawn.
    """
    if not isinstance(manifest, RowsManifest):
        return split, Ledger(), 0
    shape = manifest.rows
    if not shape.packed or (name == TRAIN and manifest.is_weighted):
        singles = row_fitting.in_rows(split, Rows.singles(len(split.pieces)), shape.width)
        return with_shared(singles, manifest), Ledger(), len(split.pieces)
    groups = _by_source(split.pieces) if name != TRAIN and shape.source_ids else [split.pieces]
    pieces, packings, losses = zip(
        *(pack_pieces(group, split.tokens, manifest, seed, name) for group in groups), strict=True
    )
    change = Ledger.sum(list(losses))
    split = Split(Pieces.join(pieces), split.tokens, split.ledger + change)
    plan = _end_to_end([packing.rows for packing in packings])
    bound = sum(int(packing.bound) for packing in packings)
    return with_shared(row_fitting.in_rows(split, plan, shape.width), manifest), change, bound


def _by_source(pieces: Pieces) -> list[Pieces]:
    by_source, counts = pieces.sort(pieces.source), np.bincount(pieces.source)
    return [by_source[start:stop] for start, stop in itertools.pairwise([0, *ends_of(counts[counts > 0]).tolist()])]


def _end_to_end(plans: list[Rows]) -> Rows:
    """The rows of several tables of pieces, as rows of the joined table."""
    if len(plans) == 1:
        return plans[0]
    shifted = list(zip(plans, starts_of(np.array([len(plan.order) for plan in plans])), strict=True))
    order = large.concatenate([plan.order + first for plan, first in shifted])
    return Rows(order, large.concatenate([plan.ends + first for plan, first in shifted]))


def pack_pieces(
    pieces: Pieces, tokens: Tokens, manifest: RowsManifest, seed: int, name: str
) -> tuple[Pieces, Packing, Ledger]:
    """The pieces in rows. Only `concat` changes the pieces, and the ledger says how."""
    shape, sort = manifest.rows, manifest.sort
    if shape.strategy == "concat":
        return _concatenate_and_cut(pieces, shape, name)
    lengths = row_costs.required_width(pieces, manifest)
    if shape.share_prefixes:
        packing = _in_trees(Prefixes(pieces, tokens, manifest), shape, seed)
    elif shape.strategy == "ordered":
        packing = pack_ordered(lengths, shape.width, max_per_row=shape.max_per_row)
    else:
        packing = pack_best(lengths, shape.width, max_per_row=shape.max_per_row, seed=seed)
    if shape.strategy == "best" and sort and sort.by == LENGTH:
        packing = Packing(by_longest(packing.rows, pieces.longest_sequence, descending=sort.descending), packing.bound)
    return pieces, packing, Ledger()


def _in_trees(prefixes: Prefixes, shape: RowShape, seed: int) -> Packing:
    tree = prefixes.tree
    if shape.strategy == "ordered":
        plan = prefixes.rows_in_order(large.arange(len(tree.ranks)))
    else:
        plan = TreeFit(tree, total(tree.widths)).dealt(seed)
    return Packing(plan, -(-tree.tokens // shape.width))


def _concatenate_and_cut(pieces: Pieces, shape: RowShape, name: str) -> tuple[Pieces, Packing, Ledger]:
    full_only = TARGETS[shape.target].trains_on_padding
    parts, ends = concatenate(pieces.length, shape.width, may_end_early=not full_only)
    pieces, change = in_parts(pieces, parts)
    plan = Rows(pieces.indexes(), ends)
    column, least = (pieces.length, shape.width) if full_only else (pieces.trained, 1)
    usable = plan.sums(column) >= least
    if not usable.any():
        raise VarprepError(
            f"{name} has {words.counted(pieces.count().tokens, 'token')}, too few for one row of {shape.width:,} "
            "with no padding. Lower --seq-len, or add data."
        )
    if not usable.all():
        stays = plan.of_pieces(usable)
        change += ledger_of_dropped("last row not full" if full_only else NO_TRAINED_TOKEN, pieces.counts(~stays))
        pieces = pieces.filter(stays)
        plan = Rows(pieces.indexes(), np.cumsum(plan.counts[usable]))
    return pieces, Packing(plan, len(plan)), change

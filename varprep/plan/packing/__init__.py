"""Packing: which pieces share a row. Everything here works on lengths alone."""

from varprep.plan.packing.assign import assign_rows
from varprep.plan.packing.best import BestFit, pack_best
from varprep.plan.packing.ordered import ORDERED_REACH, pack_ordered
from varprep.plan.packing.packed_rows import Packing, by_longest

__all__ = ["ORDERED_REACH", "BestFit", "Packing", "assign_rows", "by_longest", "pack_best", "pack_ordered"]

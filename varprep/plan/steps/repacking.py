"""Repack the same pieces into the same number of rows, so that each shares a row with different pieces.

Tight rows have no room to take a piece, so they trade. Every row is shuffled and offers its head: its first piece, its
first two, and so on. Sorting all offers by their tokens brings together those that can be swapped.
"""

import math

import numpy as np

from varprep.base.arrays import Bools, Ints, ends_of, ramps, total
from varprep.base.frozen import frozen
from varprep.plan.key_sort import random_order, stable_order
from varprep.plan.rows import Rows

_FRESH_ENOUGH = 0.03
"""The share of the given rows' companions that may still be together, beyond those that meet by chance."""
_CROWDED_ROW, _THINNING_ROUNDS = 32, 2
"""Packers leave rows of many tiny pieces. So many rounds break them up, even where companions are fresh at once."""
_WORK, _ROUND_LIMITS = 1_000_000, (6, 32)
"""Where rows won't turn fresh, rounds × an epoch's pieces stops at `_WORK`, within these limits on the rounds."""
_OFFERS_PER_ROW = 3
_MATCHING_PASSES = 3


@frozen
class _Offers:
    """Each offer is the first `pieces` pieces of `row`, which hold `tokens`."""

    row: Ints
    pieces: Ints
    tokens: Ints


@frozen
class Repacker:
    """Repacks rows within `width` and `max_per_row`, and leaves each a piece longer than 1."""

    lengths: Ints
    width: int
    max_per_row: int | None
    epoch_pieces: int

    def repack_shared(self, rows: Rows, rng: np.random.Generator) -> Rows:
        """Repack one pool, but for the rows that one piece fills. In long texts, those are most of them."""
        counts, is_short = rows.counts.copy(), self.lengths[rows.order] < self.width
        is_shared = is_short[rows.ends - 1]
        chosen = np.flatnonzero(is_shared)
        if len(chosen) < 2:
            return rows
        moved = self.repack(Rows(rows.order[is_short], ends_of(counts[chosen])), 1, rng)
        counts[chosen] = moved.counts
        takes_short = np.repeat(is_shared, counts)
        order = np.empty_like(rows.order)
        order[takes_short], order[~takes_short] = moved.order, rows.order[~is_short]
        return Rows(order, ends_of(counts))

    def repack(self, rows: Rows, pools: int, rng: np.random.Generator) -> Rows:
        """`rows` is `pools` stretches of equally many rows. No piece leaves its stretch."""
        return self.repack_within(rows, np.arange(len(rows)) // (len(rows) // pools), 0, rng)

    def repack_within(self, rows: Rows, pool: Ints, reserved: Ints | int, rng: np.random.Generator) -> Rows:
        """`pool` numbers the rows' stretches from 0 up. The rows of one have equally many `reserved` positions."""
        pieces, sizes, counts = rows.order, self.lengths[rows.order].astype(np.int64), rows.counts
        origins = np.repeat(np.arange(len(rows)), counts)
        homes = origins.copy()

        # Equal lengths can always change places, and in large data that alone parts most companions.
        kinds = pool[homes] * (self.width + 1) + sizes
        homes[stable_order(kinds)] = homes[random_order(kinds, rng)]

        tolerance = _FRESH_ENOUGH + (int(pool[-1]) + 1) / len(rows)
        fewest = _THINNING_ROUNDS if counts.max() > _CROWDED_ROW else 0
        for done in range(np.clip(_WORK // self.epoch_pieces, *_ROUND_LIMITS)):
            if done >= fewest and _pairs_together(origins, homes) <= tolerance * _pairs(counts):
                break
            order = random_order(homes, rng)
            pieces, sizes, origins = pieces[order], sizes[order], origins[order]
            partners, given = self._trade(sizes, counts, pool, self.width - reserved, rng)
            owners = np.stack([partners, np.arange(len(rows))], axis=1)
            homes = np.repeat(owners.ravel(), np.stack([given, counts - given], axis=1).ravel())
            counts = counts - given + given[partners]
        return Rows(pieces[random_order(homes, rng)], ends_of(counts))

    def _trade(
        self, sizes: Ints, counts: Ints, pool: Ints, room: Ints | int, rng: np.random.Generator
    ) -> tuple[Ints, Ints]:
        """For each row, the row that it trades with (or itself), and how many of its first pieces it gives."""
        ends = ends_of(counts)
        starts = ends - counts
        before = _prefix_sums(sizes)
        slack = room - (before[ends] - before[starts])
        offers = self._offers(before, starts, counts, slack, pool, rng)

        # An offer takes in return up to its row's slack more than it gives, so it stands anywhere in that range.
        leeway = slack[offers.row]
        asked = offers.tokens + (rng.random(len(leeway), np.float32) * leeway).astype(np.int64)
        order = random_order(pool[offers.row] * (self.width + 1) + asked, rng)
        row, pieces, tokens = offers.row[order], offers.pieces[order], offers.tokens[order]

        fits = (row[:-1] != row[1:]) & _both_have_room(tokens, leeway[order])
        is_whole = pieces == counts[row]
        fits &= ~(is_whole[:-1] & is_whole[1:])
        if pool[-1]:
            fits &= np.diff(pool[row]) == 0
        if self.max_per_row is not None:
            fits &= _both_have_room(pieces, self.max_per_row - counts[row])
        if sizes.min() < 2:
            trained = _prefix_sums(sizes > 1)
            spare = trained[ends] - trained[starts] - 1
            fits &= _both_have_room(trained[starts[row]] - trained[starts[row] + pieces], spare[row])

        candidates = rng.permutation(np.flatnonzero(fits))
        deals = candidates[_disjoint(row[candidates], row[candidates + 1], len(counts))]
        partners, given = np.arange(len(counts)), np.zeros(len(counts), np.int64)
        for mine, theirs in ((deals, deals + 1), (deals + 1, deals)):
            partners[row[mine]], given[row[mine]] = row[theirs], pieces[mine]
        return partners, given

    def _offers(
        self, before: Ints, starts: Ints, counts: Ints, slack: Ints, pool: Ints, rng: np.random.Generator
    ) -> _Offers:
        """Every head that is worth offering, or of a crowded row enough of them for a few to find a match."""
        pool_rows = len(counts) // (int(pool[-1]) + 1)
        enough = max(_OFFERS_PER_ROW, math.ceil(2 * math.sqrt(self.width / pool_rows)))
        # A row that gives all it has gains nothing, unless it has room for more in return.
        heads = counts - (slack == 0)
        made = np.minimum(heads, enough)
        row = np.repeat(np.arange(len(counts)), made)
        # Evenly spaced from a random start, since other rows may have a match for only very short or long heads.
        phase = rng.integers(0, 1 << 30, len(counts)) * heads >> 30
        pieces = (ramps(made) * heads[row] + phase[row]) // made[row] + 1
        start = starts[row]
        return _Offers(row, pieces, before[start + pieces] - before[start])


def _pairs(counts: Ints) -> int:
    return total(counts * (counts - 1)) // 2


def _pairs_together(origins: Ints, homes: Ints) -> int:
    """How many pairs of pieces have both the same origin and the same home."""
    both = np.sort(origins << 32 | homes)
    return _pairs(np.diff(np.flatnonzero(both[1:] != both[:-1]), prepend=-1, append=len(both) - 1))


def _prefix_sums(values: Ints) -> Ints:
    """The sum of the values before each place, and of them all."""
    sums = np.zeros(len(values) + 1, np.int64)
    np.cumsum(values, out=sums[1:])
    return sums


def _both_have_room(amounts: Ints, room: Ints) -> Bools:
    """For each offer and the next: if they swap their amounts, neither grows by more than its room."""
    gain = np.diff(amounts)
    fits: Bools = (gain <= room[:-1]) & (-gain <= room[1:])
    return fits


def _disjoint(left: Ints, right: Ints, rows: int) -> Bools:
    """A choice of the pairs of rows in which no row comes twice. Later pairs go first."""
    chosen, is_busy = np.zeros(len(left), bool), np.zeros(rows, bool)
    open_pairs = np.arange(len(left))
    for _ in range(_MATCHING_PASSES):
        latest = np.full(rows, -1)
        np.maximum.at(latest, left, open_pairs)
        np.maximum.at(latest, right, open_pairs)
        wins = np.flatnonzero((latest[left] == open_pairs) & (latest[right] == open_pairs))
        chosen[open_pairs[wins]] = is_busy[left[wins]] = is_busy[right[wins]] = True
        free = np.flatnonzero(~(is_busy[left] | is_busy[right]))
        left, right, open_pairs = left[free], right[free], open_pairs[free]
    return chosen

"""A few decoded rows, shortened to fit a page."""

import dataclasses

import numpy as np

from varprep.base.arrays import Ints
from varprep.base.frozen import frozen
from varprep.inspection.opened import Opened
from varprep.inspection.report.drawing import even_edges
from varprep.inspection.shown_rows import ShownRow, ShownSequence, Stretch, shown_rows
from varprep.model.manifest import TRAIN

_SAMPLES = 4
_PIECES = 3
_STRETCHES = 24
_TREE_LINES = 24
_CHARACTERS = 1400
"""The most characters shown of one sequence. One trained or masked stretch gets at most half."""


@frozen
class Excerpt(Stretch):
    """`text`, then `omitted` characters, then `ending`."""

    omitted: int = 0
    ending: str = ""


def excerpts(opened: Opened, first_rows: dict[int, int]) -> list[ShownRow]:
    found = shown_rows(opened, TRAIN, _choose_varied_rows(opened.manifest.splits[TRAIN].rows, first_rows), _PIECES)
    return [
        dataclasses.replace(sample, sequences=list(map(_shorten, sample.sequences)), tree=_first_lines(sample.tree))
        for sample in found
    ]


def _first_lines(tree: list[str]) -> list[str]:
    more = len(tree) - _TREE_LINES
    return [*tree[:_TREE_LINES], f"and {more:,} more"] if more > 0 else tree


def _choose_varied_rows(rows: int, first_rows: dict[int, int]) -> Ints:
    """A row that begins with each of the largest sources, and then rows from all over the dataset."""
    firsts = [first_rows[color] for color in range(_SAMPLES) if color in first_rows]
    return np.sort(list(dict.fromkeys([*firsts, *even_edges(rows, _SAMPLES)[:-1].tolist()]))[:_SAMPLES])


def _shorten(sequence: ShownSequence) -> ShownSequence:
    stretches = sequence.stretches
    if len(stretches) > _STRETCHES:
        middle = stretches[_STRETCHES - 3 : -2]
        gap = Excerpt("gap", sum(each.tokens for each in middle), "", sum(len(each.text) for each in middle))
        stretches = [*stretches[: _STRETCHES - 3], gap, *stretches[-2:]]
    room = _CHARACTERS // max(sum(len(each.text) > _CHARACTERS // _STRETCHES for each in stretches), 2)
    return ShownSequence(sequence.facts, [_excerpt(stretch, room) for stretch in stretches])


def _excerpt(stretch: Stretch, room: int) -> Stretch:
    text, ending = stretch.text, room // 3
    if len(text) <= room + ending or stretch.image:
        return stretch
    return Excerpt(stretch.role, stretch.tokens, text[: room - ending], len(text) - room, text[-ending:])

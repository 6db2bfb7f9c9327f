"""A picture of some rows: their pieces, how much of each is trained, and their padding."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from varprep.base.arrays import Ints, starts_of
from varprep.inspection.report.drawing import LEFT, WHOLE_PAGE, Chart, Label, Shape, even_edges
from varprep.model import row_costs
from varprep.model.contents import Split
from varprep.model.manifest import TRAIN, Manifest, RowsManifest
from varprep.model.pieces import Pieces

_BARS = 32
_BAR_HEIGHT = 9
_BOXES = 150
"""The most boxes in a drawn row. A row with more pieces has them drawn in groups."""


def chosen_rows(manifest: Manifest) -> Ints:
    return even_edges(manifest.splits[TRAIN].rows, _BARS // manifest.row_sides)[:-1]


def picture(pictured: list[Split], manifest: RowsManifest, colors: Ints) -> Chart:
    """Draw some rows. `pictured` holds the rows of `chosen_rows`."""
    rows, sides, width = chosen_rows(manifest), manifest.row_sides, manifest.rows.width
    bars = len(rows) * sides
    chart, outlines = Chart(WHOLE_PAGE, 42 + bars * _BAR_HEIGHT), defaultdict(list)
    for index, (row, split) in enumerate(zip(rows.tolist(), pictured, strict=True)):
        for side, (lengths, trained, sources) in enumerate(_boxes(split.pieces, manifest)):
            high = 1 - (index * sides + side * 0.9) / bars
            low = high - 0.8 / bars
            if lengths.sum() < split.cells[0]:
                outlines["padding"].append(chart.box(lengths.sum() / width, split.cells[0] / width, low, high))
            for start, length, some, color in zip(starts_of(lengths), lengths, trained, colors[sources], strict=True):
                left, right = start / width, (start + length) / width
                outlines[f"s{color} faint"].append(chart.box(left, right, low, high, 1.5))
                # A piece's first token alone is too thin to draw, and would only widen the gap.
                first = right - some / width if length - some > 1 else left
                outlines[f"s{color}"].append(chart.box(first, right, low, high, 1.5))
        if index % 4 == 0:
            chart.labels.append(Label(LEFT - 7, chart.y(1 - (index * sides + 0.8) / bars), str(row), "end"))
    chart.shapes.extend(Shape(style, "".join(outline)) for style, outline in outlines.items())
    chart.across((tokens / width, f"{tokens:,}") for tokens in sorted({width * part // 4 for part in range(5)}))
    return chart


def _boxes(pieces: Pieces, manifest: Manifest) -> Iterator[tuple[Ints, Ints, Ints]]:
    """For each side of a row, the tokens, the trained tokens and the source of each box."""
    if manifest.row_sides > 1:
        for lengths in pieces.sequences.lengths.reshape(len(pieces), -1).T:
            yield lengths, lengths - pieces.prompt, pieces.source
    else:
        firsts, lengths = (
            even_edges(len(pieces), _BOXES)[:-1],
            row_costs.required_width(pieces, manifest) - pieces.shared,
        )
        yield np.add.reduceat(lengths, firsts), np.add.reduceat(pieces.trained, firsts), pieces.source[firsts]

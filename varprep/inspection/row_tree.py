"""A row that shares prefixes, drawn in characters: a line for each sequence, with positions from left to right.

────┬─────┬─━━━━━       The trained tokens are bold.
    │     └───━━━━━━
    └──━━━━━━━━━━━━━━━
"""

import numpy as np

from varprep.base.arrays import Bools, span_indexes
from varprep.model import row_costs
from varprep.model.pieces import Pieces

_COLUMNS = 48


def tree_lines(pieces: Pieces, trained: Bools, sides: tuple[str, ...]) -> list[str]:
    """`trained` has an entry for each token of the row's pieces."""
    tree = row_costs.tree_sequences(pieces)
    is_trained = trained[span_indexes(*pieces.sequences.spans(skipped=tree.shared))]
    scale, lines, firsts = min(_COLUMNS / int(tree.lengths.max()), 1), list[list[str]](), list[int]()
    for shared, own, start, parent in zip(tree.shared, tree.own, tree.starts, tree.parents, strict=True):
        line = []
        if shared:
            fork = max(int((shared - 1) * scale), firsts[parent])
            lines[parent][fork] = "┬"
            for between in lines[parent + 1 :]:
                between[fork] = "├" if between[fork] in "└├" else "│"
            line = [" "] * fork + ["└"]
        firsts.append(len(line))
        parts = np.array_split(is_trained[start : start + own], max(int((shared + own) * scale) - len(line), 1))
        lines.append(line + ["━" if part.any() else "─" for part in parts])
    names = [f"piece {piece + 1} {side}".strip() for piece in range(len(pieces)) for side in sides]
    width = max(map(len, lines))
    return [
        f"{''.join(line):{width}}  {name}: {f'{shared:,} shared + ' if shared else ''}{own:,}"
        for line, name, shared, own in zip(lines, names, tree.shared.tolist(), tree.own.tolist(), strict=True)
    ]

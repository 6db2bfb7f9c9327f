"""The shares that the sources of a blend have, and the warning when a later stage moves them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from varprep.base import large, words
from varprep.data.contents import Contents
from varprep.stages.blending import sizes_of

_NOTABLE_MOVE = 0.01


def shares_of(contents: Contents, by: str) -> NDArray[np.float64]:
    """Each source's share of the train split. The pieces of one example count as one."""
    train, sources = contents.train, len(contents.manifest.sources)
    sizes, held = sizes_of(train.pieces, by), np.zeros(sources)
    if by == "examples" and train.ledger.extra_pieces:
        copy_of, pieces = large.numbered(train.pieces.source, train.pieces.example, train.pieces.copy)
        sizes = large.compute(lambda some: 1 / pieces[some], copy_of)
    for source, size in large.each(train.stored(train.pieces.source), train.stored(sizes)):
        held += np.bincount(source, size, sources)
    shares: NDArray[np.float64] = held / held.sum()
    return shares


def warning_of_moves(given: Sequence[Contents], result: Contents) -> Contents:
    """`result`, with a warning if its last stage has moved a share that `mix --weights` had set."""
    *earlier, last = result.manifest.stages
    mix = next((stage for stage in earlier if stage.name == "mix" and stage.options["weights"]), None)
    if mix is None or len(given) > 1:
        return result
    by = mix.options["by"]
    before, after = shares_of(given[0], by), shares_of(result, by)
    moved = int(np.abs(after - before).argmax())
    if abs(after[moved] - before[moved]) <= _NOTABLE_MOVE:
        return result
    name = result.manifest.sources[moved].name
    return result.warning(
        f"`{last.name}` moves the share of {name} from {words.percent(before[moved], 1)} "
        f"to {words.percent(after[moved], 1)} of the {by.replace('-', ' ')}. {_remedy(result)}"
    )


def _remedy(result: Contents) -> str:
    last, shape = result.manifest.stages[-1], result.manifest.rows
    if last.name == "repeat-epochs":
        if last.options.get("after"):
            return "To keep it, give --after to `mix` too: mix, pack, repeat-epochs."
        return "To keep it, set the run's length with `mix --tokens`, and plan whole epochs of that."
    if shape:
        rule = f" --overflow {last.options['overflow']}" if last.options["overflow"] else ""
        cut = f"truncate --max-length {shape.width}{rule}"
        return f"To keep it, run `{cut}` on each input that loses tokens, then `mix`, then `{last.name}`."
    return f"To keep it, run `{last.name}` on each input, and then `mix`."

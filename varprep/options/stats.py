"""The options of `stats`."""

from collections.abc import Sequence

from varprep.base.frozen import frozen
from varprep.options.declare import WIDTH, Options, comma_list, option


@frozen(kw_only=True)
class StatsOptions(Options):
    """Count what a dataset holds, and where every token went.

    For examples it also helps to choose a width: their lengths, and what `pad` and `pack` would give at several.
    """

    widths: Sequence[int] | str = option(
        comma_list(WIDTH, "N,N,..."), "The widths to try on examples. Default: powers of two around their lengths.", ()
    )

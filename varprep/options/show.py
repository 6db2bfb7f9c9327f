"""The options of `show`."""

import re
from collections.abc import Sequence
from typing import Any

from varprep.base.frozen import frozen
from varprep.errors import UsageError
from varprep.options.declare import SWITCH, Kind, Options, choice, comma_list, option, whole


def _span(value: Any) -> range:
    if isinstance(value, range) and value and value.start >= 0 and value.step > 0:
        return value
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", str(value).strip())
    if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise ValueError("a number from 0 up or a range such as 10-19")
    return span


@frozen(kw_only=True)
class ShowOptions(Options):
    """Print examples or rows as text, with their loss masks.

    Every line says whether its tokens are trained, masked or padding, and every piece names its file and line.
    """

    rows: Sequence[int | range] | range | int | str = option(
        comma_list(Kind("N", _span), "N,N-M,..."), "The rows or examples to print, counted from 0.", ()
    )
    step: int | None = option(whole(0), "Print the rows of this step of a run, counted from 0.")
    split: str = option(choice("train", "validation"), "The split to read.", "train")
    limit: int | None = option(whole(), "The most to print. Default: 3, or all that were chosen.", alias="n")
    brief: bool = option(SWITCH, "Print one line for each piece, and totals by source.", False)
    json: bool = option(SWITCH, "Print what --brief does as one JSON object, for scripts.", False)
    color: str = option(choice("auto", "always", "never"), "auto colours a terminal, unless NO_COLOR is set.", "auto")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step is not None and self.rows:
            raise UsageError("--rows and --step both choose rows. Give one.")
        if self.step is not None and self.split != "train":
            raise UsageError(f"{self.split} has no steps. Choose its rows with --rows.")

"""The options of `report`."""

from varprep.base.frozen import frozen
from varprep.options.declare import Options, PathLike, option, path


@frozen(kw_only=True)
class ReportOptions(Options):
    """Describe a dataset on one HTML page.

    It has the lengths, the ledger, a picture of the rows, fill, balance and mixture by step, decoded samples and the
    trainer's settings. The page needs no other file and no network.
    """

    output: PathLike | None = option(
        path("FILE"), "The file or URL to write. Left out, a command writes to standard output.", alias="o"
    )

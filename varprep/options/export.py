"""The options of `export`."""

from varprep.base.frozen import frozen
from varprep.errors import UsageError
from varprep.options.declare import SWITCH, PathLike, choice, option, path
from varprep.options.job import RENDERED, STANDARD_STREAM, JobOptions

FORMAT_NAMES = ("megatron", "megatron-bridge", "nanotron", "nanogpt", "olmo", "mds", "parquet")
"""Each is a module of `varprep.exports`."""


@frozen(kw_only=True)
class ExportOptions(JobOptions):
    """Write a dataset as the files of another trainer, or as Parquet.

    Give examples to megatron, nanogpt and olmo, which make their own rows. Give packed rows to megatron-bridge, and
    those of `pack --target nanotron` to nanotron. The files of megatron, nanogpt and nanotron hold no loss mask.
    mds (MosaicML streaming) and parquet have the columns of the dataset's folder. No format takes shared prefixes.
    """

    to: str = option(choice(*FORMAT_NAMES), "The format to write.", required=True)
    drop_mask: bool = option(SWITCH, "Export supervised examples to a format that trains on every token.", False)
    output: PathLike = option(path("OUT"), "The folder or URL to write.", required=True, alias="o")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layout != RENDERED:
            raise UsageError("an export has the layout of its --to. Drop --layout.")
        if self.output == STANDARD_STREAM:
            raise UsageError("an export is a folder of files, and can't go to standard output. Pass -o OUT.")

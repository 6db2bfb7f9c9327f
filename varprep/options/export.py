"""The options of `export`."""

from dataclasses import dataclass

from varprep.errors import UsageError
from varprep.options.declare import SWITCH, PathLike, choice, option, path
from varprep.options.job import STANDARD_STREAM, JobOptions


@dataclass(frozen=True, kw_only=True)
class ExportOptions(JobOptions):
    """Write a dataset as the files of Megatron or nanotron, or as Parquet.

    Megatron's and nanotron's files hold ids alone: no padding and no loss mask. Give Megatron examples, and nanotron
    the rows of `pack --target nanotron`. Parquet takes any dataset, and has the columns of its folder.
    """

    to: str = option(choice("megatron", "nanotron", "parquet"), "The format to write.", required=True)
    drop_mask: bool = option(SWITCH, "Export supervised examples to a format that trains on every token.", False)
    output: PathLike = option(path("OUT"), "The folder or URL to write.", required=True, alias="o")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output == STANDARD_STREAM:
            raise UsageError("an export is a folder of files, and can't go to standard output. Pass -o OUT.")
        if self.to != "parquet" and self.compression != "none":
            raise UsageError(f"{self.to} can't read compressed files. Drop --compression.")
        if self.to == "parquet" and self.drop_mask:
            raise UsageError("--to parquet keeps the loss mask. Drop --drop-mask.")

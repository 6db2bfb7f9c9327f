"""Where a result goes, and the resources that a stage may use.

Of these options, only `layout`, `shard_size` and `compression` change the result's bytes.
"""

from varprep.base.frozen import frozen
from varprep.errors import UsageError
from varprep.options.declare import SIZE, SWITCH, Options, PathLike, choice, option, path, text, whole

STANDARD_STREAM = "-"
LAYOUTS = RENDERED, INDEXED, LINKED = "rendered", "indexed", "linked"


@frozen(kw_only=True)
class JobOptions(Options):
    output: PathLike | None = option(
        path("OUT"), "The folder or URL to write. Left out, a command writes to standard output.", alias="o"
    )
    overwrite: bool = option(SWITCH, "Replace the varprep dataset that is at OUT.", False)
    layout: str = option(
        choice(*LAYOUTS),
        "What the folder holds: whole rows, which `datasets` opens (rendered); each token once and a plan (indexed); "
        "or just a plan over indexed inputs (linked).",
        RENDERED,
    )
    shard_size: int | str = option(SIZE, "About how large a shard is, before compression.", 128_000_000)
    compression: str = option(choice("none", "zstd"), "Compress the shards. This rules out memory-mapping.", "none")
    workers: int | None = option(whole(1, 4096), "Tasks to run at once. Default: the cores this process may use.")
    memory: int | str | None = option(
        SIZE, "Memory for tokens and plans; more goes to scratch files. Default: half the machine's."
    )
    temp_dir: PathLike | None = option(path("DIR"), "Where scratch files go. Default: beside OUT, or the system's.")
    scheduler: str | None = option(text("ADDRESS"), "Run the tasks on this Dask cluster.")
    quiet: bool = option(SWITCH, "Print only warnings and errors.", False, alias="q")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layout != RENDERED and self.compression != "none":
            raise UsageError(
                f"--layout {self.layout} reads tokens in place, and can't compress them. Drop --compression."
            )


@frozen(kw_only=True)
class ConvertOptions(JobOptions):
    """Store a dataset in another --layout.

    The rows stay the same, and the files are those that the dataset would have had in that layout from the start.
    """

    output: PathLike = option(path("OUT"), "The folder or URL to write.", required=True, alias="o")

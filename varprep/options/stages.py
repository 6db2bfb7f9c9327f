"""The stages and their options. A class's docstring is the help of its command and of its function."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, ClassVar

from varprep.base import files
from varprep.base.frozen import frozen
from varprep.errors import UsageError
from varprep.options.declare import (
    SWITCH,
    WIDTH,
    Declared,
    Kind,
    choice,
    comma_list,
    option,
    positive,
    real,
    several,
    text,
    whole,
)
from varprep.options.encoding import EncodeOptions
from varprep.options.job import STANDARD_STREAM, JobOptions
from varprep.options.reading import ReadOptions
from varprep.options.steps import STEP_RANGE, StepRange
from varprep.options.weights import WEIGHTS

TARGET_NAMES = ("hf", "trl", "llama-factory", "torchtune", "easycontext", "nanotron", "axolotl")
"""Each is a module of `varprep.targets`."""

_OVERFLOW = choice("split", "window", "truncate", "truncate-left", "truncate-prompt", "turns", "drop", "error")


def _part(value: Any) -> tuple[int, int]:
    written = "/".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", written)
    if not match or int(match[1]) >= int(match[2]):
        raise ValueError("I/N with I from 0 to N - 1, such as 3/64")
    return int(match[1]), int(match[2])


def _seed() -> Any:
    return option(whole(0), "The random seed. The same seed gives the same output.", 0)


def _after(effect: str) -> Any:
    return option(several(STEP_RANGE), f"{effect} RUN@N is its first N steps. May be repeated.", ())


MAKES_EXAMPLES, MAKES_ROWS = "Make and choose examples", "Make rows and training runs"

STAGES: dict[str, type["StageOptions"]] = {}
"""Every stage by its name, in the order of a pipeline. The commands, the recipe keys and the card come from here."""


@frozen(kw_only=True)
class StageOptions(JobOptions):
    """A subclass with a `NAME` is a stage. Its work is in the module of that name in `varprep.stages`."""

    NAME: ClassVar[str]
    EXAMPLE: ClassVar[str]
    GROUP: ClassVar[str] = MAKES_EXAMPLES
    """The heading under which `varprep --help` lists it."""
    BEFORE: ClassVar[str | None] = None
    """The stage that it is listed before. Left out, it follows those that were declared earlier."""
    TAKES_SEVERAL: ClassVar[bool] = False
    """It is given a list of datasets."""
    TAKES_ROWS: ClassVar[bool] = False
    """Its input may be the result of `pack` or `pad`."""
    TAKES_PARTS: ClassVar[bool] = False
    """Its input may be the result of `tokenize --part`."""
    LIST_FLAG: ClassVar[str | None] = None
    """A flag that takes all the words up to the next flag, so that the shell may expand a glob after it."""

    def __init_subclass__(cls) -> None:
        if "NAME" in vars(cls):
            later = list(STAGES)[list(STAGES).index(cls.BEFORE) :] if cls.BEFORE else []
            STAGES[cls.NAME] = cls
            STAGES.update({name: STAGES.pop(name) for name in later})

    def recorded(self) -> dict[str, Any]:
        """The options that decide the stage's result, as the manifest stores them."""
        shared = {field.name for field in dataclasses.fields(JobOptions)}
        values = {f.name: _plain(getattr(self, f.name)) for f in dataclasses.fields(self) if f.name not in shared}
        # Unused, these leave a run the fingerprint by which later runs know its steps.
        return {
            name: value
            for name, value in values.items()
            if value or name not in ("after", "max_passes", "allow_repeats")
        }


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, StepRange):
        return str(value)
    return files.redact(value) if isinstance(value, str) and files.is_url(value) else value


@frozen(kw_only=True)
class TokenizeOptions(ReadOptions, EncodeOptions, StageOptions):
    """Tokenize text, chats or preference pairs into examples.

    Reads text, chats, preference pairs or token ids from files, folders, globs, URLs, standard input (-) or a dataset
    on the Hub. The format and the shape of the records are recognised; options override both.
    """

    NAME = "tokenize"
    EXAMPLE = "varprep tokenize data/*.jsonl --tokenizer openai-community/gpt2 -o examples"

    part: str | tuple[int, int] | None = option(
        Kind("I/N", _part),
        "Tokenize only part I of N, counted from 0, as one job of an array. `join` unites the parts.",
    )

    def only(self, group: type[Declared]) -> Declared:
        """The records are read with their source among the kept columns."""
        own = super().only(group)
        if isinstance(own, EncodeOptions) and self.source_column not in (None, *own.keep):
            return dataclasses.replace(own, keep=(*own.keep, self.source_column))  # type: ignore[arg-type]
        return own

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.part and self.limit:
            raise UsageError("--limit counts the records from the start, which a --part doesn't read. Drop one.")
        if self.part and self.output in (None, STANDARD_STREAM):
            raise UsageError("--part makes a folder for `varprep join`. Pass -o OUT, another for each part.")

    def recorded(self) -> dict[str, Any]:
        return {name: value for name, value in super().recorded().items() if name != "part"}


@frozen(kw_only=True)
class TruncateOptions(StageOptions):
    """Cut or drop the examples that exceed a length.

    No EOS is added to a cut example. One with no trained token left is dropped. The summary counts both.
    """

    NAME = "truncate"
    EXAMPLE = "varprep truncate examples --max-length 2048 -o short"

    max_length: int = option(WIDTH, "The most tokens in an example.", required=True, alias="seq_len")
    overflow: str | None = option(
        _OVERFLOW, "What happens to a longer example. Default: truncate; for preference data without images, window."
    )


@frozen(kw_only=True)
class SortOptions(StageOptions):
    """Sort examples by length or by a column.

    Ties keep their order, and later stages keep the sorted order.
    """

    NAME = "sort"
    EXAMPLE = "varprep sort examples --by difficulty -o curriculum"

    by: str = option(text("length|COLUMN"), "The length, or a column given to `tokenize --keep`.", "length")
    descending: bool = option(SWITCH, "Largest first.", False)


@frozen(kw_only=True)
class SplitOptions(StageOptions):
    """Hold out a validation split.

    Copies, examples that share a prompt, and chats that begin with another one stay on one side. Each source gives its
    share.
    """

    NAME = "split"
    EXAMPLE = "varprep split examples --validation 0.01 -o held"

    validation: float = option(
        real("a whole number or a fraction below 1", lambda n: n > 0 and (n < 1 or n.is_integer()), "COUNT|FRACTION"),
        "How many examples to hold out.",
        required=True,
    )
    by: str | Sequence[str] = option(
        several(text("example|prompt|COLUMN")),
        "What stays on one side. May be repeated. A column must be given to `tokenize --keep`. "
        "Default: prompt; for text, example.",
        (),
    )
    after: Any = _after("Keep an earlier run's validation examples held out, and hold out nothing that it trained.")
    seed: int = _seed()


@frozen(kw_only=True)
class MixOptions(StageOptions):
    """Blend datasets by weight, or concatenate them.

    The weights hold for what is trained, after any later cut. Each source is used up before any of it is repeated.
    """

    NAME = "mix"
    EXAMPLE = "varprep mix web code --weights 0.7,0.3 -o blend"
    TAKES_SEVERAL = True

    weights: Any = option(
        WEIGHTS,
        "Each dataset's share, in order or as NAME=W,... for datasets and sources. 0 leaves one out, and 2x is two "
        "passes over it. Left out, they are joined end to end.",
        (),
    )
    by: str = option(choice("tokens", "trained-tokens", "examples"), "What the weights are shares of.", "tokens")
    tokens: int | str | None = option(
        whole(scaled=True), "The length of an epoch, as in 2B. Default: the least that holds every dataset whole."
    )
    after: Any = _after("Take each dataset's least-trained tokens first, counting what an earlier run trained.")
    max_passes: float | None = option(
        positive("P"), "Refuse a run that trains a source more than P times, counting the runs given to --after."
    )
    seed: int = _seed()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tokens and not self.weights:
            raise UsageError("--tokens sets the length of a weighted blend. Pass --weights too.")


@frozen(kw_only=True)
class RowOptions(StageOptions):
    GROUP = MAKES_ROWS

    seq_len: int = option(WIDTH, "The tokens in a row.", required=True, alias="max_length")
    overflow: str | None = option(
        _OVERFLOW,
        "What happens to a longer example. Default: split for text, truncate for supervised examples, "
        "window for preference data without images.",
    )
    target: str = option(choice(*TARGET_NAMES), "The trainer whose columns are written.", "hf")
    sequence_parallel: int = option(whole(), "The ranks that share one row. They must divide --seq-len.", 1)
    loss_weights: str | None = option(
        choice("token", "example"),
        "Add the column loss_weights: each trained token's weight, or that divided by its example's trained tokens. "
        "Default: token, if the data has weights other than 0 and 1.",
    )
    source_ids: bool = option(
        SWITCH, "Add the column source_ids, with each token's source, and give each validation row one source.", False
    )


@frozen(kw_only=True)
class PackOptions(RowOptions):
    """Pack several examples into each row of --seq-len tokens.

    `best` takes the fewest rows, `ordered` keeps the examples nearly in order, and `concat` joins all text and cuts it
    at the width.
    """

    NAME = "pack"
    EXAMPLE = "varprep pack examples --seq-len 2048 -o rows"

    strategy: str | None = option(
        choice("best", "ordered", "concat"), "How rows are filled. Default: best; after a sort by column, ordered."
    )
    max_per_row: int | None = option(whole(), "The most examples, or pieces of long texts, in a row.")
    align: int = option(whole(), "Start each example at a multiple of N, as context parallelism needs.", 1)
    share_prefixes: bool = option(
        SWITCH,
        "Store only once a prefix that a row's examples share: a system prompt, tools, earlier turns or a pair's "
        "prompt. Such rows train through varprep.integrations.",
        False,
    )
    seed: int = _seed()


@frozen(kw_only=True)
class PadOptions(RowOptions):
    """Put each example in a row of its own, padded on the right."""

    NAME = "pad"
    EXAMPLE = "varprep pad examples --seq-len 1024 -o rows"


@frozen(kw_only=True)
class RepeatEpochsOptions(StageOptions):
    """Lay out a whole training run: every epoch, step and batch, in order.

    Takes the rows of `pack` or `pad`. Each full epoch holds every example once. The trainer makes one pass, unshuffled.
    """

    NAME = "repeat-epochs"
    EXAMPLE = "varprep repeat-epochs rows --epochs 3 --batch-size 2 --world-size 8 -o run"
    GROUP = MAKES_ROWS
    TAKES_ROWS = True

    epochs: float | None = option(positive("E"), "The run's length in epochs, as in 3 or 2.5.")
    steps: int | str | None = option(whole(metavar="S", scaled=True), "The run's length in optimizer steps.")
    tokens: int | str | None = option(whole(metavar="T", scaled=True), "The run's length in tokens, as in 10B.")
    batch_size: int = option(whole(), "Rows in one rank's micro-batch.", 1)
    world_size: int = option(whole(), "Data-parallel ranks: GPUs that share a row or a model count as one.", 1)
    grad_accum: int = option(whole(), "Micro-batches that each rank takes in one step.", 1)
    order: str | None = option(
        choice("shuffle", "keep"), "The order of each epoch. Default: keep after a sort or an ordered pack, or shuffle."
    )
    remainder: str | None = option(
        choice("repeat", "drop"),
        "Complete the last step from the next epoch, or cut it. Default: spread packed rows so that nothing is left "
        "over, or else repeat.",
    )
    buckets: Sequence[int] | str = option(
        comma_list(WIDTH, "N,N,..."), "Give each step of padded rows one of these widths.", ()
    )
    balance_steps: int = option(whole(0), "Even out the ranks' attention cost over this many steps; 0 for never.", 1)
    after: Any = _after("Continue an earlier run: begin with the data that it trained least.")
    seed: int = _seed()

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(length is not None for length in (self.epochs, self.steps, self.tokens)) != 1:
            raise UsageError("give the run's length with exactly one of --epochs, --steps and --tokens.")


@frozen(kw_only=True)
class JoinOptions(StageOptions):
    """Join runs end to end, or join datasets that were tokenized in parts.

    RUN@N is a run's first N steps, and RUN@A:B those from A up to B. Each phase keeps its width and its step size.
    Joining the folders of `tokenize --part` gives the same dataset as one `tokenize` of them all. New files, and files
    that have grown, may join a store, also one that was curated.
    """

    NAME = "join"
    EXAMPLE = "varprep join main@170 anneal -o run"
    GROUP = MAKES_ROWS
    TAKES_PARTS = True
    TAKES_SEVERAL = True
    TAKES_ROWS = True

    allow_repeats: bool = option(
        SWITCH, "Join runs even if a later one trains tokens again while others of their source still wait.", False
    )

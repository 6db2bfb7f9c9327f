"""The options of the stages that remove examples."""

from collections.abc import Callable, Sequence
from typing import Any

from varprep.base.frozen import frozen
from varprep.errors import UsageError
from varprep.options.declare import PathLike, choice, option, path, real, several, text, whole
from varprep.options.encoding import MAP
from varprep.options.job import STANDARD_STREAM
from varprep.options.reading import FileOptions, ReadOptions
from varprep.options.stages import StageOptions


@frozen(kw_only=True)
class CuratingOptions(StageOptions):
    BEFORE = "truncate"

    rejects: PathLike | None = option(path("FILE"), "List what is removed, and why, in this JSON Lines file.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rejects == STANDARD_STREAM:
            raise UsageError("--rejects can't go to standard output, which carries the dataset. Name a file.")


@frozen(kw_only=True)
class FilterOptions(CuratingOptions):
    """Keep the examples that meet an SQL condition.

    In a run, what is removed becomes padding, and every other row stays as it was.
    """

    NAME = "filter"
    EXAMPLE = "varprep filter examples --where 'score >= 3 and length > 64' -o good"
    TAKES_ROWS = True

    where: str = option(
        text("SQL"),
        "A condition on length, trained, source, file, line, split and the columns given to `tokenize --keep`.",
        required=True,
    )


@frozen(kw_only=True)
class DedupOptions(CuratingOptions):
    """Remove duplicate and near-duplicate examples.

    The first copy is kept. An example that is in both train and validation is removed from train.
    """

    NAME = "dedup"
    EXAMPLE = "varprep dedup examples --near 0.8 -o unique"

    by: str = option(choice("example", "prompt"), "Compare whole examples, or only their prompts.", "example")
    near: float | None = option(
        real("a similarity from 0.3 to 1, such as 0.8", lambda number: 0.3 <= number <= 1, "SIMILARITY"),
        "Also remove an example that shares this much of its five-word sequences with an earlier one.",
    )


@frozen(kw_only=True)
class _TestSetOptions(CuratingOptions):
    against: PathLike | Sequence[PathLike] = option(
        several(path("FILE...")), "The test records: any inputs that `tokenize` takes.", required=True
    )
    against_column: str | Sequence[str] = option(
        several(text("COLUMN")), "Look only for this column of the test records. May be repeated.", ()
    )
    words: int | None = option(
        whole(2, 100),
        "Remove an example that holds any N words in a row of a field. Default: 13, and more of a long field.",
    )
    ignore: Sequence[str] = option(
        several(text("NAME")), "Don't look for this column, message key or kind of part. May be repeated.", ()
    )
    map: str | Callable[[Any], Any] | None = option(MAP, "Reshape each test record first, as in `tokenize`.")


@frozen(kw_only=True)
class DecontaminateOptions(FileOptions, _TestSetOptions):
    """Remove the examples that overlap a test set.

    Each field of a test record that could identify it is looked for by itself. Case, accents, spacing and punctuation
    don't count. The flags for reading are those of `tokenize`, and apply to --against.
    """

    NAME = "decontaminate"
    EXAMPLE = "varprep decontaminate examples --against test.jsonl -o clean"
    LIST_FLAG = "--against"

    @property
    def against_paths(self) -> tuple[str, ...]:
        assert isinstance(self.against, tuple)
        return self.against

    @property
    def reading(self) -> ReadOptions:
        return ReadOptions(**vars(self.only(FileOptions)))

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.against or STANDARD_STREAM in self.against_paths:
            raise UsageError("--against takes the files of a test set. Name at least one, and not standard input.")

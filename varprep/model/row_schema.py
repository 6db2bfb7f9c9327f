"""How a kind or a target declares its stored columns: each is a role over a view of the row's tokens.

    Column("chosen_labels", ColumnRole.LABELS, TokenView(side=0))

`targets/rendering.py` writes and reads back any such declaration, and `verification/roles.py` checks it.
"""

import enum
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from varprep.base.arrays import Ints
from varprep.base.frozen import frozen
from varprep.model.pieces import Pieces


class ColumnRole(enum.IntEnum):
    """What a column holds. A new role needs an entry in the renderer, and a check in `verify`."""

    IDS = enum.auto()
    LABELS = enum.auto()
    """The id of a trained token, unshifted, and -100 elsewhere."""
    MASK = enum.auto()
    """1 for a trained token, and 0 for the others."""
    POSITIONS = enum.auto()
    """They count from 0 in every sequence, and in the padding. In a tree they are a token's depth."""
    SUBTREE_ENDS = enum.auto()
    """In a tree, the token in cell `q` sees that in cell `k` if `k <= q < ends[k]`. The padding is one more branch."""
    ATTENTION = enum.auto()
    """1 in a row's first sequence, 2 in its second, and so on; 0 in the padding."""
    LOSS_WEIGHTS = enum.auto()
    SOURCE_IDS = enum.auto()
    TOKEN_WEIGHTS = enum.auto()
    """The weights as examples store them, for trained and untrained tokens alike."""
    TOKEN_COLUMN = enum.auto()
    """The values of the `--token-column` of the same name."""

    # The roles above have an entry for each token, and those below one for each row.

    SEQUENCE_LENGTHS = enum.auto()
    """The length of each sequence, then that of the padding if there is any. Zeros fill the list up to a `size`."""
    IMAGE_IDS = enum.auto()
    """The id of each image, in the order of the row."""
    IMAGE_STARTS = enum.auto()
    """Where the tokens of each image start in the row."""
    IMAGE_LENGTHS = enum.auto()
    LENGTH = enum.auto()
    EXAMPLE_LABEL = enum.auto()
    """The example's own label, such as a verdict or a class."""
    KEPT_COLUMN = enum.auto()
    NULLS = enum.auto()
    """Nothing: the trainer only needs the column to exist."""

    @property
    def is_per_token(self) -> bool:
        return self < ColumnRole.SEQUENCE_LENGTHS


class TokenView(NamedTuple):
    """Which tokens of a row's pieces a column is about. The default is all their sequences, one after another."""

    side: int | None = None
    """Only this sequence of each piece, by its place in `ExampleKind.sides`. The fields below need one."""
    has_prompt: bool = True
    has_answer: bool = True
    is_borrowed: bool = False
    """The answer is that of a neighbouring row, as far as it fits. KTO estimates its KL term from such rows."""

    def chosen(self, sides: int) -> slice:
        """Which of the sequences of some pieces it covers, if each piece has so many."""
        return slice(None) if self.side is None else slice(self.side, None, sides)

    def lengths(self, pieces: Pieces, sides: int) -> Ints:
        """How many tokens it holds of each of those sequences, if it borrows none."""
        if not self.has_answer:
            return pieces.prompt
        whole = pieces.sequences.lengths[self.chosen(sides)]
        return whole if self.has_prompt else whole - pieces.prompt


ALL_SEQUENCES = TokenView()
PROMPT = TokenView(side=0, has_answer=False)


@frozen
class Column:
    name: str
    role: ColumnRole
    view: TokenView = ALL_SEQUENCES
    dtype: str = "int32"
    size: int | None = None
    """If each entry is a list of a fixed length, that length."""


@frozen
class RowSchema:
    """The columns of a dataset's shards, in their stored order. Together, their views hold every token of a piece."""

    columns: tuple[Column, ...]
    pads: bool = True
    """Every view fills the row's width. Otherwise a row has one piece, and a view is as long as its tokens."""

    @cached_property
    def views(self) -> dict[TokenView, dict[ColumnRole, Column]]:
        """Each view that has ids, with a column for each of its roles."""
        views = [column.view for column in self.columns if column.role is ColumnRole.IDS]
        return {view: {column.role: column for column in self.columns if column.view == view} for view in views}

    @property
    def values_per_token(self) -> int:
        """About how many numbers one position of a row becomes. It sizes the shards."""
        per_token = [column for column in self.columns if column.role.is_per_token]
        by_view = [sum(column.size or 1 for column in per_token if column.view == view) for view in self.views]
        return sum(by_view) if self.pads else max(by_view)  # unpadded views divide the tokens among them


INPUT_IDS = Column("input_ids", ColumnRole.IDS)
LABELS = Column("labels", ColumnRole.LABELS)
ATTENTION_MASK = Column("attention_mask", ColumnRole.ATTENTION)
POSITION_IDS = Column("position_ids", ColumnRole.POSITIONS)
TREE_IDS = Column("tree_ids", ColumnRole.IDS)
"""Not `input_ids`, so that a trainer that knows no trees fails. With positions alone, it would train wrongly."""
SUBTREE_ENDS = Column("subtree_ends", ColumnRole.SUBTREE_ENDS)
MULTIMODAL = "multimodal_"
"""It comes before the name of every column of ids where there are images. So a trainer that makes no pixels fails."""


def with_usual_names(columns: Mapping[str, Any]) -> dict[str, Any]:
    """For what does make pixels: the ids under the names that models and trainers know."""
    return {name.removeprefix(MULTIMODAL) if name.endswith("_ids") else name: each for name, each in columns.items()}


def with_prefix(prefix: str, view: TokenView, *columns: Column) -> tuple[Column, ...]:
    """The same columns over another view, such as `chosen_input_ids` for `input_ids`."""
    return tuple(Column(f"{prefix}_{column.name}", column.role, view, column.dtype) for column in columns)


def mask_column(answer: str) -> str:
    return f"{answer}_mask"


def answer_columns(answer: str, view: TokenView) -> tuple[Column, ...]:
    """An answer without its prompt, as TRL names it."""
    return Column(f"{answer}_ids", ColumnRole.IDS, view), Column(mask_column(answer), ColumnRole.MASK, view, "int8")

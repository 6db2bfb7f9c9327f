"""What a target declares, and the refusals that several share."""

from collections.abc import Callable

from varprep.base import words
from varprep.base.frozen import frozen
from varprep.errors import UsageError
from varprep.model.kinds.example_kind import ExampleKind
from varprep.model.manifest import RowsManifest
from varprep.model.row_schema import INPUT_IDS, RowSchema


@frozen
class Target:
    """The columns that one trainer reads, and how to give them to it."""

    trainer: str
    schema: Callable[[RowsManifest], RowSchema]
    """Raises `UsageError`, naming what works, for rows that this trainer would misread."""
    settings: Callable[[RowsManifest], list[str]]
    """Lines for the summary and the card."""
    methods: tuple[str, ...] | None = ("SFT",)
    """The values of `ExampleKind.method` that it trains by. None for any."""
    trains_on_padding: bool = False
    """It shifts a row itself and trains on all of it. So rows are packed by `concat`, and only full ones are kept."""
    packs_for_itself: bool = False
    """Nothing is known of its padding, so none is counted."""
    takes_extra_columns: bool = False
    """`varprep.integrations` can hand it loss weights, source ids and token columns."""
    takes_trees: bool = False
    """`varprep.integrations` can hand it rows that share prefixes."""
    takes_images: bool = False
    """`varprep.integrations` can hand it the pixels of a row's images."""
    takes_any_step_size: bool = False
    """The size of a step or a batch may change within a run."""
    takes_any_packed_width: bool = False
    """The width of packed rows may change within a run."""

    def takes(self, kind: ExampleKind) -> bool:
        return self.methods is None or kind.method in self.methods

    def row_width(self, seq_len: int) -> int:
        """A trainer that shifts the row needs one token more."""
        return seq_len + 1 if self.trains_on_padding else seq_len


def require_multiple(manifest: RowsManifest, factor: int, reason: str) -> None:
    """Refuse a `--seq-len` or a bucket that is not a multiple of `factor`, and name the nearest that are."""
    rows = manifest.rows
    for flag, width in [("--seq-len", rows.seq_len), *(("the bucket", width) for width in rows.buckets)]:
        if over := width % factor:
            nearest = words.either(str(n) for n in (width - over, width - over + factor) if n)
            raise UsageError(f"{reason}, and {flag} {width} is not a multiple of {factor}. Use {nearest}.")


def refuse_buckets(manifest: RowsManifest, trainer: str) -> None:
    if manifest.rows.buckets:
        raise UsageError(
            f"{trainer} pads for itself, so it would ignore --buckets. "
            "Drop it, or pad for --target hf, llama-factory or torchtune."
        )


def refuse_packed_pairs(manifest: RowsManifest, trainer: str) -> None:
    if manifest.sides_in_row > 1:
        raise UsageError(f"{trainer} takes each pair in a row of its own. Use `varprep pad`, or --target hf or trl.")


def only_ids(manifest: RowsManifest, trainer: str) -> RowSchema:
    """The schema of a trainer that shifts a row itself, and trains on all of it."""
    rows = manifest.rows
    if not manifest.example_kind.may_be_plain:
        raise UsageError(
            f"{trainer} reads no labels, so it would train on the prompts too. "
            "Use --target hf, trl, llama-factory or torchtune."
        )
    if not rows.packed:
        raise UsageError(f"{trainer} would train on the padding. Use `varprep pack --target {rows.target}`.")
    return RowSchema((INPUT_IDS,))

"""torchtune's recipes for fine-tuning, distillation and DPO."""

from varprep.model.manifest import RowsManifest
from varprep.model.row_schema import LABELS, Column, ColumnRole, RowSchema
from varprep.targets import advice
from varprep.targets.target import Target, refuse_packed_pairs

_TOKENS = Column("tokens", ColumnRole.IDS)


def schema(manifest: RowsManifest) -> RowSchema:
    refuse_packed_pairs(manifest, "torchtune")
    rows, kind = manifest.rows, manifest.example_kind
    if kind.method == "DPO":
        return RowSchema(tuple(column for column in kind.padded_columns if column.role is not ColumnRole.ATTENTION))
    if not rows.packed:
        return RowSchema((_TOKENS, LABELS))
    # One size in every row of every split, or `default_collate` can't stack them. The padding is an entry too.
    seq_lens = Column("seq_lens", ColumnRole.SEQUENCE_LENGTHS, size=rows.most_pieces + 1)
    return RowSchema((_TOKENS, LABELS, Column("input_pos", ColumnRole.POSITIONS), seq_lens))


def settings(manifest: RowsManifest) -> list[str]:
    values: dict[str, object] = {}
    if manifest.example_kind.method == "SFT":
        values["dataset.packed"] = manifest.rows.packed
    if advice.has_order(manifest):
        values["shuffle"] = False
    if run := manifest.run:
        values |= {
            "epochs": 1,
            "max_steps_per_epoch": run.steps,
            "batch_size": run.batch_size,
            "gradient_accumulation_steps": run.grad_accum,
        }
    return [
        '# the dataset\'s _component_ returns load_from_disk(FOLDER)["train"].with_format("torch")',
        "# labels are unshifted, as the recipes of torchtune 0.6 take them",
        *(f"{key}={value}" for key, value in values.items()),
        *advice.ranks(manifest),
    ]


TARGET = Target("torchtune", schema, settings, methods=("SFT", "DPO"))

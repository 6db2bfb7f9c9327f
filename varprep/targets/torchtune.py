"""torchtune's recipes for fine-tuning, distillation and DPO."""

import numpy as np

from varprep.base import arrow
from varprep.base.arrays import ramps
from varprep.errors import UsageError
from varprep.model.contents import Batch
from varprep.model.manifest import Manifest
from varprep.targets import advice, preference
from varprep.targets.base import Columns, Rendering, Target
from varprep.targets.grid import Grid, row_reader


def _render(batch: Batch, manifest: Manifest) -> Columns:
    grid, rows = Grid.of(batch, manifest), advice.rows_of(manifest)
    columns = {"tokens": grid.column(grid.ids()), "labels": grid.column(grid.labels())}
    if not rows.packed:
        return columns
    # One width in every row of every split, or `default_collate` can't stack them. The padding is an entry too.
    seq_lens, entries = np.zeros((len(batch), rows.most_pieces + 1), np.int32), grid.counts + 1
    seq_lens[np.repeat(np.arange(len(batch)), entries), ramps(entries)] = grid.parts
    return columns | {"input_pos": grid.column(grid.positions()), "seq_lens": arrow.flat(seq_lens)}


def _render_pairs(batch: Batch, manifest: Manifest) -> Columns:
    return {
        f"{side}_{name}": grid.column(cells)
        for side, grid in preference.sides(batch, manifest).items()
        for name, cells in (("input_ids", grid.ids()), ("labels", grid.labels()))
    }


def rendering(manifest: Manifest) -> Rendering:
    if manifest.kind == "unpaired":
        raise UsageError("torchtune has no recipe for unpaired preferences. Use --target trl or llama-factory.")
    advice.refuse_packed_pairs(manifest, "torchtune")
    if manifest.kind == "pairs":
        return Rendering(_render_pairs, preference.read_sides, 4)
    return Rendering(_render, row_reader(manifest, "tokens"), 3 if advice.rows_of(manifest).packed else 2)


def settings(manifest: Manifest) -> list[str]:
    values: dict[str, object] = {}
    if manifest.kind != "pairs":
        values["dataset.packed"] = advice.rows_of(manifest).packed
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


TARGET = Target(rendering, settings)

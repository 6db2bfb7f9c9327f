"""EasyContext's `train.py`."""

from varprep.base import words
from varprep.errors import UsageError
from varprep.model.manifest import RowsManifest
from varprep.model.row_schema import RowSchema
from varprep.targets import advice
from varprep.targets.target import Target, only_ids, require_multiple


def schema(manifest: RowsManifest) -> RowSchema:
    found = only_ids(manifest, "EasyContext")
    sharing = manifest.rows.sequence_parallel
    require_multiple(manifest, 2 * sharing, "EasyContext gives each sequence-parallel rank two chunks of a row")
    if sharing > 1 and manifest.run and manifest.run.world_size > 1:
        raise UsageError(
            f"with --sequence-parallel {sharing}, all of EasyContext's GPUs read the same rows and count as one rank. "
            "Pass --world-size 1, and raise --grad-accum for larger steps."
        )
    return found


def settings(manifest: RowsManifest) -> list[str]:
    rows, run = manifest.rows, manifest.run
    mode = "zigzag_ring_attn" if rows.sequence_parallel > 1 else "data_parallel"
    lines = [f"train.py --dataset FOLDER --seq-length {rows.seq_len} --parallel_mode {mode}"]
    if run:
        lines[0] += (
            f" --batch-size {run.batch_size} --gradient-accumulate-every {run.grad_accum} --max-train-steps {run.steps}"
        )
    if run or rows.sequence_parallel > 1:
        lines.append(f"# launch on {words.counted(rows.sequence_parallel * (run.world_size if run else 1), 'GPU')}")
    if advice.has_order(manifest):
        lines.append("# train.py always shuffles: to keep the order, remove its .shuffle(...) and shuffle=True")
    return lines


TARGET = Target("EasyContext", schema, settings, trains_on_padding=True)

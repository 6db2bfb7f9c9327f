"""nanotron, which reads the files of `export --to nanotron`."""

from varprep.store.manifest import Manifest
from varprep.targets import advice, windows
from varprep.targets.base import Layout, Target


def layout(manifest: Manifest) -> Layout:
    return windows.layout(manifest, "nanotron")


def settings(manifest: Manifest) -> list[str]:
    rows, run = advice.rows_of(manifest), manifest.run
    values: dict[str, object] = {"tokens.sequence_length": rows.seq_len}
    if run:
        values |= {
            "tokens.train_steps": run.steps,
            "tokens.micro_batch_size": run.batch_size,
            "tokens.batch_accumulation_per_replica": run.grad_accum,
            "parallelism.dp": run.world_size,
        }
    values |= {"data.dataset.dataset_folder": "EXPORT/train", "data.dataset.shuffle_files": False}
    return ["# first: varprep export FOLDER --to nanotron -o EXPORT", *advice.yaml_lines(values)]


TARGET = Target(layout, settings, extra_width=1, trains_on_padding=True)

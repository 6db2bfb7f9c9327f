"""nanotron, which reads the files of `export --to nanotron`."""

from varprep.data.manifest import Manifest
from varprep.formats.targets import advice, windows
from varprep.formats.targets.base import Rendering, Target


def rendering(manifest: Manifest) -> Rendering:
    return windows.rendering(manifest, "nanotron")


def settings(manifest: Manifest) -> list[str]:
    tokens, run = f"sequence_length: {advice.rows_of(manifest).seq_len}", manifest.run
    if run:
        tokens += (
            f", train_steps: {run.steps}, micro_batch_size: {run.batch_size}, "
            f"batch_accumulation_per_replica: {run.grad_accum}"
        )
    return [
        "# first: varprep export FOLDER --to nanotron -o EXPORT",
        "dataset: {dataset_folder: EXPORT/train, shuffle_files: false}",
        f"tokens: {{{tokens}}}",
        *([f"parallelism: {{dp: {run.world_size}}}"] if run else []),
    ]


TARGET = Target(rendering, settings, trains_on_padding=True)

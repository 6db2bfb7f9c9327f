"""nanotron, which reads the files of `export --to nanotron`."""

import json

from varprep.base import files
from varprep.model.manifest import Manifest, RowsManifest
from varprep.model.row_schema import RowSchema
from varprep.targets import advice
from varprep.targets.target import Target, only_ids


def schema(manifest: RowsManifest) -> RowSchema:
    return only_ids(manifest, "nanotron")


def config(manifest: Manifest, folder: str, tokenizer: str | None = None, id_bytes: int | None = None) -> list[str]:
    """Keys of nanotron's YAML, for an export's train folder. Only the export itself knows the last two arguments."""
    # Its default loader passes arguments that datatrove 0.10.1 doesn't take. The old one is nanotron's own.
    dataset = f"dataset_folder: {_quote(folder)}, shuffle_files: false, use_old_brrr_dataloader: true"
    # Otherwise it reads these from the metadata of a local folder, and loads the tokenizer by the name there.
    if tokenizer and (files.is_url(folder) or advice.has_own_tokenizer(manifest)):
        name, size = _quote(tokenizer), manifest.tokenizer.vocab_size
        dataset += f", tokenizer_name: {name}, vocab_size: {size}, token_size_in_bytes: {id_bytes}"
    lines = [
        '# for nanotron c737f00: later commits fail after one step, unless the folder\'s path contains "s3"',
        f"dataset: {{{dataset}}}",
    ]
    if manifest.rows and (run := manifest.run):
        lines += [
            f"tokens: {{sequence_length: {manifest.rows.seq_len}, train_steps: {run.steps}, "
            f"micro_batch_size: {run.batch_size}, batch_accumulation_per_replica: {run.grad_accum}}}",
            f"parallelism: {{dp: {run.world_size}}}",
        ]
    elif manifest.rows:
        lines.append(f"tokens: {{sequence_length: {manifest.rows.seq_len}}}")
    return lines


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def settings(manifest: RowsManifest) -> list[str]:
    lines = ["# first: varprep export FOLDER --to nanotron -o EXPORT", *config(manifest, "EXPORT/train")]
    if advice.has_own_tokenizer(manifest):
        lines.append("# add the keys of this dataset's tokenizer to `dataset`, as the export prints them")
    return lines


TARGET = Target("nanotron", schema, settings, trains_on_padding=True)

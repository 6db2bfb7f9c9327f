"""Megatron-Bridge's packed Parquet: unpadded rows of `input_ids`, `loss_mask` and `seq_start_id`."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from varprep.base import arrow, words
from varprep.base.arrays import copy_spans, run_sums, starts_of, total
from varprep.errors import UsageError
from varprep.exports import parquet
from varprep.exports.export_format import Exported, ExportFormat, data_files
from varprep.model.checked import CheckedWriter
from varprep.model.contents import Batch
from varprep.model.manifest import TRAIN, VALIDATION, Manifest, RowShape
from varprep.targets import advice

_PATH_KEYS = {TRAIN: "packed_train_data_path", VALIDATION: "packed_val_data_path"}
_GROUP_ROWS = 32  # its reader decodes a whole row group to get one row


def _require_rows(manifest: Manifest) -> RowShape:
    if not manifest.rows:
        raise UsageError("Megatron-Bridge reads packed rows, and these are examples. Run `varprep pack` first.")
    return manifest.rows


def _record(batch: Batch, manifest: Manifest) -> pa.RecordBatch:
    """The reader drops each piece's last input, so a piece is padded with EOS to one more than the multiple."""
    lengths, multiple = batch.pieces.length, _require_rows(manifest).align
    padded = lengths + (1 - lengths) % multiple
    places, row_lengths = starts_of(padded), run_sums(padded, batch.counts)
    tokens, mask = np.full(total(padded), manifest.tokenizer.eos_id, np.int32), np.zeros(total(padded), np.int8)
    copy_spans(batch.ids, starts_of(lengths), lengths, tokens, places)
    # Its mask is shifted: a token's entry says whether the next token is trained.
    trained = manifest.example_kind.trained_tokens(batch.pieces, batch.mask)
    copy_spans(trained, starts_of(lengths) + 1, lengths - 1, mask, places)
    starts = (places - np.repeat(starts_of(row_lengths), batch.counts)).astype(np.int32)
    columns = [
        arrow.list_column(tokens, row_lengths),
        arrow.list_column(mask, row_lengths),
        arrow.list_column(starts, batch.counts),
    ]
    return pa.record_batch(columns, ["input_ids", "loss_mask", "seq_start_id"])


def _write(batches: Iterator[Batch], sinks: Sequence[CheckedWriter], manifest: Manifest) -> None:
    parquet.write_records((_record(batch, manifest) for batch in batches), sinks[0], manifest, _GROUP_ROWS)


def _settings(exported: Exported) -> list[str]:
    manifest = exported.manifest
    shape, is_ordered = _require_rows(manifest), advice.has_order(manifest)
    paths = {_PATH_KEYS[split]: repr(exported.path(split, "*.parquet")) for split in exported.shards}
    specs = {"packed_sequence_size": shape.seq_len, "pad_seq_to_mult": shape.align, **paths}
    dataset = {
        "dataset_root": repr(exported.name),
        "seq_length": shape.seq_len,
        "enable_offline_packing": True,
        "offline_packing_specs": advice.call("PackedSequenceSpecs", specs),
        "do_validation": advice.has_validation(manifest),
        "do_test": False,
        "dataloader_type": repr("single" if is_ordered else "batch"),  # "batch" shuffles
    }
    lines = [
        f"config.dataset = {advice.call('GPTSFTDatasetConfig', dataset)}",
        f"config.model.seq_length = {shape.seq_len}",
        "config.train.micro_batch_size = 1",  # all that it allows for packed rows
    ]
    if run := manifest.run:
        lines += [f"config.train.global_batch_size = {run.step_rows}", f"config.train.train_iters = {run.steps}"]
    if is_ordered and advice.has_validation(manifest):
        rows = words.counted(manifest.splits[VALIDATION].rows, "row")
        lines.append(f"# 'single' reads validation only once: all evaluations together may take {rows}")
    return lines


FORMAT = ExportFormat("ids and mask", data_files(".parquet"), _write, _settings, check=_require_rows, is_parquet=True)

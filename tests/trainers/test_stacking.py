"""Rows stack with torch's `default_collate`, and keep their values, however the folder is opened."""

import datasets
import pytest
from torch.utils.data import DataLoader

import varprep
from tests.samples import table


def opened(folder, split, cache):
    loaded = [
        datasets.load_from_disk(folder),
        datasets.load_dataset(folder, cache_dir=cache),
        datasets.load_dataset(folder, streaming=True),
    ]
    return [*(splits[split].with_format("torch") for splits in loaded), varprep.open(folder, split)]


@pytest.mark.parametrize(
    ("target", "stage", "kind", "buckets"),
    [
        *((target, "pack", "chats", ()) for target in ("hf", "llama-factory", "torchtune")),
        *((target, "pack", "text", ()) for target in ("easycontext", "nanotron")),
        *((target, "pad", "text", (16, 32)) for target in ("hf", "trl", "llama-factory", "torchtune")),
        *((target, "pad", "pairs", ()) for target in ("hf", "torchtune")),
        ("hf", "pad", "feedback", ()),
    ],
)
def test_every_batch_stacks(examples, tmp_path, target, stage, kind, buckets):
    rows = getattr(varprep, stage)(examples / kind, seq_len=64, target=target)
    run = varprep.repeat_epochs(rows, epochs=2, batch_size=4, buckets=buckets, shard_size=8000, output=tmp_path / "run")
    for split in ("train", "validation"):
        for dataset in opened(run.path, split, tmp_path / "cache"):
            batches = list(DataLoader(dataset, batch_size=4))
            stacked = {name: [row for batch in batches for row in batch[name].tolist()] for name in batches[0]}
            assert stacked == table(run, split).to_pydict()

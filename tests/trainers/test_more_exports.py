"""Exports, read back by OLMo-core, Megatron-Bridge and MosaicML streaming themselves, with the printed settings."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import varprep
from tests import samples
from tests.samples import EOS, IGNORE, table
from tests.trainers import exporting, readers
from tests.trainers.exporting import exported

with readers.importable():
    import olmo_core.data
    from megatron.bridge.data.builders.gpt_sft import GPTSFTDatasetBuilder, GPTSFTDatasetConfig
    from megatron.bridge.data.packing import PackedSequenceSpecs
    from megatron.bridge.data.packing.parquet import GPTSFTPackedParquetDataset
    from megatron.bridge.data.samplers import build_pretraining_data_loader
    from olmo_core.data.utils import get_labels
    from streaming import LocalDataset, StreamingDataset
    from streaming.base.hashing import get_hash
    from streaming.base.partition import get_partitions

corpus = exporting.corpus


def run_lines(lines, **names):
    exec("\n".join(lines), names)
    return names


def shifted_examples(folder, split="train"):
    """Each example's ids, and for each id but the last the label that it is trained to predict."""
    rows = table(folder, split).to_pylist()
    return [(row["input_ids"], row.get("labels", row["input_ids"])[1:]) for row in rows]


def olmo_dataset(config, tmp_path, **changes):
    dataset = config.replace(work_dir=str(tmp_path / "work"), **changes).build()
    dataset.prepare()
    return dataset


def olmo_documents(dataset):
    """The documents that attention is confined to, with their labels. Those that train nothing are padding."""
    documents = []
    for instance in (dataset[n] for n in range(len(dataset))):
        lengths = instance["doc_lens"].tolist()
        labels = get_labels({name: instance[name][None] for name in ("input_ids", "label_mask")})[0]
        for ids, targets in zip(instance["input_ids"].split(lengths), labels.split(lengths), strict=True):
            if (targets != IGNORE).any():
                documents.append((ids.tolist(), targets.tolist()))
    return sorted(documents)


def test_olmo_reads_text_in_windows(corpus, tmp_path):
    lines = exported(corpus.folder, to="olmo", output=tmp_path / "out", shard_size=3000)
    configs = run_lines(lines, **vars(olmo_core.data), SEQUENCE_LENGTH=16)
    for split, facts in json.loads((tmp_path / "out/.varprep-export.json").read_text())["splits"].items():
        stream, expected = (token for ids in getattr(corpus, split) for token in ids), []
        for shard in facts["shards"]:
            tokens = list(itertools.islice(stream, shard["tokens"]))
            expected += [tokens[start : start + 16] for start in range(0, len(tokens) - 15, 16)]
        dataset = olmo_dataset(configs[split], tmp_path)
        assert isinstance(dataset, olmo_core.data.NumpyFSLDataset)
        assert [dataset[n]["input_ids"].tolist() for n in range(len(dataset))] == expected != []


@pytest.mark.parametrize("train_on", [None, "all"])
def test_olmo_packs_whole_chats_with_their_masks(tmp_path, train_on):
    records = samples.write_jsonl(tmp_path / "chats.jsonl", samples.chats(60))
    options = {"train_on": train_on} if train_on else {}
    chats = varprep.tokenize(records, tokenizer=samples.tiny_tokenizer(), output=tmp_path / "chats", **options)
    lines = exported(chats, to="olmo", output=tmp_path / "out", shard_size=1500)
    config = run_lines(lines, **vars(olmo_core.data))["train"]
    expected = sorted((ids, [*labels, IGNORE]) for ids, labels in shifted_examples(chats))
    dataset = olmo_dataset(config, tmp_path)
    assert len(dataset.paths) > 1 and len(dataset) < 60
    assert olmo_documents(dataset) == expected
    parted_at_every_eos = olmo_documents(olmo_dataset(config, tmp_path, use_array_if_local=None))
    assert len(parted_at_every_eos) > len(expected)


def bridge_datasets(rows, home, eos=EOS):
    """The printed configuration, and the train and validation datasets that Megatron-Bridge builds from it."""
    config = SimpleNamespace(model=SimpleNamespace(), train=SimpleNamespace())
    lines = exported(rows, to="megatron-bridge", output=home / "out", shard_size=1500, compression="zstd")
    run_lines(lines, config=config, GPTSFTDatasetConfig=GPTSFTDatasetConfig, PackedSequenceSpecs=PackedSequenceSpecs)
    config.dataset.finalize()
    builder = GPTSFTDatasetBuilder(config.dataset, SimpleNamespace(eos_id=eos, _tokenizer=None))
    builder.prepare_data()
    train, validation, _ = builder.build()
    assert isinstance(train, GPTSFTPackedParquetDataset)
    return config, train, validation


def bridge_sequences(batch):
    """What the model is given in one collated row: each sequence's inputs, and its labels where there is loss."""
    bounds = batch.get("cu_seqlens_q_padded", batch["cu_seqlens_q"])[0].tolist()
    labels = torch.where(batch["loss_mask"] > 0, batch["labels"], IGNORE)[0].tolist()
    found = []
    for start, stop in itertools.pairwise(bounds):
        if count := int((~batch["padding_mask"][0, start:stop]).sum()):
            assert batch["position_ids"][0, start : start + count].tolist() == list(range(count))
            found.append((batch["tokens"][0, start : start + count].tolist(), labels[start : start + count]))
        assert set(labels[start + count : stop]) <= {IGNORE}
    return found


def all_bridge_sequences(dataset):
    return [found for n in range(len(dataset)) for found in bridge_sequences(dataset.collate_fn([dataset[n]]))]


@pytest.mark.parametrize("multiple", [1, 8])
def test_megatron_bridge_trains_each_chat_alone_on_its_own_labels(examples, tmp_path, multiple):
    rows = varprep.pack(examples / "chats", seq_len=128, align=multiple, overflow="error")
    _, *datasets = bridge_datasets(rows, tmp_path)
    for split, dataset in zip(("train", "validation"), datasets, strict=True):
        expected = [(ids[:-1], labels) for ids, labels in shifted_examples(examples / "chats", split)]
        assert sorted(all_bridge_sequences(dataset)) == sorted(expected)
        for row in (dataset[n] for n in range(len(dataset))):
            dataset.validate_row(0, row["input_ids"], row["loss_mask"], row["seq_boundaries"][:-1])
            assert not ((np.diff(row["seq_boundaries"]) - 1) % multiple).any()


def test_megatron_bridge_reads_a_large_vocabulary(corpus, tmp_path):
    rows = varprep.pack(corpus.folder, seq_len=256, overflow="error")
    _, train, _ = bridge_datasets(rows, tmp_path, corpus.tokenizer.eos_token_id)
    assert sorted(all_bridge_sequences(train)) == sorted((ids[:-1], ids[1:]) for ids in corpus.train)


def test_megatron_bridge_gets_the_planned_steps_even_with_pieces_of_one_token(examples, tmp_path):
    rows = varprep.pack(examples / "text", seq_len=16, strategy="concat")
    run = varprep.repeat_epochs(rows, steps=40, batch_size=2, world_size=2, output=tmp_path / "run")
    assert 1 in samples.provenance(run)["length"].to_pylist()
    config, train, _ = bridge_datasets(run, tmp_path)
    ranks = [
        build_pretraining_data_loader(
            train,
            consumed_samples=0,
            dataloader_type=config.dataset.dataloader_type,
            micro_batch_size=config.train.micro_batch_size,
            num_workers=0,
            data_sharding=True,
            collate_fn=train.collate_fn,
            pin_memory=False,
            data_parallel_rank=rank,
            data_parallel_size=2,
        )
        for rank in range(2)
    ]
    batches = [batch for turn in zip(*ranks, strict=True) for batch in turn]
    assert (config.train.train_iters, config.train.global_batch_size) == (40, 4)
    assert [batch["labels"][batch["loss_mask"] > 0].tolist() for batch in batches] == [
        [label for label in labels if label != IGNORE] for labels in table(run)["labels"].to_pylist()
    ]


def plain(sample):
    return {
        name: value.tolist() if isinstance(value, np.ndarray | np.generic) else value for name, value in sample.items()
    }


@pytest.mark.parametrize(
    ("kind", "stage", "options"),
    [
        ("chats", "sort", {"by": "length"}),
        ("pairs", "sort", {"by": "length"}),
        ("feedback", "sort", {"by": "length"}),
        ("chats", "pack", {"seq_len": 64}),
        ("chats", "pack", {"seq_len": 64, "target": "trl"}),
        ("text", "pack", {"seq_len": 300, "target": "torchtune"}),
        ("text", "pad", {"seq_len": 64}),
        ("feedback", "pad", {"seq_len": 64, "target": "llama-factory"}),
    ],
)
def test_mds_has_the_columns_of_the_folder(examples, tmp_path, kind, stage, options):
    folder = getattr(varprep, stage)(examples / kind, output=tmp_path / "folder", shard_size=5000, **options)
    varprep.export(folder, to="mds", output=tmp_path / "out", shard_size=5000)
    for split in ("train", "validation"):
        dataset = LocalDataset(str(tmp_path / "out"), split)
        assert [plain(dataset[n]) for n in range(len(dataset))] == table(folder, split).to_pylist()
        for file in (shard.raw_data for shard in dataset.shards):
            assert get_hash("xxh128", Path(tmp_path, "out", split, file.basename).read_bytes()) == file.hashes["xxh128"]


def test_mds_holds_weights_and_token_columns_as_arrays(tmp_path):
    examples = varprep.tokenize(
        samples.scored(9), tokenizer=samples.tiny_tokenizer(), output=tmp_path / "examples", **samples.SCORED_COLUMNS
    )
    for folder in (examples.path, varprep.pack(examples, seq_len=32, output=tmp_path / "rows").path):
        varprep.export(folder, to="mds", output=f"{folder}-mds")
        dataset = LocalDataset(f"{folder}-mds", "train")
        assert dataset[0]["top"].shape == (len(dataset[0]["input_ids"]), 2)
        assert [plain(dataset[n]) for n in range(len(dataset))] == table(folder).to_pylist()


def test_mds_holds_kept_columns_and_their_nulls(tmp_path):
    kept = [{"title": "Grüße", "score": 0.5, "good": True}, {"title": None, "score": None, "good": None}]
    records = samples.write_jsonl(tmp_path / "text.jsonl", [{"text": "w1 w2", **values} for values in kept])
    examples = varprep.tokenize(records, tokenizer=samples.tiny_tokenizer(), keep=list(kept[0]))
    varprep.export(examples, to="mds", output=tmp_path / "out")
    dataset = LocalDataset(str(tmp_path / "out"), "train")
    assert [plain(dataset[n]) for n in range(2)] == [{"input_ids": [1, 7, 8, 2], "length": 4, **v} for v in kept]


def test_streaming_serves_a_run_in_order_on_one_node_or_several(corpus, tmp_path):
    rows = varprep.pack(corpus.folder, seq_len=64)
    run = varprep.repeat_epochs(rows, steps=30, batch_size=2, world_size=4, output=tmp_path / "run")
    lines = exported(run, to="mds", output=tmp_path / "out", shard_size=20_000)
    train = run_lines(lines, StreamingDataset=StreamingDataset)["train"]
    assert len(train.shards) > 2
    assert [plain(sample) for sample in train] == table(run).to_pylist()

    def steps(canonical_nodes):
        """The rows of each step, on 2 nodes of 2 ranks."""
        parts = get_partitions(train.partition_algo, 240, canonical_nodes, 2, 2, 1, train.batch_size)
        return np.sort(parts.transpose(3, 0, 1, 2, 4).reshape(30, 8)).tolist()

    assert steps(2) != np.arange(240).reshape(30, 8).tolist()
    assert steps(train.num_canonical_nodes) == np.arange(240).reshape(30, 8).tolist()

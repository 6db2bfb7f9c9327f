"""Exports, read back by megatron-core and datatrove themselves."""

import shlex
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from datasets import load_dataset
from datatrove.utils.dataset import DatatroveFolderDataset
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from megatron.core.datasets.utils import get_blend_from_list
from megatron.core.tokenizers.text.libraries.huggingface_tokenizer import HuggingFaceTokenizer
from transformers import AutoTokenizer

import varprep
from tests import samples
from tests.samples import table
from tests.trainers import exporting
from tests.trainers.exporting import exported
from tests.trainers.pages import follow_page

corpus = exporting.corpus


def prefixes(folder):
    return [str(path.with_suffix("")) for path in sorted(folder.glob("*.idx"))]


def test_megatron_reads_every_example_back(corpus, tmp_path):
    varprep.export(corpus.folder, to="megatron", output=tmp_path / "out", shard_size=3000)
    for split in ("train", "validation"):
        shards = [IndexedDataset(prefix) for prefix in prefixes(tmp_path / "out" / split)]
        assert {shard.index.dtype for shard in shards} == {np.uint16 if corpus.size == 2 else np.int32}
        assert [shard[n].tolist() for shard in shards for n in range(len(shard))] == getattr(corpus, split)


def test_the_files_are_those_of_megatrons_own_builder_for_split_examples(corpus, tmp_path):
    pieces = varprep.truncate(corpus.folder, max_length=32, overflow="split", output=tmp_path / "pieces")
    varprep.export(pieces, to="megatron", output=tmp_path / "out")
    lengths = iter(table(pieces)["length"].to_pylist())
    builder = IndexedDatasetBuilder(str(tmp_path / "own.bin"), np.uint16 if corpus.size == 2 else np.int32)
    for ids in corpus.train:
        while ids:
            builder.add_item(torch.tensor(ids[: (length := next(lengths))]))
            ids = ids[length:]
        builder.end_document()
    builder.finalize(str(tmp_path / "own.idx"))
    assert len(table(pieces)) > len(corpus.train)
    for suffix in (".bin", ".idx"):
        assert next(tmp_path.glob(f"out/train/*{suffix}")).read_bytes() == (tmp_path / f"own{suffix}").read_bytes()


@pytest.mark.parametrize("shard_size", [3000, 10**6])
def test_megatron_trains_for_several_epochs_with_the_printed_settings(corpus, tmp_path, shard_size):
    lines = exported(corpus.folder, to="megatron", output=tmp_path / "out", shard_size=shard_size)
    flags = {flag: values for flag, *values in map(shlex.split, lines)}
    stored = Counter(token for ids in corpus.train for token in ids)
    wanted = [7 * stored.total() // 16, 7 * sum(map(len, corpus.validation)) // 16, 0]  # 3.5 epochs of 8 tokens

    def build(train):
        config = GPTDatasetConfig(
            random_seed=0,
            sequence_length=8,
            blend_per_split=[get_blend_from_list(train), get_blend_from_list(flags["--valid-data-path"]), None],
            tokenizer=SimpleNamespace(
                eod=corpus.tokenizer.eos_token_id, vocab_size=len(corpus.tokenizer), unique_identifiers={}
            ),
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
        )
        return BlendedMegatronDatasetBuilder(GPTDataset, wanted, lambda: True, config).build()

    train, validation, _ = build(flags["--train-data-path"])
    assert len(train) >= wanted[0] and len(validation) >= wanted[1]
    seen = Counter(token for n in range(wanted[0]) for token in train[n]["tokens"].tolist())
    assert seen.keys() == stored.keys()
    assert all(2 * count <= seen[token] <= 4 * count for token, count in stored.items())
    if len(unweighted := prefixes(tmp_path / "out/train")) > 1:
        assert len(build(unweighted)[0]) <= stored.total() // 8
    assert (len(unweighted) > 2) == (shard_size == 3000)


def test_datatrove_serves_exactly_the_planned_steps_with_the_printed_settings(corpus, tmp_path):
    rows = varprep.pack(corpus.folder, seq_len=32, target="nanotron")
    run = varprep.repeat_epochs(rows, steps=150, batch_size=2, world_size=2, output=tmp_path / "run")
    printed = yaml.safe_load("\n".join(exported(run, to="nanotron", output=tmp_path / "out", shard_size=3000)))
    tokens, folder = printed["tokens"], printed["dataset"]["dataset_folder"]
    name, size = next(tmp_path.glob("out/train/*.metadata")).read_text().splitlines()[0].split("|")
    windows = DatatroveFolderDataset(folder, tokens["sequence_length"], token_size=int(size), return_positions=True)

    step = tokens["micro_batch_size"] * tokens["batch_accumulation_per_replica"] * printed["parallelism"]["dp"]
    assert (name, int(size)) == (corpus.name, corpus.size)
    assert len(windows.files) > 10 and len(windows) == tokens["train_steps"] * step == 600
    read = [windows[n] for n in range(len(windows))]
    assert [window["input_ids"].tolist() for window in read] == table(run)["input_ids"].to_pylist()
    lengths = samples.provenance(run)["length"].to_pylist()
    assert torch.cat([window["positions"] for window in read]).tolist() == [n for size in lengths for n in range(size)]
    held_out = DatatroveFolderDataset(str(tmp_path / "out/validation"), 32, token_size=corpus.size)
    assert [held_out[n]["input_ids"].tolist() for n in range(len(held_out))] == table(run, "validation")[0].to_pylist()


@pytest.mark.parametrize("options", [{"add_tokens": ["<new>"]}, {"eos_token": "!"}], ids=str)
def test_the_printed_tokenizer_has_the_datasets_vocabulary_and_end_of_document(tmp_path, options):
    examples = varprep.tokenize([{"text": "a <new> b"}], tokenizer="openai-community/gpt2", **options)
    ids = varprep.open(examples)[0]["input_ids"].tolist()
    words = shlex.split(" ".join(exported(examples, to="megatron", output=tmp_path / "megatron")))
    megatron = HuggingFaceTokenizer(words[words.index("--tokenizer-model") + 1])
    assert (megatron.vocab_size, megatron.eod) == (50257 + len(options.get("add_tokens", ())), ids[-1])

    printed = yaml.safe_load("\n".join(exported(examples, to="nanotron", output=tmp_path / "nanotron")))["dataset"]
    nanotron = AutoTokenizer.from_pretrained(printed["tokenizer_name"])
    assert (len(nanotron), nanotron.eos_token_id) == (printed["vocab_size"], ids[-1])
    assert (
        "|" not in next(tmp_path.glob("nanotron/train/*.metadata")).read_text()
    )  # or nanotron would insist on that one


def test_datatrove_reads_examples_end_to_end(corpus, tmp_path):
    varprep.export(corpus.folder, to="nanotron", output=tmp_path / "out")
    windows = DatatroveFolderDataset(str(tmp_path / "out/train"), 32, token_size=corpus.size)
    stream = [token for ids in corpus.train for token in ids]
    read = [token for n in range(len(windows)) for token in windows[n]["input_ids"].tolist()]
    assert read == stream[: len(stream) // 33 * 33]


def test_the_printed_line_loads_a_parquet_export(examples, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (line,) = exported(examples / "chats", to="parquet", output=tmp_path / "out", shard_size=2000)
    exec(line, names := {"load_dataset": load_dataset})
    for split in ("train", "validation"):
        assert names["rows"][split].to_list() == table(examples / "chats", split).to_pylist()


def test_the_page_on_exports_runs(shell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    assert len(follow_page("reference/exports.md", shell, tmp_path)["documents"]) == 200

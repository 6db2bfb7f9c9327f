"""EasyContext and nanotron need GPUs. These run the libraries that they read data with, called as they call them."""

import argparse
import random
import shlex
from collections import Counter

import datasets
import numpy as np
import pytest
import torch
import yaml
from datatrove.utils.dataset import DatatroveFolderDataset
from torch.utils.data import DataLoader
from transformers import default_data_collator

from tests import samples
from tests.samples import table
from tests.trainers import instructions, tiny


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def easycontext_batches(command):
    """The batches that `train.py` would load for this command line, unshuffled."""
    parser = argparse.ArgumentParser()
    for flag in ("--dataset", "--parallel_mode"):
        parser.add_argument(flag)
    for flag in ("--seq-length", "--batch-size", "--gradient-accumulate-every", "--max-train-steps"):
        parser.add_argument(flag, type=int)
    options = parser.parse_args(shlex.split(command.replace("\\\n", ""), comments=True)[1:])
    rows = datasets.load_dataset(options.dataset, cache_dir="cache")["train"]
    batches = [batch["input_ids"] for batch in DataLoader(rows, options.batch_size, collate_fn=default_data_collator)]
    assert len(batches) == options.max_train_steps * options.gradient_accumulate_every
    assert {batch.shape for batch in batches} == {(options.batch_size, options.seq_length + 1)}
    return batches


def test_failure_easycontext_stacks_two_books(shell, tmp_path):
    rng = random.Random(0)
    books = [" ".join(rng.choices(samples.WORDS, k=length - 2)) for length in (33_921, 39_205)]
    naive = datasets.Dataset.from_dict({"input_ids": [samples.ids_of(book) for book in books]})
    with pytest.raises(ValueError, match=r"expected sequence of length 33921 at dim 1 \(got 39205\)"):
        next(iter(DataLoader(naive, 2, collate_fn=default_data_collator)))

    records = samples.write_jsonl(tmp_path / "books.jsonl", [{"text": book} for book in books])
    shell(instructions.sample("easycontext", records, "run"))
    (batch,) = easycontext_batches(instructions.settings("run"))
    text = [token for ids in naive["input_ids"] for token in ids]
    assert sorted(batch.tolist()) == sorted([text[:32_769], text[32_769 : 2 * 32_769]])
    assert [chunk.shape for chunk in batch[:, :-1].chunk(2 * 8, dim=1)] == [(2, 2048)] * 16


@torch.no_grad()
def test_the_easycontext_docs_give_rows_that_train_every_token(examples, model_folder, tmp_path):
    (command,) = instructions.follow("EasyContext", examples, tmp_path)
    assert not instructions.missing_from(command, instructions.settings("run", "run"))
    model, text = tiny.load(model_folder), table(examples / "text")["input_ids"].combine_chunks().flatten().to_pylist()
    windows = [text[start : start + 65] for start in range(0, len(text), 65)]
    for batch in easycontext_batches(command):
        assert all(row in windows for row in batch.tolist())
        shifted = torch.nn.functional.cross_entropy(model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())
        one_by_one = torch.stack([model(row[None], labels=row[None]).loss for row in batch]).mean()
        assert abs(shifted - one_by_one) < tiny.TOLERANCE


def nanotron_windows(config):
    """The windows that nanotron's steps would ask datatrove's reader for, and how many more it holds."""
    tokens = config["tokens"]
    step = tokens["micro_batch_size"] * tokens["batch_accumulation_per_replica"] * config["parallelism"]["dp"]
    reader = DatatroveFolderDataset(config["dataset"]["dataset_folder"], tokens["sequence_length"], "*.ds")
    windows = [reader[number]["input_ids"].tolist() for number in range(tokens["train_steps"] * step)]
    return windows, len(reader) - len(windows)


def test_failure_nanotron_runs_out_after_one_epoch(shell, tmp_path):
    records = samples.texts(200)
    summary = shell(
        instructions.sample(
            "nanotron", samples.write_jsonl(tmp_path / "texts.jsonl", records), "run", SEQ_LEN=64, STEPS=30, GPUS=2
        )
    ).stderr
    config = yaml.safe_load(summary.split("train with:\n")[1])

    text = [token for record in records for token in samples.ids_of(record["text"])]
    (tmp_path / "naive").mkdir()
    np.array(text, "<u2").tofile("naive/text.ds")
    with pytest.raises(IndexError):
        nanotron_windows(config | {"dataset": {"dataset_folder": "naive"}})

    windows, spare = nanotron_windows(config)
    epoch = [tuple(text[start : start + 65]) for start in range(0, len(text) - 64, 65)]
    assert (len(windows), spare) == (30 * 4 * 2, 0)
    assert 3 * len(epoch) < len(windows) < 4 * len(epoch)
    served = Counter(map(tuple, windows))
    assert served.keys() == set(epoch)
    assert set(served.values()) == {3, 4}


def test_the_nanotron_docs_give_the_printed_settings_and_exactly_the_run(examples, tmp_path):
    (snippet,) = instructions.follow("nanotron", examples, tmp_path)
    assert yaml.safe_load(snippet) == yaml.safe_load(instructions.settings("run").replace("EXPORT", "exported"))
    assert nanotron_windows(yaml.safe_load(snippet)) == (table("run")["input_ids"].to_pylist(), 0)

"""A model with learned positions, and prompts that are longer than they go."""

import math
import random

import datasets
import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from tests import samples
from tests.samples import EOS, IGNORE, manifest
from tests.trainers import hugging, instructions, tiny

WIDTH = 2048


def test_failure_examples_longer_than_the_model(shell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    sizes = {"n_positions": WIDTH, "n_embd": 16, "n_layer": 1, "n_head": 1, "attn_pdrop": 0}
    GPT2LMHeadModel(GPT2Config(vocab_size=tiny.VOCABULARY, eos_token_id=EOS, **sizes)).save_pretrained("model")
    rng = random.Random(0)
    prompts = [" ".join(rng.choices(samples.WORDS, k=words)) for words in (2883, 2500, 2300, 2100, 9, 700, 40, 2883)]
    records = [{"prompt": prompt, "completion": " w1" * 20} for prompt in prompts]
    shell(instructions.sample("code-model", samples.write_jsonl(tmp_path / "code.jsonl", records), "run", GPUS=1))
    code = instructions.settings("run")

    def naive(width):
        """Every example padded, or cut on the right, to one width."""
        rows = []
        for record in records:
            ids = samples.ids_of(record["prompt"] + record["completion"])
            labels = [IGNORE] * (len(ids) - 21) + ids[-21:]
            rows.append({"input_ids": (ids + [EOS] * width)[:width], "labels": (labels + [IGNORE] * width)[:width]})
        return lambda folder: {"train": datasets.Dataset.from_list(rows)}

    with pytest.raises(IndexError, match="index out of range"):
        hugging.train(code, "model", load=naive(2905))
    assert math.isnan(hugging.train(code, "model", load=naive(WIDTH))["losses"][0])

    report = hugging.train(code, "model")
    assert [(len(batch), len(batch[0])) for batch in report["batches"]] == [(4, WIDTH)] * 2
    assert [0 < loss < math.inf for loss in report["losses"]] == [True, True]
    assert manifest("run")["splits"]["train"]["trained_tokens"] == 21 * len(records)

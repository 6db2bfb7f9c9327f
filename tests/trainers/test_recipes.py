"""The recipes for trainers that no other test follows. Unsloth, torchtitan and verl are not installed."""

import sys
import types
from dataclasses import dataclass

import pytest
import torch

from tests.samples import table
from tests.trainers import handing, hugging, instructions, tiny


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_one_call_trains_and_passes_the_check(examples, model_folder, tmp_path):
    (code,) = instructions.follow("One call", examples, tmp_path)
    (check,) = instructions.snippets("Checking a trainer that you built")
    report = hugging.train(code.partition("trainer.train()")[0] + check, model_folder, names={})
    assert [row for batch in report["batches"] for row in batch] == table("run")["input_ids"].to_pylist()


def test_the_own_loop_reaches_the_end_of_the_run(examples, model_folder, tmp_path):
    (code,) = instructions.follow("Your own loop", examples, tmp_path)
    exec(code, names := {"model": tiny.load(model_folder)})
    assert (names["state"]["step"], names["state"]["row"]) == (10, 20)


def test_the_unsloth_recipe_trains_the_planned_rows_in_plain_trl(examples, model_folder, tmp_path):
    (code,) = instructions.follow("Unsloth", examples, tmp_path)
    report = hugging.train(code, model_folder, names={}, check="run")
    expected, _ = handing.one_by_one(tiny.load(model_folder), table("run").to_pylist()[:2])
    assert (report["steps"], report["losses"][0]) == (10, pytest.approx(expected, abs=tiny.TOLERANCE))


def test_the_torchtitan_recipe_gives_flat_tokens_with_shifted_labels_and_resumes(
    examples, model_folder, tmp_path, monkeypatch
):
    class BaseDataLoader:
        @dataclass(kw_only=True, slots=True)
        class Config:
            pass

    stand_in = types.SimpleNamespace(BaseDataLoader=BaseDataLoader)
    monkeypatch.setitem(sys.modules, "torchtitan.components.data.loader", stand_in)
    (code,) = instructions.follow("torchtitan", examples, tmp_path)
    exec(code, names := {"__name__": "builtins"})
    given = {"dp_rank": 0, "dp_world_size": 1, "tokenizer": None, "max_context_length": 64, "num_tokens_per_batch": 128}
    first, second = (names["Run"](config=names["Run"].Config(), **given) for _ in range(2))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    inputs, labels = next(iter(second))

    model, ids = tiny.load(model_folder), inputs["input"]
    logits = model(ids[None], position_ids=inputs["positions"][None], use_cache=False).logits[0]
    rows = {name: torch.tensor(values) for name, values in table("run").slice(2, 2).to_pydict().items()}
    expected = model(**rows, use_cache=False).loss.item()
    assert ids.shape == labels.shape == (128,)
    assert torch.nn.functional.cross_entropy(logits, labels).item() == pytest.approx(expected, abs=tiny.TOLERANCE)


@torch.no_grad()
def test_the_verl_recipe_gives_the_loss_of_the_examples_under_verls_formula(examples, model_folder, tmp_path):
    code, overrides = instructions.follow("verl", examples, tmp_path)
    exec(code, names := {})
    settings, model = dict(word.split("=") for word in overrides.split()), tiny.load(model_folder)
    dataset = names[settings["data.custom_cls.name"]](parquet_files=settings["data.train_files"], tokenizer=None)
    items = [dataset[number] for number in range(len(dataset))]
    logits = torch.cat([model(x["input_ids"][None], position_ids=x["position_ids"][None]).logits[0] for x in items])
    ids, mask = (torch.cat([item[name] for item in items]).roll(-1) for name in ("input_ids", "loss_mask"))
    loss = (torch.nn.functional.cross_entropy(logits, ids, reduction="none") * mask).sum() / mask.sum()
    assert loss.item() == pytest.approx(tiny.loss_one_by_one(model_folder, "short"), abs=tiny.TOLERANCE)

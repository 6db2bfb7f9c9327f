"""transformers' `Trainer` and TRL's trainers, each built by the settings on the dataset's card."""

import math
import re

import pytest

import varprep
from tests.samples import EOS, table
from tests.trainers import hugging, instructions, tiny


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def miss(code, model_folder, examples):
    return abs(hugging.train(code, model_folder)["mean_loss"] - tiny.loss_one_by_one(model_folder, examples))


@pytest.mark.parametrize("kind", ["text", "chats"])
@pytest.mark.parametrize("stage", ["pack", "pad"])
@pytest.mark.parametrize("target", ["hf", "trl"])
def test_the_loss_on_rows_is_the_loss_on_their_examples(examples, model_folder, target, stage, kind):
    run = tiny.one_batch(stage, examples / kind, target, "run")
    assert miss(instructions.settings(run), model_folder, examples / kind) < tiny.TOLERANCE


def test_the_collator_named_for_flash_attention_gives_the_same_loss(examples, model_folder):
    code = instructions.settings(tiny.one_batch("pack", examples / "chats", "hf", "run"))
    module, name = re.search(r"collate with ([\w.]+)\.(\w+)", code).groups()
    flat = f"from {module} import {name} as default_data_collator\n{code}"
    assert miss(flat, model_folder, examples / "chats") < tiny.TOLERANCE


@pytest.mark.parametrize("kind", ["text", "chats"])
def test_control_the_collator_that_a_tokenizer_brings_leaks(examples, model_folder, kind):
    code = instructions.settings(tiny.one_batch("pack", examples / kind, "hf", "run"))
    leaking = code.replace("data_collator=default_data_collator", "processing_class=tokenizer")
    assert miss(leaking, model_folder, examples / kind) > tiny.LEAK


@pytest.mark.parametrize("kind", ["text", "chats"])
def test_control_positions_alone_leak_in_trl(examples, model_folder, kind):
    tiny.one_batch("pack", examples / kind, "hf", "positions")
    code = instructions.settings(tiny.one_batch("pack", examples / kind, "trl", "run"), '"positions"')
    assert miss(code, model_folder, examples / kind) > tiny.LEAK


def padded(ids, width):
    return ids + [EOS] * (width - len(ids))


def test_dpo_sees_every_pair_in_order_at_one_width(examples, model_folder):
    rows = varprep.pad(examples / "pairs", seq_len=32, target="trl")
    run = varprep.repeat_epochs(rows, epochs=2, batch_size=4, grad_accum=2, output="run")
    report, stored = hugging.train(instructions.settings(run.path), model_folder, check=run), table(run).to_pylist()
    assert report["batches"] == [
        [
            padded(row["prompt_ids"] + row[side], 32)
            for side in ("chosen_ids", "rejected_ids")
            for row in stored[n : n + 4]
        ]
        for n in range(0, 80, 4)
    ]
    assert report["losses"][0] == pytest.approx(math.log(2), abs=tiny.TOLERANCE)


def test_kto_sees_every_row_and_its_mismatch_in_order_at_one_width(examples, model_folder):
    rows = varprep.pad(examples / "feedback", seq_len=32, target="trl")
    run = varprep.repeat_epochs(rows, epochs=2, batch_size=4, output="run")
    seen = [
        row
        for batch in hugging.train(instructions.settings(run.path), model_folder, check=run)["batches"]
        for row in batch
    ]
    assert len(seen) == 2 * len(table(run))
    for column in ("completion_ids", "KL_completion_ids"):
        remaining = iter(seen)
        assert all(padded(row["prompt_ids"] + row[column], 32) in remaining for row in table(run).to_pylist())


@pytest.mark.parametrize("target", ["hf", "trl"])
def test_buckets_reach_the_model_at_their_own_widths(examples, model_folder, target):
    rows = varprep.pad(examples / "text", seq_len=48, target=target)
    run = varprep.repeat_epochs(rows, epochs=1, batch_size=4, buckets="16,32", output="run")
    batches = hugging.train(instructions.settings(run.path), model_folder, check=run)["batches"]
    assert [row for batch in batches for row in batch] == table(run)["input_ids"].to_pylist()
    assert {len(batch[0]) for batch in batches} == {16, 32, 48}


def test_rows_that_are_no_run_keep_their_sort(examples, model_folder):
    rows = varprep.pad(varprep.sort(examples / "text"), seq_len=48, output="rows")
    batches = hugging.train(instructions.settings(rows.path), model_folder, num_train_epochs=1)["batches"]
    assert [row for batch in batches for row in batch] == table(rows)["input_ids"].to_pylist()


@pytest.mark.parametrize("heading", ["transformers", "TRL: fine-tuning", "TRL: DPO and KTO"])
def test_the_docs_give_the_printed_settings_and_they_train(examples, model_folder, tmp_path, heading):
    (code,) = instructions.follow(heading, examples, tmp_path)
    assert not instructions.missing_from(code, instructions.settings("run"))
    report = hugging.train(code, model_folder, names={}, check="run")
    assert report["steps"] == 10
    assert all(map(math.isfinite, [*report["losses"], report["eval_losses"][0]]))

"""The settings in the summary and on the card are those of this dataset. tests/trainers runs them."""

import json
import logging
import re
import shutil

import pytest

import varprep
from tests.samples import card_settings, table, texts, tiny_tokenizer, write_jsonl

TRAINER = ["max_steps 7", "num_train_epochs 1", "per_device_train_batch_size 3", "gradient_accumulation_steps 5"]
RANKS = "launch on 2 data-parallel ranks"
EXPECTED = {
    "hf": [*TRAINER, RANKS, "train_sampling_strategy sequential", "default_data_collator", "use_cache False"],
    "trl": [*TRAINER, RANKS, "train_sampling_strategy sequential", "skip_prepare_dataset True", "packing False"],
    "llama-factory": [*TRAINER, RANKS, "disable_shuffling true", "neat_packing true", "stage sft", "cutoff_len 32"],
    "torchtune": ["max_steps_per_epoch 7", "epochs 1", "batch_size 3", "accumulation_steps 5", "shuffle False", RANKS],
    "easycontext": ["--max-train-steps 7", "--batch-size 3", "-every 5", "--seq-length 32", "2 GPUs", "data_parallel"],
    "nanotron": ["train_steps 7", "micro_batch_size 3", "per_replica 5", "dp 2", "sequence_length 32"],
    "axolotl": ["max_steps 7", "num_epochs 1", "micro_batch_size 3", "steps 5", "curriculum_sampling true", RANKS],
}
ONE_CALL = {
    "hf": 'Trainer(**trainer_inputs("{}", model, TrainingArguments())).train()',
    "trl": 'SFTTrainer(**trainer_inputs("{}", model, SFTConfig())).train()',
}


def in_rows(examples, target, **options):
    return (varprep.pad if target == "axolotl" else varprep.pack)(examples, seq_len=32, target=target, **options)


@pytest.mark.parametrize("target", EXPECTED)
def test_a_run_names_its_steps_layout_and_order(examples, tmp_path, caplog, target):
    rows, out = in_rows(examples["text"], target), tmp_path / "run"
    with caplog.at_level(logging.INFO, "varprep"):
        varprep.repeat_epochs(rows, steps=7, batch_size=3, world_size=2, grad_accum=5, output=out)
    assert len(table(out)) == 7 * 3 * 2 * 5
    summary = [line.strip() for line in caplog.messages[caplog.messages.index("train with:") + 1 :]]
    if target in ONE_CALL:
        assert summary[-1] == ONE_CALL[target].format(out)
    else:
        assert summary == card_settings(out)
    plain = re.sub(r'[\s=:"]+', " ", " ".join(card_settings(out)))
    assert [setting for setting in EXPECTED[target] if setting not in plain] == []


@pytest.mark.parametrize("target", EXPECTED)
def test_rows_that_are_no_run_and_hold_nothing_out_say_nothing_of_either(tmp_path, target):
    examples = varprep.tokenize(write_jsonl(tmp_path / "in.jsonl", texts(20)), tokenizer=tiny_tokenizer())
    in_rows(examples, target, output=tmp_path / "rows")
    assert not re.search("steps|epochs|eval|validation|sequential", " ".join(card_settings(tmp_path / "rows")))


@pytest.mark.parametrize(
    ("target", "kind", "setting"),
    [
        ("trl", "pairs", "DPOTrainer"),
        ("trl", "unpaired", "KTOTrainer"),
        ("llama-factory", "pairs", "stage: dpo"),
        ("llama-factory", "unpaired", "stage: kto"),
        ("hf", "pairs", "a loop of your own"),
    ],
)
def test_preference_data_names_its_method(examples, tmp_path, target, kind, setting):
    varprep.pad(examples[kind], seq_len=32, target=target, output=tmp_path / "rows")
    assert setting in " ".join(card_settings(tmp_path / "rows"))


@pytest.mark.parametrize("config", [{"is_encoder_decoder": True}, {"architectures": ["BertForMaskedLM"]}])
def test_no_settings_are_given_for_a_model_that_is_no_decoder(tmp_path, caplog, config):
    folder = shutil.copytree(tiny_tokenizer(), tmp_path / "tokenizer")
    (folder / "config.json").write_text(json.dumps(config))
    examples = varprep.tokenize(write_jsonl(tmp_path / "in.jsonl", texts(20)), tokenizer=folder)
    with caplog.at_level(logging.INFO, "varprep"):
        varprep.pad(examples, seq_len=32, output=tmp_path / "rows")
    assert "decoder-only" in caplog.text
    assert "Trainer" not in caplog.text + (tmp_path / "rows" / "README.md").read_text()


@pytest.mark.parametrize(("kind", "options"), [("text", {"loss_weights": "example"}), ("pairs", {})])
def test_rows_that_plain_settings_would_train_wrongly_get_only_the_one_call(examples, tmp_path, kind, options):
    varprep.pack(examples[kind], seq_len=128, output=tmp_path / "rows", **options)
    assert "trainer_inputs(FOLDER" in card_settings(tmp_path / "rows")[-1]

"""Preference training scores what inference scores, and the reference model scores each pair once."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from datasets import load_from_disk

import varprep
from tests import samples
from tests.samples import IGNORE, table
from tests.targets.test_answer_masks import UNMASKED, tokenized, written
from tests.trainers import families, handing, tiny
from varprep.integrations import trl as ours
from varprep.integrations.transformers import check_trainer

ONE_STEP = {"epochs": 1, "batch_size": 4, "grad_accum": 2}
OPEN_ENDED = (
    "<s>{% for message in messages %}<{{ message.role }}> {{ message.content }} {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
"""As in GLM's template, only the next turn ends a turn."""


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.mark.parametrize("way", ["padded", "packed", "precomputed", "from disk"])
def test_dpo_scores_only_the_assistants_tokens(model_folder, tmp_path, way):
    records, model, reference = samples.long_answers(8), tiny.load(model_folder), families.build("llama")
    pairs = [[written(pair["prompt"], pair[name]) for name in ("chosen", "rejected")] for pair in records]
    expected = handing.dpo_loss_of_sides(model, reference, pairs).item()
    if way == "packed":
        rows = varprep.pack(tokenized(records, tmp_path), seq_len=256)
        run = varprep.repeat_epochs(rows, epochs=1, grad_accum=len(varprep.open(rows)), output="run")
    else:
        rows = varprep.pad(tokenized(records, tmp_path), seq_len=64, target="trl")
        run = varprep.repeat_epochs(rows, **ONE_STEP, output="run")
    if way == "from disk":
        args = handing.arguments("DPO", max_steps=1, per_device_train_batch_size=4, gradient_accumulation_steps=2)
        tokenizer = transformers.AutoTokenizer.from_pretrained("run/.tokenizer", pad_token="</s>")
        trainer = ours.DPOTrainer(model, reference, args, None, load_from_disk("run")["train"], None, tokenizer)
    else:
        settings = {"precompute_ref_log_probs": way == "precomputed"}
        trainer = handing.build("DPO", run, model, {"ref_model": reference}, **settings)
    check_trainer(trainer, run)
    assert trainer.train().training_loss == pytest.approx(expected, abs=tiny.TOLERANCE)


def test_the_summary_gives_the_fill_that_the_trainer_sees(model_folder, shell):
    varprep.tokenize(samples.long_answers(12), tokenizer=samples.tiny_tokenizer(), output="pairs")
    padded = shell("varprep pad pairs --seq-len 128 --target trl -o rows").stderr
    planned = shell("varprep repeat-epochs rows --epochs 2 --batch-size 3 --world-size 2 -o run").stderr
    trainer = handing.build("DPO", "run", tiny.load(model_folder), {"ref_model": families.build("llama")})
    seen = torch.cat([batch["attention_mask"].flatten() for batch in trainer.get_train_dataloader()]).double().mean()
    at_full_width = varprep.stats("rows")["fill"]
    assert at_full_width < seen < 1
    assert f"(at least {at_full_width:.1%} full" in padded and f"({seen:.1%} full" in planned


def test_kto_scores_only_the_assistants_tokens_of_both_completions(model_folder, tmp_path):
    records = samples.long_completions(4)
    rows = varprep.pad(tokenized(records, tmp_path), seq_len=64, target="trl")
    run = varprep.repeat_epochs(rows, epochs=1, batch_size=4, order="keep")
    (batch,) = handing.build("KTO", run, tiny.load(model_folder)).get_train_dataloader()
    for prefix, shift in (("", 0), ("KL_", 1)):
        labels = batch[f"{prefix}input_ids"].masked_fill(batch[f"{prefix}completion_mask"] == 0, IGNORE).tolist()
        for number, record in enumerate(records):
            expected = written(record["prompt"], records[number - shift]["completion"])[1]
            assert labels[number] == expected + [IGNORE] * (len(labels[number]) - len(expected))


def test_pairs_that_a_release_stored_without_masks_train_as_they_did(model_folder):
    rows = load_from_disk(shutil.copytree(UNMASKED / "pairs", "pairs"))["train"]
    model, reference = tiny.load(model_folder), families.build("llama")
    expected = handing.dpo_one_by_one(model, reference, table("pairs").to_pylist())[0]
    trainer = ours.DPOTrainer(
        model, reference, handing.arguments("DPO", max_steps=1), None, rows, None, tiny.tokenizer()
    )
    assert trainer.train().training_loss == pytest.approx(expected, abs=tiny.TOLERANCE)


@pytest.mark.parametrize(
    "template", [samples.TEMPLATE.replace("</s>", "</s> w299 "), OPEN_ENDED], ids=["ended", "open"]
)
def test_a_reward_is_trained_where_the_saved_model_reads_it(model_folder, tmp_path, template):
    records = samples.long_answers(8)
    (tmp_path / "template.jinja").write_text(template)
    examples = varprep.tokenize(records, tokenizer=samples.tiny_tokenizer(), chat_template="template.jinja")
    run = varprep.repeat_epochs(varprep.pad(examples, seq_len=64, target="trl"), **ONE_STEP)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model_folder, num_labels=1)
    trainer = handing.build("Reward", run, model, learning_rate=0)
    check_trainer(trainer, run)
    loss = trainer.train().training_loss
    trainer.save_model("saved")

    scorer = transformers.pipeline("text-classification", "saved", function_to_apply="none")

    def score(pair, name):
        text = scorer.tokenizer.apply_chat_template(pair["prompt"] + pair[name], tokenize=False)
        return scorer(text, add_special_tokens=False)[0]["score"]

    margins = torch.tensor([score(pair, "chosen") - score(pair, "rejected") for pair in records])
    assert loss == pytest.approx(-torch.nn.functional.logsigmoid(margins).mean().item(), abs=tiny.TOLERANCE)


def test_the_reference_scores_a_pair_once_however_many_epochs_hold_it(model_folder):
    examples = varprep.tokenize(samples.pairs(8), tokenizer=samples.tiny_tokenizer())
    run = varprep.repeat_epochs(varprep.pad(examples, seq_len=64, target="trl"), epochs=3, batch_size=4)
    losses, scored = {}, {}
    for precompute in (False, True):
        reference, sides = families.build("llama"), scored.setdefault(precompute, [])
        reference.get_input_embeddings().register_forward_pre_hook(lambda _, ids, sides=sides: sides.extend(ids[0]))
        settings = {"precompute_ref_log_probs": precompute, "learning_rate": 1e-3}
        trainer = handing.build("DPO", run, tiny.load(model_folder), {"ref_model": reference}, **settings)
        losses[precompute] = handing.train(trainer)["losses"]
    assert (len(scored[False]), len(scored[True])) == (3 * 2 * 8, 2 * 8)
    assert losses[True] == pytest.approx(losses[False], abs=tiny.TOLERANCE)


@pytest.mark.parametrize("model_is", ["fine-tuned", "resized", "from a config"])
@pytest.mark.parametrize(
    ("name", "make", "even"), [("DPO", samples.pairs, math.log(2)), ("KTO", samples.unpaired, 0.5)]
)
def test_the_reference_is_the_model_as_it_is_given(examples, model_folder, name, make, even, model_is):
    """`even` is the loss of a model that equals its reference."""
    model = families.build("llama") if model_is == "from a config" else tiny.load(model_folder)
    template = "chatml" if model_is == "resized" else None
    if model_is == "resized":
        model.resize_token_embeddings(tiny.VOCABULARY + 2)
    elif model_is == "fine-tuned":
        chats = varprep.repeat_epochs(varprep.pad(examples / "chats", seq_len=64), steps=1)
        handing.build("SFT", chats, model, learning_rate=0.03).train()
    records = samples.long_answers(4, most=1) if template and name == "DPO" else make(4)
    tokenized_records = varprep.tokenize(records, tokenizer=samples.tiny_tokenizer(), chat_template=template)
    run = varprep.repeat_epochs(varprep.pad(tokenized_records, seq_len=96, target="trl"), epochs=2, batch_size=4)
    first, second = handing.train(handing.build(name, run, model, learning_rate=0.01))["losses"]
    assert first == pytest.approx(even, abs=tiny.TOLERANCE)
    assert abs(second - even) > tiny.LEAK


@pytest.mark.parametrize(("name", "store"), [("DPO", "pairs"), ("KTO", "feedback")])
def test_a_reference_that_reads_the_ids_otherwise_is_refused(examples, model_folder, name, store):
    rows, folder = varprep.pad(examples / store, seq_len=64, target="trl"), shutil.copytree(model_folder, "other")
    definition = json.loads(Path("other/tokenizer.json").read_text())
    definition["model"]["vocab"] |= {"w0": 7, "w1": 6}
    Path("other/tokenizer.json").write_text(json.dumps(definition))
    for reference, message in [
        (tiny.load(folder), "tokenizer of ref_model, other, gives other meanings to 2 ids"),
        (families.build("llama", vocab_size=300), "ref_model has 300 embeddings"),
    ]:
        with pytest.raises(varprep.VarprepError, match=message):
            handing.build(name, rows, tiny.load(model_folder), {"ref_model": reference})
    inputs = handing.trainer_inputs(rows, tiny.load(folder), handing.arguments(name), new_tokenizer=True)
    handing.TRAINERS[name][0](**inputs, ref_model=tiny.load(folder))

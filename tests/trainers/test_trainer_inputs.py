"""`trainer_inputs` in one process: the planned rows reach the model, and what would change them is refused."""

import math

import pytest
import tomllib
import torch
import transformers
import trl
from datasets import Dataset, load_from_disk
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, PromptTuningConfig, get_peft_model

import varprep
from tests import samples
from tests.samples import table
from tests.trainers import families, handing, tiny
from tests.trainers.instructions import ROOT
from varprep.integrations import least_versions
from varprep.integrations.torch import loader
from varprep.integrations.trainer.lazy_dataset import LazyDataset
from varprep.integrations.transformers import check_trainer, trainer_inputs

LAYOUT = {"batch_size": 2, "world_size": 2, "grad_accum": 2}


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def run(examples, tmp_path_factory):
    rows = varprep.pack(examples / "chats", seq_len=64)
    return varprep.repeat_epochs(rows, steps=4, **LAYOUT, output=tmp_path_factory.mktemp("run") / "run").path


def rows_seen(report):
    return [row for batch in report["batches"] for row in batch]


@pytest.mark.parametrize("stage", ["pack", "pad"])
@pytest.mark.parametrize("target", ["hf", "trl"])
@pytest.mark.parametrize("name", ["Trainer", "SFT"])
def test_either_trainer_gets_the_loss_of_the_examples_from_either_target(examples, model_folder, name, target, stage):
    run = tiny.one_batch(stage, examples / "chats", target, "run")
    trainer = handing.build(name, run, tiny.load(model_folder))
    check_trainer(trainer, run)
    expected = tiny.loss_one_by_one(model_folder, examples / "chats")
    assert trainer.train().training_loss == pytest.approx(expected, abs=tiny.TOLERANCE)
    assert math.isfinite(trainer.evaluate()["eval_loss"])


@pytest.mark.parametrize(
    ("settings", "batch_size"),
    [
        ({}, 2),
        ({"per_device_train_batch_size": 4}, 4),
        ({"gradient_accumulation_steps": 8, "dataloader_num_workers": 2}, 1),
        ({"max_steps": 4, "num_train_epochs": 1, "train_sampling_strategy": "sequential"}, 2),
    ],
)
def test_a_run_planned_for_two_ranks_trains_once_and_in_order_on_one(run, model_folder, settings, batch_size):
    report = handing.train(handing.build("Trainer", run, tiny.load(model_folder), **settings))
    assert rows_seen(report) == table(run)["input_ids"].to_pylist()
    assert (report["steps"], {len(batch) for batch in report["batches"]}) == (4, {batch_size})


@pytest.mark.parametrize("form", ["unsaved", "indexed", "linked", "url", "indexed url"])
@pytest.mark.parametrize(("name", "workers"), [("Trainer", 2), ("SFT", 0)])
def test_every_layout_and_place_gives_the_same_rows(examples, model_folder, tmp_path, form, name, workers):
    tokens = varprep.convert(examples / "chats", layout="indexed", output="tokens")
    run = varprep.repeat_epochs(varprep.pack(tokens, seq_len=64), steps=4, **LAYOUT)
    expected = table(run.save("rendered"))["input_ids"].to_pylist()
    if form != "unsaved":
        output = f"memory://{tmp_path.name}/run" if "url" in form else "run"
        run = run.save(output, layout="rendered" if form == "url" else form.split()[0], workers=1).path
    trainer = handing.build(name, run, tiny.load(model_folder), dataloader_num_workers=workers * ("url" not in form))
    check_trainer(trainer, run)
    assert rows_seen(handing.train(trainer)) == expected
    assert math.isfinite(trainer.evaluate()["eval_loss"])
    batches = loader(run, num_workers=workers * ("url" not in form))
    assert [row for batch in batches for row in batch["input_ids"].tolist()] == expected


@given(st.lists(st.tuples(st.integers(0, 31), st.integers(0, 9), st.integers(1, 3), st.integers(1, 6)), max_size=4))
def test_reading_ahead_never_changes_a_row(run, walks):
    rows, expected = LazyDataset.of(varprep.open(run)), table(run)["input_ids"].to_pylist()
    for first, distance, size, count in walks:
        for start in (first + n * distance for n in range(count)):
            numbers = [number % len(rows) for number in range(start, start + size)]
            assert [row["input_ids"].tolist() for row in rows.__getitems__(numbers)] == [expected[n] for n in numbers]


@pytest.mark.parametrize("target", ["hf", "trl"])
def test_the_summarys_one_call_trains(examples, model_folder, shell, target):
    summary = shell(
        f"varprep pack {examples}/text --seq-len 64 --target {target} -q | varprep repeat-epochs --steps 2 -o run"
    )
    code = "\n".join(line.strip() for line in summary.stderr.split("train with:\n")[1].splitlines())
    names = {
        "Trainer": transformers.Trainer,
        "SFTTrainer": trl.SFTTrainer,
        "TrainingArguments": handing.arguments,
        "SFTConfig": lambda: handing.arguments("SFT"),
    }
    model = tiny.load(model_folder)
    exec(code, names | {"model": model})
    assert not torch.equal(handing.weights_of(model), handing.weights_of(tiny.load(model_folder)))


@pytest.mark.parametrize(("target", "name"), [("hf", "Trainer"), ("trl", "Trainer"), ("trl", "SFT")])
def test_the_arguments_may_be_left_out(examples, model_folder, target, name):
    run = tiny.one_batch("pack", examples / "text", target, "run")
    loss = handing.TRAINERS[name][0](**trainer_inputs(run, tiny.load(model_folder))).train().training_loss
    assert loss == pytest.approx(tiny.loss_one_by_one(model_folder, examples / "text"), abs=tiny.TOLERANCE)


def test_rows_that_are_no_run_leave_the_steps_to_the_user_and_keep_a_sort(examples, model_folder):
    rows = varprep.pad(varprep.sort(examples / "text"), seq_len=48, output="rows")
    trainer = handing.build("Trainer", rows, tiny.load(model_folder), num_train_epochs=2)
    check_trainer(trainer, rows)
    assert rows_seen(handing.train(trainer)) == 2 * table(rows)["input_ids"].to_pylist()


def phases(examples, second_batch_size):
    narrow, wide = (varprep.pack(examples / "chats", seq_len=width) for width in (64, 128))
    first = varprep.repeat_epochs(narrow, steps=2, batch_size=4)
    second = varprep.repeat_epochs(wide, steps=3, batch_size=second_batch_size, grad_accum=2)
    return varprep.join([first, second], allow_repeats=True, output="run").path


def test_phases_of_one_step_size_train_at_their_own_widths(examples, model_folder):
    run = phases(examples, second_batch_size=2)
    assert "trainer_inputs" in samples.card_settings(run)[-1]
    trainer = handing.build("Trainer", run, tiny.load(model_folder))
    check_trainer(trainer, run)
    report = handing.train(trainer)
    assert rows_seen(report) == table(run)["input_ids"].to_pylist()
    assert [(len(batch), len(batch[0])) for batch in report["batches"]] == [(2, 64)] * 4 + [(2, 128)] * 6
    assert math.isfinite(trainer.evaluate()["eval_loss"])


def test_buckets_train_and_evaluate(examples, model_folder):
    run = varprep.repeat_epochs(varprep.pad(examples / "text", seq_len=48), epochs=1, batch_size=4, buckets="16,32")
    trainer = handing.build("Trainer", run, tiny.load(model_folder))
    assert {len(row) for row in rows_seen(handing.train(trainer))} == {16, 32, 48}
    assert math.isfinite(trainer.evaluate()["eval_loss"])


def test_a_change_of_step_size_is_refused_and_the_loader_follows_it(examples, model_folder):
    run = phases(examples, second_batch_size=1)
    with pytest.raises(varprep.UsageError, match=r"4 and 2 rows a step.*torch\.loader"):
        handing.build("Trainer", run, tiny.load(model_folder))
    assert samples.card_settings(run)[-1] == "batches = loader(FOLDER)"
    first, second = loader(run), loader(run)
    shapes = [batch["input_ids"].shape for _, batch in zip(range(4), first, strict=False)]
    second.load_state_dict(first.state_dict())
    assert shapes + [batch["input_ids"].shape for batch in second] == [(4, 64)] * 2 + [(1, 128)] * 6


@pytest.mark.parametrize("name", ["Trainer", "SFT"])
def test_a_peft_model_trains_its_adapter(examples, model_folder, name):
    run = tiny.one_batch("pack", examples / "chats", "hf", "run")
    model = get_peft_model(tiny.load(model_folder), LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1))
    trainer = handing.build(name, run, model, **handing.PLAIN_DESCENT)
    check_trainer(trainer, run)
    loss, gradients = handing.descend(trainer)
    assert loss == pytest.approx(tiny.loss_one_by_one(model_folder, examples / "chats"), abs=tiny.TOLERANCE)
    assert gradients.any()
    with pytest.raises(varprep.VarprepError, match="crosses"):
        handing.build(name, run, get_peft_model(families.build("bloom"), LoraConfig(task_type="CAUSAL_LM")))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Trainer", {"max_steps": 9}, "max_steps=9 .* Leave it out, or set it to 4"),
        ("Trainer", {"num_train_epochs": 2}, "repeat-epochs"),
        ("Trainer", {"per_device_train_batch_size": 3}, "a divisor of 8"),
        ("Trainer", {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}, "step of 8 rows on 1 rank"),
        ("Trainer", {"train_sampling_strategy": "group_by_length"}, "'sequential'"),
        ("Trainer", {"ignore_data_skip": True}, "again after resuming"),
        ("Trainer", {"auto_find_batch_size": True}, "rows of a step"),
        ("Trainer", {"dataloader_in_order": False}, "change the order"),
        ("Trainer", {"accelerator_config": {"split_batches": True}}, "out of accelerator_config"),
        ("SFT", {"packing": True}, "packing=True"),
        ("SFT", {"max_length": 32}, "max_length=32"),
        ("SFT", {"assistant_only_loss": True}, "--train-on"),
        ("DPO", {}, "Pass TrainingArguments or SFTConfig"),
    ],
)
def test_a_setting_that_contradicts_the_plan_is_refused(run, model_folder, name, settings, message):
    with pytest.raises(varprep.UsageError, match=message):
        handing.build(name, run, tiny.load(model_folder), **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_steps": 8}, "max_steps=8 would not be one pass"),
        ({"train_sampling_strategy": "random"}, "would lose the planned order"),
        ({"gradient_accumulation_steps": 1}, "a step would take 2 rows"),
        ({"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}, "after the trainer was built"),
    ],
)
def test_a_setting_that_is_changed_on_the_trainer_is_refused_by_its_name(run, model_folder, settings, message):
    trainer = handing.build("Trainer", run, tiny.load(model_folder))
    vars(trainer.args).update(settings)
    with pytest.raises(varprep.VarprepError, match=message):
        trainer.train()


def test_a_batch_size_that_is_set_on_the_inputs_is_followed(run, model_folder):
    inputs = trainer_inputs(run, tiny.load(model_folder), handing.arguments())
    inputs["args"].per_device_train_batch_size = 1
    report = handing.train(transformers.Trainer(**inputs))
    assert report["batches"] == [[row] for row in table(run)["input_ids"].to_pylist()]


def test_replaced_inputs_are_checked_and_a_later_trainer_is_left_alone(run, model_folder):
    def train(**parts):
        return handing.build("Trainer", run, tiny.load(model_folder), parts).train().global_step

    with pytest.raises(varprep.VarprepError, match="crosses"):
        train(data_collator=transformers.DataCollatorForSeq2Seq(tiny.tokenizer()))
    with pytest.raises(varprep.VarprepError, match="the trainer has 8 rows"):
        train(train_dataset=load_from_disk(run)["train"].select(range(8)))
    assert train(data_collator=transformers.default_data_collator) == 4
    first = handing.build("Trainer", run, tiny.load(model_folder))
    assert transformers.Trainer(first.model, first.args).processing_class is None


def test_a_prompt_that_the_trainer_adds_is_tested_with_the_model(examples, model_folder):
    """PEFT drops the positions that keep examples apart."""
    adapter = {"peft_config": PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)}
    with pytest.raises(varprep.VarprepError, match=r"a learned prompt.*crosses from one example.*varprep pad"):
        handing.build("SFT", tiny.one_batch("pack", examples / "chats", "hf", "run"), tiny.load(model_folder), adapter)
    padded = tiny.one_batch("pad", examples / "chats", "hf", "padded")
    assert math.isfinite(handing.build("SFT", padded, tiny.load(model_folder), adapter).train().training_loss)


def test_a_model_spread_over_two_gpus_is_taken_and_two_gpus_with_a_copy_each_are_not(run, model_folder):
    """A stand-in: what `from_pretrained(device_map="auto")` and `TrainingArguments` record on such a machine."""
    spread, args = tiny.load(model_folder), handing.arguments()
    spread.hf_device_map, args._n_gpu = {"model": 0, "lm_head": 1}, 2
    report = handing.train(transformers.Trainer(**trainer_inputs(run, spread, args)))
    assert rows_seen(report) == table(run)["input_ids"].to_pylist()
    with pytest.raises(varprep.UsageError, match="one process sees 2 GPUs"):
        transformers.Trainer(**trainer_inputs(run, tiny.load(model_folder), args))


def test_a_trainer_that_deals_out_other_rows_is_stopped_before_its_first_step(run, model_folder):
    class EveryOther(transformers.Trainer):
        def _get_train_sampler(self, dataset):
            return range(0, len(dataset), 2)

    trainer = EveryOther(**trainer_inputs(run, tiny.load(model_folder), handing.arguments()))
    with pytest.raises(varprep.VarprepError, match="did not get the 8 rows of step 0"):
        trainer.train()
    assert torch.equal(handing.weights_of(trainer.model), handing.weights_of(tiny.load(model_folder)))


def test_an_old_library_is_refused_in_one_line(run, model_folder, monkeypatch):
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["trainers"]
    assert sorted(extra) == sorted(f"{name}>={version}" for name, version in least_versions.LEAST.items())
    model, args = tiny.load(model_folder), handing.arguments("SFT")
    monkeypatch.setattr("importlib.metadata.version", {"trl": "1.9.0"}.get)
    with pytest.raises(varprep.VarprepError, match=r"needs trl [\d.]+ or later.* 1\.9\.0 is installed"):
        trainer_inputs(run, model, args)


def test_the_wrong_model_dataset_or_trainer_is_refused(run, examples, model_folder):
    model, args = tiny.load(model_folder), handing.arguments()
    bert = transformers.BertForMaskedLM(transformers.BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=400))
    for dataset, other, message in [
        (run, families.build("llama", vocab_size=300), r"resize_token_embeddings\(306\)"),
        (run, bert, "not a decoder-only"),
        (run, str(model_folder), "Load it"),
        (examples / "chats", model, "varprep pack"),
        (varprep.pack(examples / "chats", seq_len=64, target="torchtune", output="tune"), model, "--target hf"),
        (varprep.pad(examples / "pairs", seq_len=64, output="pairs"), model, "--target trl"),
    ]:
        with pytest.raises(varprep.VarprepError, match=message):
            trainer_inputs(dataset, other, args)
    with pytest.raises(ValueError, match="skip_prepare_dataset"):  # it needs an SFTConfig, and says so itself
        trl.SFTTrainer(**trainer_inputs(run, model, args), processing_class=tiny.tokenizer())


def preference_model(name, model_folder):
    if name != "Reward":
        return tiny.load(model_folder)
    torch.manual_seed(0)
    return transformers.AutoModelForSequenceClassification.from_pretrained(model_folder, num_labels=1)


def losses(trainer):
    return handing.train(trainer)["losses"]


@pytest.mark.parametrize(
    ("name", "make", "settings"),
    [
        ("DPO", samples.pairs, {}),
        ("DPO", samples.pairs, {"precompute_ref_log_probs": True}),
        ("KTO", samples.unpaired, {}),
        ("Reward", samples.pairs, {}),
    ],
)
def test_preference_training_equals_trls_own_on_the_records(model_folder, tmp_path, monkeypatch, name, make, settings):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    records, settings = Dataset.from_list(make(16)), {"learning_rate": 1e-3, **settings}
    layout = {"num_train_epochs": 1, "per_device_train_batch_size": 4, "train_sampling_strategy": "sequential"}
    theirs = getattr(trl, f"{name}Trainer")(
        preference_model(name, model_folder),
        args=handing.arguments(name, **layout, **settings),
        train_dataset=records,
        processing_class=tiny.tokenizer(),
    )
    if name == "KTO":  # it shuffles them once
        records = theirs.train_dataset.select_columns(records.column_names)
    examples = varprep.tokenize(records, tokenizer=samples.tiny_tokenizer())
    run = varprep.repeat_epochs(
        varprep.pad(examples, seq_len=64, target="trl"), epochs=1, batch_size=4, order="keep", output="run"
    )
    mine = handing.build(name, run, preference_model(name, model_folder), **settings)
    check_trainer(mine, run)
    expected = losses(theirs)
    assert losses(mine) == pytest.approx(expected, abs=tiny.TOLERANCE)
    assert len(set(expected)) == 4


def test_trls_own_preference_trainers_are_refused(examples, model_folder):
    run = varprep.pad(examples / "pairs", seq_len=64, target="trl", output="rows")
    for name in ("DPO", "Reward"):
        inputs = trainer_inputs(run, preference_model(name, model_folder), handing.arguments(name))
        with pytest.raises(varprep.UsageError, match=r"varprep\.integrations\.trl"):
            getattr(trl, f"{name}Trainer")(**inputs)


@pytest.mark.parametrize("stage", [varprep.pad, varprep.pack])
def test_a_plain_trainer_is_refused_for_pairs(examples, model_folder, stage):
    rows = stage(examples / "pairs", seq_len=128, target="trl")
    with pytest.raises(varprep.UsageError, match=r"Trainer can't train .* Use varprep\.integrations\.trl\.DPOTrainer"):
        transformers.Trainer(**trainer_inputs(rows, tiny.load(model_folder)))

"""`check_trainer` names the remedy for each usual slip. Right setups pass wherever other tests train on them."""

import pytest
import transformers
import trl
from datasets import load_dataset, load_from_disk
from transformers import DataCollatorForLanguageModeling, DataCollatorForSeq2Seq, DataCollatorWithFlattening

import varprep
from tests.trainers import families, handing, tiny
from varprep.integrations.torch import collate, collate_flat
from varprep.integrations.transformers import check_trainer

RIGHT = {
    "max_steps": 6,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "train_sampling_strategy": "sequential",
}
AS_STORED = {"max_length": None, "dataset_kwargs": {"skip_prepare_dataset": True}}


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def runs(examples, tmp_path_factory):
    home = tmp_path_factory.mktemp("runs")
    for name, rows in {
        "packed": varprep.pack(examples / "chats", seq_len=64),
        "text": varprep.pack(examples / "text", seq_len=64),
        "trl": varprep.pack(examples / "chats", seq_len=64, target="trl"),
        "padded": varprep.pad(examples / "chats", seq_len=64),
        "pairs": varprep.pad(examples / "pairs", seq_len=64, target="trl"),
        "weighted": varprep.pack(examples / "chats", seq_len=64, loss_weights="example"),
    }.items():
        varprep.repeat_epochs(rows, steps=6, batch_size=2, grad_accum=2, output=home / name)
    return home


def trainer(run, family="llama", rows=None, settings=(), **parts):
    parts = {"data_collator": transformers.default_data_collator} | parts
    rows = load_from_disk(run)["train"] if rows is None else rows
    args = handing.arguments(**RIGHT | dict(settings))
    return transformers.Trainer(families.build(family), args, train_dataset=rows, **parts)


def refused(built, run, message):
    with pytest.raises(varprep.VarprepError, match=message):
        check_trainer(built, run)


@pytest.mark.parametrize("run", ["packed", "text", "padded"])
@pytest.mark.parametrize("collator", [transformers.default_data_collator, collate, collate_flat])
def test_right_collators_pass_on_any_reader(runs, run, collator):
    stored = load_from_disk(runs / run)["train"]
    for rows in (stored, stored.with_format("torch"), varprep.open(runs / run)):
        assert check_trainer(trainer(runs / run, rows=rows, data_collator=collator), runs / run) is None


def test_other_right_setups_pass_and_then_train_the_whole_run(runs, examples):
    stream = load_dataset(str(runs / "packed"), split="train", streaming=True)
    for run, built in [
        ("packed", trainer(runs / "packed", rows=stream)),
        ("packed", trainer(runs / "packed", settings={"max_steps": -1, "num_train_epochs": 1})),
        ("padded", trainer(runs / "padded", "mamba", data_collator=None, processing_class=tiny.tokenizer())),
        ("padded", trainer(runs / "padded", data_collator=DataCollatorForSeq2Seq(tiny.tokenizer()))),
    ]:
        check_trainer(built, runs / run)
        seen = [row for batch in handing.train(built)["batches"] for row in batch]
        assert seen == varprep.open(runs / run)[:]["input_ids"].tolist()


def test_rows_that_are_no_run_may_be_shuffled_but_not_relabelled(examples):
    rows, shuffled = (
        varprep.pack(examples / "chats", seq_len=64, output="rows").path,
        {"train_sampling_strategy": "random"},
    )
    check_trainer(trainer(rows, settings=shuffled), rows)
    collator = DataCollatorForLanguageModeling(tiny.tokenizer(), mlm=False)
    refused(trainer(rows, settings=shuffled, data_collator=collator), rows, "changes the labels")


@pytest.mark.parametrize("run", ["packed", "text"])
@pytest.mark.parametrize(
    ("collator", "message"),
    [
        (lambda tokenizer: None, "crosses.*default_data_collator"),
        (DataCollatorForSeq2Seq, "crosses.*default_data_collator"),
        (lambda tokenizer: DataCollatorWithFlattening(), "crosses.*default_data_collator"),
        (lambda tokenizer: DataCollatorForLanguageModeling(tokenizer, mlm=False), "changes the labels"),
    ],
)
def test_a_collator_that_leaks_or_relabels_is_refused(runs, run, collator, message):
    tokenizer = tiny.tokenizer()
    refused(trainer(runs / run, data_collator=collator(tokenizer), processing_class=tokenizer), runs / run, message)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_steps": -1}, "take 18 steps.*Set max_steps=6"),
        ({"max_steps": 5}, "Set max_steps=6"),
        ({"per_device_train_batch_size": 1}, "per_device_train_batch_size=2 and gradient_accumulation_steps=2"),
        ({"gradient_accumulation_steps": 1}, "a step would take 2 rows"),
        ({"train_sampling_strategy": "random"}, 'train_sampling_strategy="sequential"'),
        ({"ignore_data_skip": True}, "Set it to False"),
    ],
)
def test_a_setting_that_leaves_the_plan_is_refused(runs, settings, message):
    refused(trainer(runs / "packed", settings=settings), runs / "packed", message)


def test_other_rows_are_refused(runs):
    run, stored = runs / "packed", load_from_disk(runs / "packed")
    refused(trainer(run, rows=stored["train"].shuffle(seed=0)), run, "unshuffled")
    refused(trainer(run, rows=stored["validation"]), run, "train split has 24")
    refused(trainer(runs / "text"), run, "does not give the planned rows from row 0")


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("qwen3_vl", r"get_text_config\(\).use_cache = False"),
        ("llava", r"get_text_config\(\).use_cache = False"),
        ("qwen2_5_vl", "trainer_inputs"),
        ("mpt", "trainer_inputs"),
        ("qwen3_5", "varprep pad EXAMPLES"),
    ],
)
def test_a_model_that_leaks_with_the_plain_collator_is_refused(runs, family, message):
    built = trainer(runs / "packed", family)
    refused(built, runs / "packed", message)
    if "use_cache" in message:
        built.model.config.get_text_config().use_cache = False
        check_trainer(built, runs / "packed")


def test_too_few_embeddings_are_refused(runs):
    built = trainer(runs / "packed")
    built.model.resize_token_embeddings(300)
    refused(built, runs / "packed", r"resize_token_embeddings\(306\)")


def test_a_trainer_that_would_drop_the_loss_weights_is_refused(runs):
    for settings in ({}, {"remove_unused_columns": False}):
        refused(trainer(runs / "weighted", settings=settings), runs / "weighted", "ignore the rows' loss_weights")


def in_trl(kind, name, run, model, **settings):
    args, rows = handing.arguments(name, **RIGHT | settings), load_from_disk(run)["train"]
    return kind(model, args=args, train_dataset=rows, processing_class=tiny.tokenizer())


def test_trls_slips_are_refused(runs, model_folder):
    def sft(run, **settings):
        return in_trl(trl.SFTTrainer, "SFT", runs / run, tiny.load(model_folder), **settings)

    check_trainer(sft("trl", **AS_STORED), runs / "trl")
    refused(sft("packed", **AS_STORED), runs / "packed", "--target trl")
    refused(sft("padded", max_length=32), runs / "padded", "max_length")
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(model_folder, num_labels=1)
    check_trainer(in_trl(handing.TRAINERS["Reward"][0], "Reward", runs / "pairs", scorer), runs / "pairs")
    refused(
        in_trl(trl.RewardTrainer, "Reward", runs / "pairs", scorer), runs / "pairs", "integrations.trl.RewardTrainer"
    )

"""The reader, the collators and the TRL subclasses, in torch, transformers and TRL."""

import itertools
import warnings

import pytest
import torch
import trl
from datasets import Dataset, load_dataset, load_from_disk
from torch.utils.data import DataLoader
from transformers import (
    AttentionInterface,
    AutoModelForCausalLM,
    DataCollatorWithFlattening,
    Trainer,
    TrainingArguments,
)

import varprep
from tests import samples
from tests.samples import table, tiny_tokenizer
from tests.trainers import tiny
from tests.trainers.pages import follow_page
from varprep.integrations import trl as ours
from varprep.integrations.torch import collate, collate_flat

QUIETLY = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}


def lists(batch):
    return {name: value.tolist() if torch.is_tensor(value) else value for name, value in batch.items()}


@pytest.mark.parametrize(("context", "compression"), [(None, "none"), ("fork", "zstd"), ("spawn", "none")])
def test_a_data_loader_stacks_rows_that_a_loss_takes_with_no_warning(examples, tmp_path, context, compression):
    folder = varprep.pack(
        examples / "chats", seq_len=64, output=tmp_path / "rows", shard_size=4000, compression=compression
    )
    reader = varprep.open(folder)
    reader[0]  # the workers inherit a reader that is in use
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        batches = list(DataLoader(reader, 3, num_workers=1 if context else 0, multiprocessing_context=context))
    assert {name: torch.cat([b[name] for b in batches]).tolist() for name in batches[0]} == table(folder).to_pydict()
    labels = batches[0]["labels"].flatten()
    assert torch.nn.functional.cross_entropy(torch.zeros(len(labels), tiny.VOCABULARY), labels).isfinite()


@pytest.mark.parametrize("collator", [collate, collate_flat])
def test_a_collator_gives_one_batch_whatever_read_the_rows(examples, tmp_path, collator):
    folder = varprep.pack(examples / "chats", seq_len=64, output=tmp_path / "rows").path
    reader, dataset = varprep.open(folder), load_from_disk(folder)["train"]
    expected = collator(next(reader.batches(batch_size=3)))
    for source in (reader, dataset, dataset.with_format("torch"), dataset.with_format("numpy")):
        batch = collator([source[n] for n in range(3)])
        assert lists(batch) == lists(expected)
        assert batch["labels"].dtype == torch.int64


def test_collate_takes_every_kind_of_column_and_pads_nothing(examples, tmp_path):
    packed = varprep.open(varprep.pack(examples / "chats", seq_len=64, target="trl", output=tmp_path / "trl"))
    assert [int(lengths.sum()) for lengths in collate(packed[:3])["seq_lengths"]] == [64] * 3
    feedback = varprep.pad(examples / "feedback", seq_len=64, target="llama-factory", output=tmp_path / "kto").path
    rows = load_from_disk(feedback)["train"][:3]
    assert lists(collate(rows)) == {name: values for name, values in rows.items() if values[0] is not None}
    with pytest.raises(varprep.UsageError, match="can't be stacked"):
        collate(varprep.open(examples / "text")[:5])
    for preferences in (
        feedback,
        examples / "pairs",
        varprep.pad(examples / "feedback", seq_len=64, output=tmp_path / "hf"),
    ):
        with pytest.raises(varprep.UsageError, match="can't be flattened"):
            collate_flat(varprep.open(preferences)[:2])


@pytest.mark.parametrize("kind", ["text", "chats"])
def test_examples_and_padded_rows_flatten_as_in_transformers(examples, tmp_path, kind):
    theirs = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(table(examples / kind).to_pylist())
    for folder in (examples / kind, varprep.pad(examples / kind, seq_len=128, output=tmp_path / "rows")):
        batch = collate_flat(varprep.open(folder)[:])
        assert lists(batch) == lists(theirs)
        assert all(getattr(batch[name], "dtype", int) == getattr(value, "dtype", int) for name, value in theirs.items())


def varlen_attention(module, query, key, value, attention_mask, *, cu_seq_lens_q, max_length_q, **others):
    """Like flash attention's kernel, it knows the boundaries from `cu_seq_lens` alone."""
    spans = [slice(*span) for span in itertools.pairwise(cu_seq_lens_q.tolist())]
    assert max_length_q == max(span.stop - span.start for span in spans)
    attend = torch.nn.functional.scaled_dot_product_attention
    parts = [attend(query[:, :, span], key[:, :, span], value[:, :, span], is_causal=True) for span in spans]
    return torch.cat(parts, dim=2).transpose(1, 2), None


@pytest.mark.parametrize("target", ["hf", "trl", "llama-factory"])
@pytest.mark.parametrize("kind", ["text", "chats"])
@torch.no_grad()
def test_flattened_rows_have_the_loss_of_their_examples(examples, model_folder, tmp_path, kind, target):
    AttentionInterface.register("varlen", varlen_attention)
    batch = collate_flat(
        next(varprep.open(tiny.one_batch("pack", examples / kind, target, tmp_path / "run")).batches())
    )
    expected = tiny.loss_one_by_one(model_folder, examples / kind)
    for attention in ("sdpa", "varlen"):
        model = AutoModelForCausalLM.from_pretrained(model_folder, attn_implementation=attention, use_cache=False)
        assert model(**batch).loss.item() == pytest.approx(expected, abs=tiny.TOLERANCE)
    by_row = {"cu_seq_lens_q": torch.arange(0, batch["labels"].numel() + 1, 128), "max_length_q": 128}
    assert abs(model(**batch | by_row).loss.item() - expected) > tiny.LEAK


@pytest.mark.parametrize("collator", [collate, collate_flat])
def test_trainer_takes_the_reader_and_either_collator(examples, model_folder, tmp_path, collator):
    reader, model = (
        varprep.open(tiny.one_batch("pack", examples / "chats", "hf", tmp_path / "run")),
        tiny.load(model_folder),
    )
    model.config.use_cache = False
    args = TrainingArguments(tmp_path, max_steps=1, per_device_train_batch_size=len(reader), **QUIETLY)
    loss = Trainer(model, args, collator, reader).train().training_loss
    assert loss == pytest.approx(tiny.loss_one_by_one(model_folder, examples / "chats"), abs=tiny.TOLERANCE)


def preference_trainer(module, method, model_folder, home, dataset, **settings):
    settings = {"max_length": 64, "pad_to_multiple_of": 64, "per_device_train_batch_size": 4, **QUIETLY, **settings}
    args = getattr(trl, f"{method}Config")(home, num_train_epochs=1, logging_steps=1, learning_rate=1e-3, **settings)
    trainer = getattr(module, f"{method}Trainer")
    return trainer(str(model_folder), args=args, train_dataset=dataset, processing_class=tiny.tokenizer())


def preference_run(records, home):
    examples = varprep.tokenize(samples.write_jsonl(home / "records.jsonl", records), tokenizer=tiny_tokenizer())
    rows = varprep.pad(examples, seq_len=64, target="trl")
    return varprep.repeat_epochs(rows, epochs=1, batch_size=4, order="keep", output=home / "run", shard_size=4000).path


def as_chats(records):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant", "completion": "assistant"}
    return [
        {name: [{"role": roles[name], "content": value}] if name in roles else value for name, value in record.items()}
        for record in records
    ]


@pytest.mark.parametrize("form", [list, as_chats])
@pytest.mark.parametrize(("method", "make"), [("DPO", samples.pairs), ("KTO", samples.unpaired)])
def test_training_equals_trls_own_on_the_same_records(model_folder, tmp_path, method, make, form):
    records = Dataset.from_list(form(make(16)))
    theirs = preference_trainer(trl, method, model_folder, tmp_path, records, train_sampling_strategy="sequential")
    in_their_order = theirs.train_dataset.select_columns(records.column_names).to_list()  # KTO shuffles them once
    rows = load_from_disk(preference_run(in_their_order, tmp_path))["train"]
    mine = preference_trainer(ours, method, model_folder, tmp_path, rows)

    batches = [[lists(batch) for batch in trainer.get_train_dataloader()] for trainer in (mine, theirs)]
    assert batches[0] == batches[1]
    assert {len(row) for batch in batches[0] for row in batch["input_ids"]} == {64}
    losses = []
    for trainer in (mine, theirs):
        trainer.train()
        losses.append([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    assert losses[0] == pytest.approx(losses[1], abs=tiny.TOLERANCE)
    assert len(set(losses[0])) == 4


def test_streams_and_tensors_give_the_same_batches(model_folder, tmp_path):
    run = preference_run(samples.pairs(16), tmp_path)
    rows, stream = load_from_disk(run)["train"], load_dataset(run, split="train", streaming=True)
    trainers = [
        preference_trainer(ours, "DPO", model_folder, tmp_path, dataset, max_steps=4)
        for dataset in (rows, rows.with_format("torch"), stream)
    ]
    expected, *others = ([lists(batch) for batch in trainer.get_train_dataloader()] for trainer in trainers)
    assert others == [expected] * 2


def test_settings_that_would_change_the_run_are_refused(model_folder, tmp_path):
    run = preference_run(samples.pairs(16), tmp_path)
    rows, stream = load_from_disk(run)["train"], load_dataset(run, split="train", streaming=True)
    for method, dataset, settings, message in [
        ("DPO", rows, {"max_length": 30}, "would cut a row"),
        ("DPO", stream, {"max_length": 30}, "would cut a row"),
        ("DPO", stream, {"dataloader_num_workers": 2}, "load_from_disk"),
        ("DPO", Dataset.from_list(samples.pairs(4)), {}, "has no prompt_ids"),
        ("KTO", rows, {}, "has no completion_ids"),
    ]:
        with pytest.raises(varprep.UsageError, match=message):
            preference_trainer(ours, method, model_folder, tmp_path, dataset, max_steps=4, **settings).train()


def test_the_page_on_the_reader_runs(model_folder, shell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny.load(model_folder)
    follow_page("reference/reader.md", shell, tmp_path, model=model)
    assert not torch.equal(model.lm_head.weight, tiny.load(model_folder).lm_head.weight)

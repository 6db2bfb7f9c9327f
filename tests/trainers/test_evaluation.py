"""The evaluation loss is that of the held-out examples one by one, overall and by source, at any batch size."""

import pytest
import torch
import transformers

import varprep
from tests import samples
from tests.samples import table
from tests.trainers import families, handing, tiny
from tests.trainers.test_step_loss import RULES, weighted_records


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    """Runs of batch size 1, with validation rows of unequal fill. Those of text and chats have both sources."""
    home, stores = tmp_path_factory.mktemp("held-out"), {}
    for name, records, options in [
        ("text", samples.texts(20), {}),
        ("chats", samples.chats(20), {"train_on": "assistant"}),
        ("pairs", samples.long_answers(20), {}),
        ("weighted", weighted_records(), {"weight_column": "weight"}),
    ]:
        path = samples.write_jsonl(home / f"{name}.jsonl", records)
        examples = varprep.tokenize(path, tokenizer=samples.tiny_tokenizer(), **options)
        stores[name] = varprep.split(examples, validation=7, output=home / name)
    both = varprep.mix([stores["text"], stores["chats"]])
    for name, rows in {
        "packed": varprep.pack(both, seq_len=64, source_ids=True),
        "padded": varprep.pad(both, seq_len=64),
        "weighted rows": varprep.pack(stores["weighted"], seq_len=32),
        "padded pairs": varprep.pad(stores["pairs"], seq_len=64, target="trl"),
        "packed pairs": varprep.pack(stores["pairs"], seq_len=160),
    }.items():
        varprep.repeat_epochs(rows, steps=1, grad_accum=2, output=home / name)
    return home


def losses_in(metrics):
    return {name: value for name, value in metrics.items() if name.endswith("_loss")}


def expected_losses(home, run, model):
    def examples(store):
        return table(home / store, "validation").to_pylist()

    if "pairs" in run:
        return {"eval_loss": handing.dpo_one_by_one(model, families.build("llama"), examples("pairs"))[0]}
    if run == "weighted rows":
        ids = [example["input_ids"] for example in examples("weighted")]
        records = [record for record in weighted_records() if record["input_ids"] in ids]
        return {"eval_loss": handing.one_by_one(model, records, RULES["token"])[0]}
    names = [source["name"] for source in varprep.stats(home / run)["sources"]]
    sets = {f"eval_{name}_loss": examples(store) for name, store in zip(names, ["text", "chats"], strict=True)}
    sets["eval_loss"] = examples("text") + examples("chats")
    return {key: handing.one_by_one(model, some)[0] for key, some in sets.items()}


@pytest.mark.parametrize("size", [1, 3, 20])
@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("Trainer", "packed"),
        ("SFT", "packed"),
        ("Trainer", "padded"),
        ("Trainer", "weighted rows"),
        ("SFT", "weighted rows"),
        ("DPO", "padded pairs"),
        ("DPO", "packed pairs"),
    ],
)
def test_the_batch_size_changes_no_loss(held_out, model_folder, name, run, size):
    parts = {"ref_model": families.build("llama")} if name == "DPO" else {}
    trainer = handing.build(name, held_out / run, tiny.load(model_folder), parts, per_device_eval_batch_size=size)
    expected = expected_losses(held_out, run, tiny.load(model_folder))
    assert losses_in(trainer.evaluate()) == pytest.approx(expected, abs=tiny.TOLERANCE)


@pytest.mark.parametrize("way", ["Trainer", "SFT", "subclass"])
def test_a_loss_of_the_users_own_may_divide_by_the_count(held_out, model_folder, way):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels, outputs = inputs.pop("labels"), model(**inputs)
            return handing.summed_loss(outputs, labels, num_items_in_batch), outputs

    run, model, size = held_out / "packed", tiny.load(model_folder), {"per_device_eval_batch_size": 3}
    if way == "subclass":
        trainer = Own(**handing.trainer_inputs(run, model, handing.arguments(**size)))
    else:
        trainer = handing.build(way, run, model, {"compute_loss_func": handing.summed_loss}, **size)
    expected = expected_losses(held_out, "packed", model)
    assert losses_in(trainer.evaluate()) == pytest.approx(expected, abs=tiny.TOLERANCE)


def test_its_batches_are_no_larger_than_trainings_and_its_loss_picks_the_best_checkpoint(held_out, model_folder):
    settings = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    trainer = handing.build("Trainer", held_out / "packed", tiny.load(model_folder), **settings)
    report = handing.train(trainer)
    assert {len(batch) for batch in report["batches"] + report["eval_batches"]} == {1}
    expected = expected_losses(held_out, "packed", trainer.model)["eval_loss"]
    assert [trainer.state.best_metric] == report["eval_losses"] == [pytest.approx(expected, abs=tiny.TOLERANCE)]


def test_metrics_and_predictions_get_every_row_once(held_out, model_folder):
    parts = {"compute_metrics": handing.count_labels}
    trainer = handing.build(
        "Trainer", held_out / "padded", tiny.load(model_folder), parts, per_device_eval_batch_size=4
    )
    metrics, labels = trainer.evaluate(), torch.tensor(table(held_out / "padded", "validation")["labels"].to_pylist())
    expected = expected_losses(held_out, "padded", tiny.load(model_folder))
    assert losses_in(metrics) == pytest.approx(expected, abs=tiny.TOLERANCE)
    assert metrics["eval_labels"] == (labels != samples.IGNORE).sum()
    predicted = trainer.predict(trainer.eval_dataset)
    assert predicted.label_ids.tolist() == labels.tolist()
    assert predicted.metrics["test_loss"] == pytest.approx(expected["eval_loss"], abs=tiny.TOLERANCE)

"""A checkpoint, or a loader's state, resumes only on a run that begins with the steps that it has taken."""

import itertools
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import varprep
from tests import samples
from tests.samples import provenance, table
from tests.trainers import handing, tiny
from tests.trainers.recorder import Recorder
from varprep.integrations.torch import loader
from varprep.integrations.transformers import check_trainer

RECORDS, STEP, STEP_ROWS = samples.texts(40, most=12), 3, 4


def planned(records=RECORDS, **options):
    path = samples.write_jsonl("records.jsonl", records)
    rows = varprep.pack(
        varprep.tokenize(path, tokenizer=samples.tiny_tokenizer()), seq_len=16, output="rows", overwrite=True
    )
    return varprep.repeat_epochs(rows, **{"epochs": 1, "batch_size": STEP_ROWS, "seed": 0} | options)


@pytest.fixture(scope="module")
def home(model_folder, tmp_path_factory):
    """A run, and a checkpoint of it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home := tmp_path_factory.mktemp("resuming"))
        run = planned().save("run", shard_size=1000)
        handing.build(
            "Trainer", run, tiny.load(model_folder), save_strategy="steps", save_steps=STEP, output_dir="out"
        ).train()
    return home


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def resumed_by_trainer(home, model_folder, dataset):
    trainer = handing.build("Trainer", dataset, tiny.load(model_folder))
    report = handing.train(trainer, resume_from_checkpoint=str(home / "out" / f"checkpoint-{STEP}"))
    return [row for batch in report["batches"] for row in batch]


def resumed_by_loader(home, model_folder, dataset):
    first, second = loader(home / "run"), loader(dataset)
    list(itertools.islice(first.steps(), STEP))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    return [row for batch in second for row in batch["input_ids"].tolist()]


@pytest.fixture(params=[resumed_by_trainer, resumed_by_loader], ids=["trainer", "loader"])
def resume(request, home, model_folder):
    return lambda dataset: request.param(home, model_folder, dataset)


def line_in(run, row):
    return next(entry["line"] for entry in provenance(run).to_pylist() if entry["row"] == row)


def with_a_word_changed(run):
    records, line = [dict(record) for record in RECORDS], line_in(run, 0)
    records[line - 1]["text"] = re.sub(r"^\w+", "w299", records[line - 1]["text"])
    return planned(records)


SAME = {
    "built again": lambda run: planned(),
    "in another layout": lambda run: varprep.convert(run, layout="indexed", output="indexed"),
    "a trained record withdrawn": lambda run: varprep.filter(run, where=f"line <> {line_in(run, 1)}"),
    "a later record withdrawn": lambda run: varprep.filter(run, where=f"line <> {line_in(run, STEP * STEP_ROWS)}"),
    "other later steps": lambda run: varprep.join([f"{run}@{STEP}", planned(seed=1)], allow_repeats=True),
}
OTHER = {
    "one record less": lambda run: planned(RECORDS[1:]),
    "one word changed": with_a_word_changed,
    "another seed": lambda run: planned(seed=1),
    "steps of another size": lambda run: planned(batch_size=STEP_ROWS // 2),
    "an earlier step replaced": lambda run: varprep.join([f"{run}@{STEP - 1}", planned(seed=1)], allow_repeats=True),
    "a shorter run": lambda run: varprep.join([f"{run}@{STEP - 1}"]),
}


@pytest.mark.parametrize("change", SAME)
def test_a_run_with_the_same_steps_so_far_goes_on_with_its_own_rows(home, resume, change):
    changed = SAME[change](home / "run")
    assert resume(changed) == varprep.open(changed)[STEP * STEP_ROWS :]["input_ids"].tolist() != []


@pytest.mark.parametrize("change", OTHER)
def test_a_run_with_other_steps_so_far_is_refused(home, resume, change):
    with pytest.raises(varprep.UsageError, match=f"doesn't begin with the {STEP} steps.* --after {home}/run@{STEP}"):
        resume(OTHER[change](home / "run"))


def test_the_commands_of_the_refusal_give_a_run_that_resumes_and_repeats_nothing(home, resume, shell):
    with pytest.raises(varprep.UsageError) as refusal:
        resume(planned([*RECORDS[:-1], *samples.texts(60, most=12)[40:]], batch_size=STEP_ROWS // 2))
    for command in re.findall("`(.*?)`", str(refusal.value)):
        shell(command.replace("ROWS", "rows"))
    assert resume("resumed") == table("rest")["input_ids"].to_pylist()
    hashes = provenance("resumed")["hash"].to_pylist()
    assert len(set(hashes)) == len(hashes)


def test_beyond_the_sample_a_withdrawal_still_resumes_and_one_changed_example_is_still_refused(monkeypatch, home):
    monkeypatch.setattr("varprep.integrations.training_progress._SAMPLE", 4)
    run = home / "run"
    assert resumed_by_loader(home, None, SAME["a trained record withdrawn"](run))
    for change in ("one word changed", "one record less"):
        with pytest.raises(varprep.UsageError, match="doesn't begin"):
            resumed_by_loader(home, None, OTHER[change](run))


def test_a_checkpoint_of_a_filtered_run_resumes_in_turn(home, model_folder):
    filtered = SAME["a trained record withdrawn"](home / "run").save("filtered")
    trainer = handing.build(
        "Trainer", filtered, tiny.load(model_folder), save_strategy="steps", save_steps=1, output_dir="out"
    )
    trainer.train(str(home / "out" / f"checkpoint-{STEP}"))
    again = handing.build("Trainer", filtered.save("indexed", layout="indexed"), tiny.load(model_folder))
    assert again.train(f"out/checkpoint-{2 * STEP}").global_step == varprep.open(filtered).steps


def test_a_trainer_that_was_only_checked_knows_its_data_too(home, model_folder):
    other = planned(seed=1).save("other")
    check_trainer(trainer := handing.by_hand(other, tiny.load(model_folder)), other)
    with pytest.raises(varprep.UsageError, match="doesn't begin"):
        trainer.train(str(home / "out" / f"checkpoint-{STEP}"))


@pytest.mark.parametrize("is_named", [True, False])
def test_callbacks_of_the_users_own_run_and_a_refused_checkpoint_leaves_the_weights(home, model_folder, is_named):
    inputs = handing.trainer_inputs(
        planned(seed=1), tiny.load(model_folder), handing.arguments(output_dir=home / "out")
    )
    trainer = transformers.Trainer(**inputs, callbacks=[recorder := Recorder()])
    with pytest.raises(varprep.UsageError, match="doesn't begin"):
        trainer.train(str(home / "out" / f"checkpoint-{STEP}") if is_named else True)
    assert torch.equal(handing.weights_of(trainer.model), handing.weights_of(tiny.load(model_folder)))
    assert trainer.train().global_step == recorder.report["steps"]


def test_other_loss_weights_in_the_steps_so_far_are_refused():
    def weighted(weights, output, **options):
        records = [record | {"weight": weight} for record, weight in zip(RECORDS, weights, strict=True)]
        path = samples.write_jsonl("records.jsonl", records)
        examples = varprep.tokenize(path, tokenizer=samples.tiny_tokenizer(), weight_column="weight")
        rows = varprep.pack(examples, seq_len=16, **options)
        return varprep.repeat_epochs(rows, epochs=1, batch_size=STEP_ROWS, seed=0, output=output).path

    def changed(run, row):
        return [weight + (line == line_in(run, row)) for line, weight in enumerate(weights, 1)]

    weights = [1 + number % 3 / 7 for number in range(len(RECORDS))]
    run = weighted(weights, "run")
    first = loader(run, weighted=True)
    for _ in itertools.islice(first.steps(), STEP):
        state = json.loads(json.dumps(first.state_dict()))
    for same in (
        weighted(changed(run, STEP * STEP_ROWS), "later"),
        varprep.convert(run, layout="indexed", output="indexed"),
        varprep.filter(run, where=f"line <> {line_in(run, 1)}"),
    ):
        loader(same, weighted=True).load_state_dict(state)
    for other in (weighted(changed(run, 5), "earlier"), weighted(weights, "rule", loss_weights="example"), planned()):
        with pytest.raises(varprep.UsageError, match="other loss weights"):
            loader(other, weighted=True).load_state_dict(state)


def test_rows_that_are_no_run_resume_only_if_all_are_the_same(model_folder):
    def trainer(records):
        planned(records)
        settings = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "output_dir": "out"}
        return handing.build("Trainer", "rows", tiny.load(model_folder), **settings)

    trainer(RECORDS).train()
    assert trainer(RECORDS).train("out/checkpoint-1").global_step == 2
    with pytest.raises(varprep.UsageError, match="trained on other rows"):
        trainer([*RECORDS, {"text": "w1 " * 14}]).train("out/checkpoint-1")


def test_what_a_release_saved_still_resumes(home, model_folder, caplog):
    rest = table(home / "run")["input_ids"].to_pylist()[STEP * STEP_ROWS :]
    batches = loader(home / "run")
    batches.load_state_dict(
        {"dataset": samples.manifest(home / "run")["fingerprint"], "step": STEP, "row": STEP * STEP_ROWS}
    )
    assert [row for batch in batches for row in batch["input_ids"].tolist()] == rest

    path = Path(shutil.copytree(home / "out", "out"), f"checkpoint-{STEP}", "trainer_state.json")
    state = json.loads(path.read_text())
    del state["stateful_callbacks"]["varprep"]
    path.write_text(json.dumps(state))
    assert resumed_by_trainer(Path(), model_folder, home / "run") == rest
    assert "doesn't say what it was trained on" in caplog.text

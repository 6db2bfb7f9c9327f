"""A step's loss and gradients are those of its examples one by one: with weights, and for packed pairs."""

import random
import sys

import pytest
import torch
import transformers
from peft import LoraConfig

import varprep
from tests import samples
from tests.samples import IGNORE, table
from tests.trainers import families, handing, processes, tiny
from tests.trainers.handing import PLAIN_DESCENT
from varprep.integrations.torch import collate, collate_flat, loader
from varprep.integrations.transformers import check_trainer, trainer_inputs

STEP = {"epochs": 1, "batch_size": 2, "world_size": 2, "grad_accum": 2}
RULES = {
    "token": lambda record, trained: record["weight"] * trained,
    "example": lambda record, trained: record["weight"] * trained / trained.sum(),
}


def weighted_records():
    rng, records = random.Random(0), []
    for _ in range(24):
        ids = rng.choices(range(6, tiny.VOCABULARY), k=rng.randint(5, 24))
        record = {"input_ids": ids, "labels": [IGNORE] * 3 + ids[3:], "weight": rng.choice([0.1, 1, 2.5, 7])}
        records.append(record | {"top": [[-token / 4, 0.5] for token in ids]})
    return records


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def runs(examples, tmp_path_factory):
    """Runs of one step, which holds every example once."""
    home, columns = tmp_path_factory.mktemp("steps"), {"weight_column": "weight", "token_column": ["top"]}
    weighted = varprep.tokenize(weighted_records(), tokenizer=samples.tiny_tokenizer(), **columns)
    for name, (rows, changes) in {
        "token": (varprep.pack(weighted, seq_len=64, source_ids=True), {}),
        "example": (varprep.pack(weighted, seq_len=64, loss_weights="example", target="trl", align=4), {}),
        "padded": (varprep.pad(weighted, seq_len=24), {"grad_accum": 6}),
        "packed pairs": (varprep.pack(examples / "pairs", seq_len=256, overflow="error"), {}),
        "aligned pairs": (varprep.pack(examples / "pairs", seq_len=296, target="trl", align=8), {}),
        "padded pairs": (varprep.pad(examples / "pairs", seq_len=64, target="trl"), {"grad_accum": 10}),
    }.items():
        assert varprep.open(varprep.repeat_epochs(rows, **STEP | changes, output=home / name)).steps == 1
    return home


def assert_same_step(found, expected):
    assert found[0] == pytest.approx(expected[0], abs=tiny.TOLERANCE)
    torch.testing.assert_close(found[1], expected[1], atol=tiny.TOLERANCE, rtol=0)
    assert expected[1].abs().max() > tiny.LEAK


def weighted_step(model, run):
    return handing.one_by_one(model, weighted_records(), RULES.get(run, RULES["token"]))


@pytest.mark.parametrize("run", ["token", "example", "padded"])
@pytest.mark.parametrize("name", ["Trainer", "SFT"])
def test_weights_give_the_loss_and_gradients_of_the_examples(runs, model_folder, name, run):
    expected = weighted_step(tiny.load(model_folder), run)
    trainer = handing.build(name, runs / run, tiny.load(model_folder), **PLAIN_DESCENT)
    check_trainer(trainer, runs / run)
    assert_same_step(handing.descend(trainer), expected)
    assert abs(handing.one_by_one(tiny.load(model_folder), weighted_records())[0] - expected[0]) > tiny.LEAK


@pytest.mark.parametrize("family", ["qwen2_5_vl", "mpt"])
def test_weights_reach_the_loss_in_other_forms_and_in_a_second_trainer(runs, family):
    model = families.build(family)
    expected = weighted_step(model, "token")
    handing.build("Trainer", runs / "example", model)
    assert_same_step(handing.descend(handing.build("Trainer", runs / "token", model, **PLAIN_DESCENT)), expected)


def test_weights_hold_when_the_trainer_adds_an_adapter(runs, model_folder):
    trainer = handing.build("SFT", runs / "token", tiny.load(model_folder), {"peft_config": LoraConfig()})
    expected, _ = weighted_step(tiny.load(model_folder), "token")
    assert trainer.train().training_loss == pytest.approx(expected, abs=tiny.TOLERANCE)


def test_the_experts_balancing_loss_is_kept(runs):
    def loss(factor):
        model = families.build("mixtral", output_router_logits=True, router_aux_loss_coef=factor)
        return handing.build("Trainer", runs / "token", model, learning_rate=0).train().training_loss

    assert loss(0.5) - loss(0.0) == pytest.approx(0.5 * 2, rel=0.2)  # 2 experts a token, evenly used


def test_weights_hold_on_rows_that_are_no_run(model_folder):
    weighted = varprep.tokenize(weighted_records(), tokenizer=samples.tiny_tokenizer(), weight_column="weight")
    layout = {"per_device_train_batch_size": 5, "gradient_accumulation_steps": 5, "num_train_epochs": 1}
    trainer = handing.build(
        "Trainer", varprep.pad(weighted, seq_len=24), tiny.load(model_folder), **PLAIN_DESCENT, **layout
    )
    assert_same_step(handing.descend(trainer), weighted_step(tiny.load(model_folder), "token"))


def test_what_would_ignore_the_weights_is_refused(runs, model_folder):
    model = tiny.load(model_folder)
    with pytest.raises(varprep.UsageError, match="label_smoothing_factor"):
        handing.build("Trainer", runs / "token", model, label_smoothing_factor=0.1)
    with pytest.raises(varprep.UsageError, match="compute_loss_func is not given"):
        handing.build("Trainer", runs / "token", model, {"compute_loss_func": lambda *given, **options: 0})
    with pytest.raises(varprep.UsageError, match=r"step\.loss.*weighted=True"):
        loader(runs / "token")


@pytest.mark.parametrize("applies_weights", [False, True])
def test_a_subclass_must_apply_the_weights(runs, model_folder, applies_weights):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            return super().compute_loss(model, inputs, **options) if applies_weights else model(**inputs).loss

    trainer = Own(**trainer_inputs(runs / "token", tiny.load(model_folder), handing.arguments(**PLAIN_DESCENT)))
    if applies_weights:
        assert_same_step(handing.descend(trainer), weighted_step(tiny.load(model_folder), "token"))
    else:
        with pytest.raises(varprep.VarprepError, match="would ignore the rows' loss_weights"):
            trainer.train()


@pytest.mark.parametrize("collator", [collate, collate_flat])
@pytest.mark.parametrize("run", ["token", "example", "padded", "unweighted"])
def test_a_loops_losses_on_all_ranks_add_up_to_the_step_of_the_examples(runs, examples, model_folder, run, collator):
    model, folder, total = tiny.load(model_folder), runs / run, 0
    if run == "unweighted":
        folder = varprep.repeat_epochs(varprep.pack(examples / "chats", seq_len=512), **STEP)
        expected = handing.one_by_one(model, table(examples / "chats").to_pylist())
    else:
        expected = weighted_step(model, run)
    for rank in range(2):
        (step,) = loader(folder, rank=rank, collate_fn=collator, weighted=True).steps()
        total = total + sum(step.loss(model, batch) for batch in step.batches)
    assert_same_step(handing.with_gradients(total, model), expected)


def test_a_loops_loss_is_refused_for_pairs_and_for_batches_that_lost_their_weights(runs, model_folder):
    for run, message in [("packed pairs", "next-token loss"), ("token", "needs the batch's loss_weights")]:
        (step,) = loader(runs / run, weighted=True).steps()
        with pytest.raises(varprep.UsageError, match=message):
            step.loss(tiny.load(model_folder), {name: step.batches[0][name] for name in ("input_ids", "labels")})


@pytest.mark.parametrize("run", ["token", "padded"])
def test_collators_keep_each_value_beside_its_token(runs, model_folder, run):
    inputs = trainer_inputs(runs / run, tiny.load(model_folder), handing.arguments())
    weights = {tuple(record["input_ids"][:4]): record["weight"] for record in weighted_records()}
    for collator in (collate, collate_flat, inputs["data_collator"]):
        for rows in (table(runs / run).to_pylist(), list(varprep.open(runs / run))):
            batch = collator(rows)
            ids, is_trained = batch["input_ids"], batch["labels"] != IGNORE
            assert torch.equal(batch["top"][..., 0], -ids / 4 * (ids != samples.EOS))
            assert torch.equal(batch["loss_weights"] > 0, is_trained)
            assert batch["loss_weights"][0, 3].item() == pytest.approx(weights[tuple(ids[0, :4].tolist())])
            assert ("source_ids" in batch) == (run == "token")


def dpo(run, model_folder, parts=None, **settings):
    """With a reference that differs from the model, or every pair's loss would be log 2."""
    parts = {"ref_model": families.build("llama")} if parts is None else parts
    return handing.build("DPO", run, tiny.load(model_folder), parts, **PLAIN_DESCENT | settings)


@pytest.mark.parametrize(
    ("run", "settings"),
    [
        ("packed pairs", {}),
        ("aligned pairs", {}),
        ("packed pairs", {"loss_type": ["sigmoid_norm"], "ld_alpha": 0.5, "per_device_train_batch_size": 1}),
    ],
)
def test_packed_pairs_give_the_step_of_padded_ones(runs, model_folder, run, settings):
    padded, packed = dpo(runs / "padded pairs", model_folder, **settings), dpo(runs / run, model_folder, **settings)
    check_trainer(packed, runs / run)
    assert packed.evaluate()["eval_loss"] == pytest.approx(padded.evaluate()["eval_loss"], abs=tiny.TOLERANCE)
    assert_same_step(handing.descend(packed), handing.descend(padded))


def test_packed_pairs_run_packed_with_an_adapter_as_their_own_reference(runs, model_folder):
    adapter = {"peft_config": LoraConfig(init_lora_weights=False)}
    padded, packed = (dpo(runs / run, model_folder, adapter) for run in ("padded pairs", "packed pairs"))
    shapes = set()
    packed.model.get_input_embeddings().register_forward_pre_hook(
        lambda module, ids: shapes.add(ids[0].shape) if module.training else None
    )
    assert_same_step(handing.descend(packed), handing.descend(padded))
    assert shapes == {(2, 256)}


def test_what_packed_pairs_cannot_do_is_refused(runs, model_folder):
    with pytest.raises(varprep.UsageError, match="precompute_ref_log_probs"):
        dpo(runs / "packed pairs", model_folder, precompute_ref_log_probs=True)
    with pytest.raises(varprep.UsageError, match="varprep pad"):
        handing.build("Reward", runs / "packed pairs", tiny.load(model_folder))
    with pytest.raises(varprep.VarprepError, match=r"varprep pad EXAMPLES --seq-len 256.* --target trl"):
        handing.build("DPO", runs / "packed pairs", families.build("mamba"))


@pytest.fixture(scope="module")
def ranks(runs, model_folder):
    """Every job in one launch, since starting a rank takes longer than any of them."""
    jobs = {
        f"{name} {run}": {"trainer": name, "folder": runs / run, "model": model_folder, "descend": True}
        for name, run in [("Trainer", "token"), ("SFT", "example"), ("DPO", "packed pairs")]
    }
    jobs = {name: job | {"arguments": PLAIN_DESCENT} for name, job in jobs.items()}
    return processes.reports(sys.executable, "two_ranks", jobs, ranks=2, cwd=runs)


@pytest.mark.parametrize("job", ["Trainer token", "SFT example", "DPO packed pairs"])
def test_two_ranks_take_the_same_step(runs, model_folder, ranks, job):
    if job.startswith("DPO"):
        expected = handing.descend(dpo(runs / "padded pairs", model_folder, {}))
    else:
        expected = weighted_step(tiny.load(model_folder), job.split()[1])
    for rank in ranks:
        assert_same_step((rank[job]["loss"], torch.tensor(rank[job]["gradients"])), expected)

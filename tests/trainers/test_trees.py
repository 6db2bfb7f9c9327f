"""Rows that share prefixes give the step of their examples one by one, or are refused. They never train wrongly."""

import json
import random
import re
import shutil
import sys
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import trl
from peft import LoraConfig
from torch.nn.attention import flex_attention

import varprep
from tests import samples
from tests.samples import table
from tests.trainers import families, handing, processes, tiny
from tests.trainers.handing import PLAIN_DESCENT
from tests.trainers.test_families import NO_DROPOUT, REFUSED, flash_attention
from tests.trainers.test_step_loss import STEP, assert_same_step
from varprep.integrations.torch import TreeMask, collate, collate_flat, collate_tree, loader
from varprep.integrations.transformers import check_trainer, trainer_inputs

WEIGHTS = {"SFT": lambda example, trained: trained, "weighted": lambda example, trained: trained / trained.sum()}
WITHOUT_POSITIONS = {"mpt"}
ATTENTION_ONLY = [family for family in families.ALL if family not in REFUSED | WITHOUT_POSITIONS]


def branching_chats(count, seed=0):
    """Few system prompts and questions, so trees fork at several depths. Their paths are longer than a window."""
    rng = random.Random(seed)
    systems, questions = ([" ".join(rng.choices(samples.WORDS, k=7)) for _ in range(number)] for number in (2, 4))
    chats = []
    for _ in range(count):
        turns = [("system", rng.choice(systems)), ("user", rng.choice(questions))]
        turns.append(("assistant", samples.sentence(rng, 9)))
        chats.append({"messages": [{"role": role, "content": content} for role, content in turns]})
    return chats


def branching_pairs(count):
    """Some pairs have the same prompt, and some answers have several turns."""
    pairs = samples.long_answers(count)
    return [pair | {"prompt": pairs[number % 5]["prompt"]} for number, pair in enumerate(pairs)]


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Examples, and runs whose one step holds them all, planned for two ranks with accumulation."""
    home = tmp_path_factory.mktemp("trees")
    for name, records in {"chats": branching_chats(36), "pairs": branching_pairs(20)}.items():
        examples = varprep.tokenize(records, tokenizer=samples.tiny_tokenizer())
        varprep.split(examples, validation=6, by="example", output=home / name)
    for name, store, options in [
        ("SFT", "chats", {"seq_len": 72}),
        ("weighted", "chats", {"seq_len": 72, "loss_weights": "example", "source_ids": True}),
        ("DPO", "pairs", {"seq_len": 128}),
    ]:
        rows = varprep.pack(home / store, share_prefixes=True, overflow="error", **options)
        run = varprep.open(varprep.repeat_epochs(rows, **STEP, output=home / name))
        assert run.steps == 1
        positions = run[:]["position_ids"]
        forks = (positions[:, 1:] <= positions[:, :-1]) & (positions[:, 1:] > 0)
        assert forks.sum() > len(run)
    return home


def build(family, attention=None):
    return families.build(family, attention=attention, router_aux_loss_coef=0.0, **NO_DROPOUT)


def reference_of(family):
    """Another model than the trained one, or every pair's loss would be log 2."""
    model = build(family)
    model.get_input_embeddings().weight.data.mul_(0.5)
    return model


def expected_step(home, run, model, reference=None):
    if run != "DPO":
        return handing.one_by_one(model, table(home / "chats").to_pylist(), WEIGHTS[run])
    return handing.dpo_one_by_one(model, reference, table(home / "pairs").to_pylist())


@pytest.mark.parametrize("family", ATTENTION_ONLY)
@pytest.mark.parametrize("run", ["SFT", "DPO"])
def test_a_family_takes_the_step_of_its_examples(home, family, run):
    if (family, run) == ("llama4_text", "DPO"):
        pytest.skip("TRL doesn't find this model's backbone, on any rows")
    name, parts = ("DPO", {"ref_model": reference_of(family)}) if run == "DPO" else ("Trainer", {})
    expected = expected_step(home, run, build(family), parts.get("ref_model"))
    assert_same_step(handing.descend(handing.build(name, home / run, build(family), parts, **PLAIN_DESCENT)), expected)


@pytest.mark.parametrize(
    ("name", "run", "family", "attention", "settings"),
    [
        ("SFT", "SFT", "mistral", "eager", {}),
        ("SFT", "SFT", "gpt_oss", "eager", {}),
        ("SFT", "weighted", "gemma4_text", "sdpa", {}),
        ("Trainer", "weighted", "gemma4_text", "eager", {"gradient_checkpointing": True}),
        ("Trainer", "SFT", "llama", "sdpa", {"dataloader_num_workers": 1, "per_device_train_batch_size": 1}),
    ],
)
def test_so_it_does_in_other_trainers_kernels_and_settings(home, name, run, family, attention, settings):
    trainer = handing.build(name, home / run, build(family, attention), **PLAIN_DESCENT | settings)
    check_trainer(trainer, home / run)
    assert_same_step(handing.descend(trainer), expected_step(home, run, build(family)))


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("run", ["SFT", "DPO"])
def test_so_it_does_with_flex_attention(home, monkeypatch, run):
    """On a CPU only torch's uncompiled flex attention has a backward pass, and only with its check turned off."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    name, parts = ("DPO", {"ref_model": reference_of("gemma4_text")}) if run == "DPO" else ("Trainer", {})
    expected = expected_step(home, run, build("gemma4_text"), parts.get("ref_model"))
    with torch.compiler.set_stance("force_eager"):
        trainer = handing.build(name, home / run, build("gemma4_text", "flex_attention"), parts, **PLAIN_DESCENT)
        assert_same_step(handing.descend(trainer), expected)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attention_on_a_cpu_is_refused_for_sdpa(home):
    with torch.compiler.set_stance("force_eager"), pytest.raises(varprep.VarprepError, match=r'Load it with .*"sdpa"'):
        trainer_inputs(home / "SFT", build("llama", "flex_attention"), handing.arguments())


@pytest.mark.parametrize(("name", "run"), [("Trainer", "SFT"), ("SFT", "SFT"), ("DPO", "DPO")])
def test_the_experts_balancing_loss_is_kept(home, name, run):
    def loss(factor):
        model = families.build("mixtral", output_router_logits=True, router_aux_loss_coef=factor)
        return handing.build(name, home / run, model, learning_rate=0).train().training_loss

    times = 4 if name == "Trainer" else 1  # the model's own loss adds it whole in each micro-batch
    assert loss(0.5) - loss(0.0) == pytest.approx(times * 0.5 * 2, rel=0.2)  # 2 experts a token, evenly used


def test_controls_without_the_mask_or_with_a_window_along_the_row_miss_the_loss(home):
    model, batch = build("mistral"), collate_tree(varprep.open(home / "SFT")[:])
    expected, tree = expected_step(home, "SFT", model)[0], batch.pop("attention_mask")

    def error(mask):
        return abs(model(**batch, attention_mask=mask, use_cache=False).loss.item() - expected)

    window = model.config.sliding_window
    assert error(tree.dense(lambda row, head, query, key: query - key < window)) < tiny.TOLERANCE
    assert min(error(None), error(tree.dense()), error(tree.dense().triu(1 - window))) > tiny.LEAK


@pytest.mark.parametrize(("name", "run"), [("Trainer", "SFT"), ("SFT", "SFT"), ("DPO", "DPO")])
def test_evaluation_is_the_mean_of_the_examples(home, name, run):
    model, parts = build("mistral"), {"ref_model": reference_of("mistral")} if run == "DPO" else {}
    if run == "DPO":
        expected = handing.dpo_one_by_one(model, parts["ref_model"], table(home / "pairs", "validation").to_pylist())[0]
    else:
        expected = handing.one_by_one(model, table(home / "chats", "validation").to_pylist())[0]
    for size in (1, 3):
        trainer = handing.build(name, home / run, model, parts, per_device_eval_batch_size=size)
        assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, abs=tiny.TOLERANCE)


def test_an_evaluation_set_of_ordinary_rows_is_kept_apart_too(home):
    model, rows = build("qwen2_5_vl"), varprep.open(varprep.pack(home / "chats", seq_len=128))
    found = handing.build("Trainer", home / "SFT", model).evaluate(list(rows))["eval_loss"]
    assert found == pytest.approx(tiny.loss_one_by_one(model, home / "chats"), abs=tiny.TOLERANCE)


def test_an_adapter_is_its_own_reference(home, model_folder):
    adapter = {"peft_config": LoraConfig(init_lora_weights=False)}
    trainer = handing.build("DPO", home / "DPO", tiny.load(model_folder), adapter, learning_rate=0)
    expected = expected_step(home, "DPO", trainer.model, tiny.load(model_folder))[0]
    assert trainer.train().training_loss == pytest.approx(expected, abs=tiny.TOLERANCE)


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_micro_batch_that_lost_all_its_pairs_adds_nothing(home, is_shared):
    rows = varprep.pack(home / "pairs", seq_len=128, share_prefixes=is_shared)
    run = varprep.repeat_epochs(rows, epochs=1, batch_size=8, output="run")
    line = samples.provenance(run)["line"][0].as_py()
    run = varprep.filter(run, where=f"line = {line} or split = 'validation'", output="one")
    left = varprep.filter(home / "pairs", where=f"line = {line} or split = 'validation'", output="left")
    reference, settings = reference_of("llama"), {"per_device_train_batch_size": 1, **PLAIN_DESCENT}
    expected = handing.dpo_one_by_one(build("llama"), reference, table(left).to_pylist())
    trainer = handing.build("DPO", run, build("llama"), {"ref_model": reference}, **settings)
    assert_same_step(handing.descend(trainer), expected)


def test_two_ranks_take_the_same_step(home):
    jobs = {
        run: {"trainer": name, "folder": home / run, "family": "olmo3", "descend": True, "arguments": PLAIN_DESCENT}
        for name, run in [("Trainer", "SFT"), ("SFT", "weighted"), ("DPO", "DPO")]
    }
    jobs["DPO"]["reference"] = "mistral"
    for rank in processes.reports(sys.executable, "two_ranks", jobs, ranks=2, cwd=home):
        for run, report in rank.items():
            expected = expected_step(home, run, families.build("olmo3"), families.build("mistral"))
            assert_same_step((report["loss"], torch.tensor(report["gradients"])), expected)


@pytest.mark.parametrize("run", ["SFT", "weighted"])
def test_a_loop_takes_the_same_step(home, run):
    model, total = build("gemma4_text"), 0
    for rank in range(2):
        (step,) = loader(home / run, rank=rank, model=model, weighted=True, num_workers=rank).steps()
        total = total + sum(step.loss(model, batch) for batch in step.batches)
    assert_same_step(handing.with_gradients(total, model), expected_step(home, run, model))


def test_a_loop_must_name_its_model_or_its_collator(home):
    with pytest.raises(varprep.UsageError, match=r"model=model.*collate_fn=collate_tree"):
        loader(home / "SFT")
    with pytest.raises(varprep.VarprepError, match="linear_attention layers"):
        loader(home / "SFT", model=build("qwen3_next"))
    with pytest.raises(varprep.UsageError, match="Use `collate_tree`"):
        collate_flat(varprep.open(home / "SFT")[:2])
    assert isinstance(next(iter(loader(home / "SFT", collate_fn=collate_tree)))["attention_mask"], TreeMask)


@pytest.mark.parametrize("family", sorted(REFUSED | WITHOUT_POSITIONS))
def test_a_family_that_cannot_take_a_tree_is_refused(home, family):
    stage = "pack" if family in WITHOUT_POSITIONS else "pad"
    with pytest.raises(
        varprep.VarprepError, match=f"can't train on rows that share prefixes.*`varprep {stage} EXAMPLES"
    ):
        trainer_inputs(home / "SFT", families.build(family), handing.arguments())


@pytest.mark.parametrize(
    ("run", "family", "attention", "reason"),
    [
        ("SFT", "llama", "kernel", 'kernel, takes no mask.*attn_implementation="sdpa"'),
        ("DPO", "mpt", None, "position is taken from its place in the row"),
        ("SFT", "mamba", None, "no mask keeps examples apart"),
    ],
)
def test_the_commands_of_a_refusal_give_rows_that_train(home, shell, run, family, attention, reason):
    transformers.AttentionInterface.register("kernel", flash_attention)
    model, name = build(family, attention), "DPO" if run == "DPO" else "Trainer"
    with pytest.raises(varprep.VarprepError, match=reason) as refusal:
        handing.build(name, home / run, model)
    command = re.search(r"`(varprep .*)`", str(refusal.value))[1]
    shell(command.replace("EXAMPLES", str(home / ("pairs" if run == "DPO" else "chats"))))
    assert handing.train(handing.build(name, command.split()[-1], model))["steps"]


@pytest.mark.parametrize(
    ("family", "remedy"), [("mpt", "no --share-prefixes in any phase"), ("mamba", "in place of every `pack`")]
)
def test_a_run_of_phases_is_not_advised_to_become_one_phase(home, family, remedy):
    rows = [varprep.pack(home / "chats", seq_len=width, share_prefixes=True) for width in (72, 96)]
    run = varprep.join([varprep.repeat_epochs(each, epochs=1) for each in rows], allow_repeats=True, output="phases")
    with pytest.raises(varprep.VarprepError, match=remedy):
        loader(run, model=families.build(family))


def test_a_loops_model_must_know_the_ids(home, model_folder):
    with pytest.raises(varprep.VarprepError, match="has 300 embeddings"):
        loader(home / "SFT", model=families.build("llama", vocab_size=300))
    other = shutil.copytree(model_folder, Path("other")) / "tokenizer.json"
    definition = json.loads(other.read_text())
    definition["model"]["vocab"] |= {"w0": 7, "w1": 6}
    other.write_text(json.dumps(definition))
    with pytest.raises(varprep.VarprepError, match="other meanings to 2 ids"):
        loader(home / "SFT", model=tiny.load("other"))
    assert len(loader(home / "SFT", model=tiny.load("other"), new_tokenizer=True)) == 4


def test_a_window_outside_the_mask_is_refused(home):
    model = families.build("gpt_neo", attention_types=[[["global", "local"], 1]], window_size=64)
    with pytest.raises(varprep.VarprepError, match="window_size of 64 is counted along the row"):
        trainer_inputs(home / "SFT", model, handing.arguments())


@pytest.mark.parametrize(
    ("mask", "fault"),
    [
        (lambda tree: None, "doesn't see the prefix"),
        (lambda tree: torch.ones_like(tree.subtree_ends), "crosses"),
    ],
)
def test_the_test_for_leaks_finds_a_model_that_loses_the_mask_in_bfloat16_too(home, mask, fault):
    def replace_mask(module, positional, inputs):
        if isinstance(inputs.get("attention_mask"), TreeMask):
            return positional, inputs | {"attention_mask": mask(inputs["attention_mask"])}
        return None

    model = families.build("llama", torch.bfloat16, initializer_range=0.02)
    trainer_inputs(home / "SFT", model, handing.arguments(bf16=True))
    model.model.register_forward_pre_hook(replace_mask, with_kwargs=True)
    with pytest.raises(varprep.VarprepError, match=fault):
        trainer_inputs(home / "SFT", model, handing.arguments(bf16=True))


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_reference_that_cannot_take_the_rows_is_refused(home, is_shared):
    run = home / "DPO" if is_shared else varprep.repeat_epochs(varprep.pack(home / "pairs", seq_len=128), steps=1)
    trainer = handing.build("DPO", run, build("llama"), {"ref_model": build("lfm2")})
    for use in (trainer.evaluate, trainer.train):
        with pytest.raises(varprep.VarprepError, match="ref_model can't score these rows"):
            use()


@pytest.mark.parametrize("keeps_columns", [False, True])
@pytest.mark.parametrize(
    ("kind", "name", "run"),
    [
        (transformers.Trainer, "Trainer", "SFT"),
        (transformers.Trainer, "Trainer", "DPO"),
        (trl.SFTTrainer, "SFT", "SFT"),
        (trl.SFTTrainer, "SFT", "DPO"),
        (trl.DPOTrainer, "DPO", "DPO"),
        (trl.KTOTrainer, "KTO", "DPO"),
        (handing.TRAINERS["DPO"][0], "DPO", "DPO"),
    ],
)
def test_a_trainer_that_knows_no_trees_fails_on_the_folder(home, model_folder, kind, name, run, keeps_columns):
    model, rows = tiny.load(model_folder), datasets.load_from_disk(home / run, keep_in_memory=True)["train"]
    before, args = handing.weights_of(model), handing.arguments(name, remove_unused_columns=not keeps_columns)
    with pytest.raises((ValueError, KeyError, varprep.UsageError), match=r"input_ids|text|chosen|prompt|completion"):
        kind(model, args=args, train_dataset=rows).train()
    assert torch.equal(handing.weights_of(model), before)


def test_check_trainer_passes_only_the_collator_that_gives_the_mask(home, model_folder):
    def renamed(rows):
        batch = collate(rows)
        return {"input_ids": batch["tree_ids"], "labels": batch["labels"], "position_ids": batch["position_ids"]}

    def check(collator):
        trainer = handing.by_hand(home / "SFT", tiny.load(model_folder))
        trainer.args.remove_unused_columns, trainer.data_collator = False, collator
        check_trainer(trainer, home / "SFT")

    check(collate_tree)
    for collator, message in [(collate, "no input_ids"), (renamed, "doesn't see the prefix.*collate_tree")]:
        with pytest.raises(varprep.VarprepError, match=message):
            check(collator)


@pytest.mark.parametrize(
    ("is_shared", "dropped"), [(True, None), (True, "attention_mask"), (True, "position_ids"), (False, "position_ids")]
)
def test_a_subclass_must_give_the_model_what_keeps_examples_apart(home, is_shared, dropped):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, num_items_in_batch):
            given = {name: inputs.get(name) for name in ("attention_mask", "position_ids") if name != dropped}
            outputs = model(inputs["input_ids"], given.pop("attention_mask", None), **given)
            return handing.summed_loss(outputs, inputs["labels"], num_items_in_batch)

    run = home / "SFT" if is_shared else varprep.repeat_epochs(varprep.pack(home / "chats", seq_len=72), steps=1)
    trainer = Own(**trainer_inputs(run, build("llama"), handing.arguments(**PLAIN_DESCENT)))
    if dropped:
        with pytest.raises(varprep.UsageError, match=f"Own.compute_loss doesn't give the model the batch's {dropped}"):
            trainer.train()
    else:
        assert_same_step(handing.descend(trainer), expected_step(home, "SFT", build("llama")))

"""torchtune's own recipes and collators, with the settings on the dataset's card."""

import math
import runpy
import sys
from pathlib import Path

import pytest
import torchtune
from omegaconf import OmegaConf
from torch.utils.data import DataLoader
from torchtune.data import padded_collate_packed
from torchtune.datasets import PackedDataset

import varprep
from tests import samples
from tests.samples import table
from tests.trainers import instructions, tiny

RECIPES = Path(torchtune.__file__).parents[1] / "recipes"
DISTILLATION = "knowledge_distillation_single_device", "KDRecipeSingleDevice", "qwen2/1.5_to_0.5B_KD_lora_single_device"
DPO = "lora_dpo_single_device", "LoRADPORecipeSingleDevice", "llama2/7B_lora_dpo_single_device"
SIZES = {
    "vocab_size": tiny.VOCABULARY,
    "num_layers": tiny.LAYERS,
    "num_heads": tiny.HEADS,
    "num_kv_heads": tiny.HEADS,
    "embed_dim": tiny.HIDDEN,
    "intermediate_dim": tiny.HIDDEN,
    "max_seq_len": 512,
}


@pytest.fixture(autouse=True)
def _beside_the_docs_component(tmp_path, monkeypatch):
    (tmp_path / "stored.py").write_text(instructions.snippets("torchtune")[1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "stored", raising=False)


def printed(run):
    lines = instructions.settings(run).splitlines()
    return ["dataset._component_=stored.rows", f"dataset.source={run}", *(line for line in lines if line[0] != "#")]


def train(which, model_folder, overrides):
    """Run a recipe on its own config, with the tiny model. Returns what it logged, and the batches its model saw."""
    script, name, config = which
    cfg = OmegaConf.load(RECIPES / "configs" / f"{config}.yaml")
    weights = {"checkpoint_dir": str(model_folder), "checkpoint_files": ["model.safetensors"], "model_type": "LLAMA2"}
    cfg.merge_with({"device": "cpu", "dtype": "fp32", "output_dir": "tuned", "checkpointer": weights})
    cfg.model = {**cfg.model, "_component_": "torchtune.models.llama2.lora_llama2", **SIZES}
    cfg.teacher_model = {"_component_": "torchtune.models.llama2.llama2", **SIZES}
    cfg.teacher_checkpointer = cfg.checkpointer
    cfg.tokenizer = {"_component_": "types.SimpleNamespace", "pad_id": samples.EOS}
    cfg.merge_with_dotlist(overrides)
    recipe, logged, batches = runpy.run_path(str(RECIPES / f"{script}.py"))[name](cfg), [], []
    recipe.setup(cfg)
    recipe._metric_logger.log_dict = lambda values, step: logged.append(values)
    recipe._model.tok_embeddings.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0].tolist()))
    recipe.train()
    recipe.cleanup()
    return logged, batches


def miss(overrides, model_folder, examples):
    (step,), _ = train(DISTILLATION, model_folder, overrides)
    return abs(float(step["class_loss"]) - tiny.loss_one_by_one(model_folder, examples))


@pytest.mark.parametrize("kind", ["text", "chats"])
@pytest.mark.parametrize("stage", ["pack", "pad"])
def test_the_loss_on_rows_is_the_loss_on_their_examples(examples, model_folder, stage, kind):
    run = tiny.one_batch(stage, examples / kind, "torchtune", "run")
    assert miss(printed(run), model_folder, examples / kind) < tiny.TOLERANCE


@pytest.mark.parametrize("kind", ["text", "chats"])
def test_control_the_unpacked_collator_leaks(examples, model_folder, kind):
    run = tiny.one_batch("pack", examples / kind, "torchtune", "run")
    assert miss([*printed(run), "dataset.packed=False"], model_folder, examples / kind) > tiny.LEAK


def test_buckets_reach_the_model_in_order_at_their_own_widths(examples, model_folder):
    rows = varprep.pad(examples / "text", seq_len=48, target="torchtune")
    run = varprep.repeat_epochs(rows, epochs=1, batch_size=2, grad_accum=2, buckets="16,32", output="run")
    _, batches = train(DISTILLATION, model_folder, printed(run.path))
    assert [row for batch in batches for row in batch] == table(run)["tokens"].to_pylist()
    assert {len(batch[0]) for batch in batches} == {16, 32, 48}


def test_dpo_sees_every_pair_in_order(examples, model_folder):
    rows = varprep.pad(examples / "pairs", seq_len=32, target="torchtune")
    run = varprep.repeat_epochs(rows, epochs=1, batch_size=4, output="run")
    logged, batches = train(DPO, model_folder, printed(run.path))
    policy, stored = batches[::2], table(run)  # each batch passes through again, with the adapter off
    assert [row for batch in policy for row in batch[:4]] == stored["chosen_input_ids"].to_pylist()
    assert [row for batch in policy for row in batch[4:]] == stored["rejected_input_ids"].to_pylist()
    assert float(logged[0]["loss"]) == pytest.approx(math.log(2), abs=tiny.TOLERANCE)


def test_the_docs_give_the_printed_settings_and_they_train(examples, model_folder, tmp_path):
    _, overrides = instructions.follow("torchtune", examples, tmp_path)
    assert overrides.split() == printed("run")
    logged, _ = train(DISTILLATION, model_folder, overrides.split())
    assert len(logged) == 10


def test_failure_seq_lens_of_two_sizes(model_folder, shell, tmp_path):
    texts = [" ".join(samples.WORDS[number : number + size]) for number, size in enumerate([12] * 8 + [6] * 14)]
    ids = [samples.ids_of(text) for text in texts]
    naive = PackedDataset([{"tokens": tokens, "labels": tokens} for tokens in ids], max_seq_len=112)
    with pytest.raises(RuntimeError, match=r"got \[8\] at entry 0 and \[14\] at entry 1"):
        next(iter(DataLoader(naive, batch_size=2)))

    records = samples.write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    shell(instructions.sample("torchtune", records, "run", SEQ_LEN=112, BATCH_SIZE=2, EPOCHS=3))
    rows = runpy.run_path("stored.py")["rows"](None, "run")
    stacked = list(DataLoader(rows, batch_size=2))
    assert len(stacked) == 3
    assert all(batch["seq_lens"].sum(dim=1).tolist() == [112, 112] for batch in stacked)
    for batch in DataLoader(rows, batch_size=2, collate_fn=padded_collate_packed):
        assert (batch["mask"].sum(dim=2) == batch["input_pos"] + 1).all()
    logged, _ = train(DISTILLATION, model_folder, printed("run"))
    assert [math.isfinite(step["loss"]) for step in logged] == [True] * 3

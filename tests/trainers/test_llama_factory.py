"""LLaMA-Factory itself, in its own environment, with the settings on the dataset's card."""

import json
import math
import re

import pytest
import yaml

import varprep
from tests import samples
from tests.samples import provenance, table
from tests.trainers import instructions, processes, tiny


def arguments(model_folder, settings, **changes):
    ours = {"model_name_or_path": model_folder, "finetuning_type": "full", "template": "empty", "do_train": True}
    quiet = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "logging_steps": 1}
    return ours | quiet | {"logging_nan_inf_filter": False} | yaml.safe_load(settings) | changes


@pytest.fixture(scope="module")
def python():
    return processes.python_of("llama-factory")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("llama-factory")


@pytest.fixture(scope="module")
def trained(python, home, examples, model_folder):
    """Every job for one rank in one process, since starting it takes longer than any of them."""
    jobs = {}
    for kind in ("text", "chats"):
        for stage in ("pack", "pad"):
            run = tiny.one_batch(stage, examples / kind, "llama-factory", home / f"{stage}-{kind}")
            jobs[f"{stage} {kind}"] = arguments(model_folder, instructions.settings(run))
        jobs[f"control {kind}"] = jobs[f"pack {kind}"] | {"neat_packing": False}
    for name, kind, buckets in (("buckets", "text", "16,32"), ("kto", "feedback", ())):
        rows = varprep.pad(examples / kind, seq_len=48, target="llama-factory")
        run = varprep.repeat_epochs(rows, epochs=1, batch_size=4, buckets=buckets, output=home / name)
        jobs[name] = arguments(model_folder, instructions.settings(run.path))
    for family in ("qwen2_5_vl", "qwen3_5"):
        for stage in ("pack", "pad"):
            folders = {"folder": home / f"{stage}-chats", "examples": examples / "chats"}
            jobs[f"{stage} {family}"] = {"family": family, **folders}
    (snippet,) = instructions.follow("LLaMA-Factory", examples, home)
    jobs["docs"] = arguments(model_folder, snippet, do_eval=True)
    return processes.reports(python, "llama_factory", jobs, cwd=home)[0]


@pytest.mark.parametrize("kind", ["text", "chats"])
def test_the_loss_on_rows_is_the_loss_on_their_examples_unless_they_leak(trained, examples, model_folder, kind):
    expected = tiny.loss_one_by_one(model_folder, examples / kind)
    assert abs(trained[f"pack {kind}"]["mean_loss"] - expected) < tiny.TOLERANCE
    assert abs(trained[f"pad {kind}"]["mean_loss"] - expected) < tiny.TOLERANCE
    assert abs(trained[f"control {kind}"]["mean_loss"] - expected) > tiny.LEAK


def test_qwen_vl_is_right_with_the_printed_attention_and_qwen3_5_only_on_padded_rows(trained, home):
    settings = instructions.settings(home / "pack-chats")
    assert yaml.safe_load(settings)["flash_attn"] == "sdpa"
    assert re.search(r"Qwen3\.5.*varprep pad", settings)
    assert max(trained["pack qwen2_5_vl"], trained["pad qwen2_5_vl"], trained["pad qwen3_5"]) < tiny.TOLERANCE
    assert trained["pack qwen3_5"] > tiny.LEAK


def test_buckets_reach_the_model_in_order_at_their_own_widths(trained, home):
    batches = trained["buckets"]["batches"]
    assert [row for batch in batches for row in batch] == table(home / "buckets")["input_ids"].to_pylist()
    assert {len(batch[0]) for batch in batches} == {16, 32, 48}


def test_kto_sees_every_row_and_its_mismatch_in_order(trained, home):
    stored, batches = table(home / "kto"), trained["kto"]["batches"]
    assert [row for batch in batches[0::2] for row in batch] == stored["input_ids"].to_pylist()
    assert [row for batch in batches[1::2] for row in batch] == stored["kl_input_ids"].to_pylist()
    assert all(map(math.isfinite, trained["kto"]["losses"]))


def test_the_docs_give_the_printed_settings_and_they_train(trained, home):
    printed = instructions.settings(home / "run", "run")
    assert yaml.safe_load(instructions.snippets("LLaMA-Factory")[1]) == yaml.safe_load(printed)
    assert trained["docs"]["steps"] == 10
    assert math.isfinite(trained["docs"]["eval_losses"][0])


def test_failure_streaming_dpo_on_two_ranks_in_curriculum_order(python, model_folder, shell, tmp_path):
    records = [pair | {"difficulty": number * 11 % 28} for number, pair in enumerate(samples.pairs(28, most=40))]
    pairs = samples.write_jsonl(tmp_path / "pairs.jsonl", records)
    shell(instructions.sample("llama-factory-dpo", pairs, "run", SEQ_LEN=96, GPUS=2, HELD_OUT=4))
    run = tmp_path / "run"
    streaming = {"streaming": True, "accelerator_config": {"dispatch_batches": True}, "ddp_backend": "gloo"}
    fixed = arguments(model_folder, instructions.settings(run), **streaming, eval_strategy="steps", eval_steps=9)

    columns = {name: name for name in ("prompt", "chosen", "rejected")}
    described = {"pairs": {"file_name": pairs.name, "ranking": True, "columns": columns | {"query": None}}}
    (tmp_path / "dataset_info.json").write_text(json.dumps(described))
    from_records = {"tokenized_path": None, "dataset": "pairs", "dataset_dir": ".", "eval_dataset": None, "val_size": 4}
    from_records["dataloader_num_workers"] = 1  # it cuts a file into one shard for each
    status, output, _ = processes.run(python, "llama_factory", {"dpo": fixed | from_records}, ranks=2, cwd=tmp_path)
    assert status != 0
    assert re.search(r"Expected size \d+ but got size \d+", output), output[-6000:]

    ranks = [rank["dpo"] for rank in processes.reports(python, "llama_factory", {"dpo": fixed}, ranks=2, cwd=tmp_path)]
    held_out = set(provenance(run, "validation")["line"].to_pylist())
    curriculum = sorted(
        (record for line, record in enumerate(records, 1) if line not in held_out), key=lambda pair: pair["difficulty"]
    )
    assert len(curriculum) == 24
    for side, half in (("chosen", slice(0, 2)), ("rejected", slice(2, 4))):
        seen = [
            row for turn in zip(*(r["batches"] for r in ranks), strict=True) for batch in turn for row in batch[half]
        ]
        expected = [samples.ids_of(pair["prompt"] + pair[side]) for pair in curriculum]
        assert seen == [ids + [samples.EOS] * (96 - len(ids)) for ids in expected] * 3
    evaluated = [row for rank in ranks for batch in rank["eval_batches"] for row in batch]
    assert all(row in evaluated for row in table(run, "validation")["chosen_input_ids"].to_pylist())
    for rank in ranks:
        assert rank["steps"] == 9
        assert all(map(math.isfinite, [*rank["losses"], rank["eval_losses"][0]]))

"""Two CPU ranks of real DeepSpeed and FSDP take the step of the examples one by one, however they share the work."""

import math
import sys

import pytest
import torch
import transformers

import varprep
from tests import samples
from tests.samples import table
from tests.trainers import handing, processes, tiny
from tests.trainers.test_step_loss import weighted_records, weighted_step
from tests.trainers.test_trees import branching_chats

AUTO = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size"], "auto")


def deepspeed(stage, **config):
    zero = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True}
    return {"deepspeed": {**AUTO, "gradient_clipping": "auto", "zero_optimization": zero, **config}}


FSDP = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "FULL_STATE_DICT"}}
ULYSSES = {"parallelism": {"sp_size": 2, "sp_backend": "deepspeed"}}
JOBS = {
    "ZeRO-2": ("weighted", deepspeed(2), {}),
    "bfloat16": ("weighted", deepspeed(2, bf16={"enabled": "auto"}) | {"bf16": True}, {}),
    "FSDP": ("packed", FSDP, {"evaluate": True, "trainer": "SFT"}),
    "ZeRO-3": ("packed", deepspeed(3), {"evaluate": True}),
    "adapter": ("chatml", deepspeed(3), {"trainer": "SFT", "embeddings": tiny.VOCABULARY + 2}),
    "DPO, ZeRO-3": ("pairs", deepspeed(3), {"trainer": "DPO", "halved": True}),
    "DPO, FSDP": ("pairs", FSDP, {"trainer": "DPO", "halved": True}),
    "trees, ZeRO-3": ("trees", deepspeed(3), {}),
    "trees, FSDP": ("trees", FSDP, {"trainer": "SFT"}),
    "DPO on trees, ZeRO-3": ("pair trees", deepspeed(3), {"trainer": "DPO", "halved": True}),
    "DPO on trees, FSDP": ("pair trees", FSDP, {"trainer": "DPO", "halved": True}),
    "Ulysses, weighted": ("weighted", deepspeed(2), ULYSSES),
    "Ulysses, packed": ("packed", deepspeed(2), ULYSSES),
    "AutoTP": ("packed", deepspeed(1, tensor_parallel={"autotp_size": 2}), {"evaluate": True}),
}
LAST = {"Ulysses": ("padded", deepspeed(2) | {"per_device_train_batch_size": 1}, ULYSSES)}
"""It changes attention, and AutoTP the process groups, for the rest of a process."""


@pytest.fixture(scope="module")
def home(examples, tmp_path_factory):
    """Runs of one step, which holds every example once. They are planned for two data-parallel ranks."""
    home, tokenizer = tmp_path_factory.mktemp("sharded"), samples.tiny_tokenizer()
    weighted = varprep.tokenize(weighted_records(), tokenizer=tokenizer, weight_column="weight", token_column=["top"])
    chatml = varprep.tokenize(samples.chats(8), tokenizer=tokenizer, chat_template="chatml", train_on="assistant")
    chats = varprep.tokenize(branching_chats(30), tokenizer=tokenizer, output=home / "chats")
    for name, (rows, accumulation) in {
        "trees": (varprep.pack(chats, seq_len=72, share_prefixes=True), 2),
        "pair trees": (varprep.pack(examples / "pairs", seq_len=256, share_prefixes=True), 2),
        "weighted": (varprep.pack(weighted, seq_len=64), 2),
        "packed": (varprep.pack(examples / "text", seq_len=128, overflow="error"), 2),
        "padded": (varprep.pad(examples / "text", seq_len=48, overflow="error"), 10),
        "pairs": (varprep.pad(examples / "pairs", seq_len=64, target="trl"), 10),
        "chatml": (varprep.pad(chatml, seq_len=96), 2),
    }.items():
        run = varprep.repeat_epochs(rows, epochs=1, batch_size=2, world_size=2, grad_accum=accumulation)
        assert varprep.open(run.save(home / name)).steps == 1
    return home


@pytest.fixture(scope="module")
def reports(home, model_folder):
    found = {}
    for launch in (JOBS, LAST):
        jobs = {}
        for name, (run, arguments, options) in launch.items():
            arguments = handing.PLAIN_DESCENT | arguments | {"output_dir": home / f"saved {name}"}
            jobs[name] = {"folder": home / run, "model": model_folder, "arguments": arguments, **options}
        ranks = processes.reports(sys.executable, "sharded", jobs, ranks=2, cwd=home)
        found |= {name: [rank[name] for rank in ranks] for name in jobs}
    return found


@pytest.mark.parametrize("name", ["ZeRO-2", "ZeRO-3", "FSDP", "AutoTP", "Ulysses"])
def test_the_step_and_the_evaluation_are_those_of_the_examples(home, reports, examples, model_folder, name):
    model, trained = tiny.load(model_folder), tiny.load(home / f"saved {name}")
    if name == "ZeRO-2":
        loss, gradients = weighted_step(model, "token")
    else:
        loss, gradients = handing.one_by_one(model, table(examples / "text").to_pylist())
    torch.testing.assert_close(handing.weights_of(model) - handing.weights_of(trained), gradients, atol=1e-5, rtol=0)
    held_out = handing.one_by_one(trained, table(examples / "text", "validation").to_pylist())[0]
    for report in reports[name]:
        assert (report["steps"], report["loss"]) == (1, pytest.approx(loss, abs=tiny.TOLERANCE))
        assert name in ("ZeRO-2", "Ulysses") or report["eval_loss"] == pytest.approx(held_out, abs=tiny.TOLERANCE)


@pytest.mark.parametrize("name", ["trees, ZeRO-3", "trees, FSDP"])
def test_so_is_the_step_on_rows_that_share_prefixes(home, reports, model_folder, name):
    model, trained = tiny.load(model_folder), tiny.load(home / f"saved {name}")
    loss, gradients = handing.one_by_one(model, table(home / "chats").to_pylist())
    torch.testing.assert_close(handing.weights_of(model) - handing.weights_of(trained), gradients, atol=1e-5, rtol=0)
    assert [report["loss"] for report in reports[name]] == pytest.approx([loss] * 2, abs=tiny.TOLERANCE)


@pytest.mark.parametrize("name", [name for name in JOBS if name.startswith("DPO")])
def test_the_reference_is_the_model_as_it_is_given_even_if_that_is_sharded(reports, name):
    assert [report["loss"] for report in reports[name]] == pytest.approx([math.log(2)] * 2, abs=tiny.TOLERANCE)


def test_weights_and_token_columns_stay_float32_beside_a_model_in_16_bits(reports):
    assert [report["types"] for report in reports["bfloat16"]] == [["torch.float32"]] * 2


@pytest.mark.parametrize(
    ("name", "message"), [("weighted", "ignore the rows' loss_weights"), ("packed", "varprep pad")]
)
def test_what_ulysses_would_train_wrongly_is_refused(reports, name, message):
    assert all(message in report["refusal"] for report in reports[f"Ulysses, {name}"])


def test_a_sharded_adapter_with_new_tokens_is_saved_whole(home, reports):
    chat = transformers.pipeline("text-generation", str(home / "saved adapter"))
    assert chat.tokenizer.convert_tokens_to_ids("<|im_end|>") in chat.model.generation_config.eos_token_id

"""Whatever its family, a model gets the loss of its examples one by one, or is refused with commands that work."""

import itertools
import random
import re

import numpy as np
import pytest
import torch
from transformers import AttentionInterface, FalconConfig, FalconForCausalLM, Trainer, default_data_collator

import varprep
from tests import samples
from tests.trainers import families, handing, tiny
from varprep.integrations.transformers import check_trainer, trainer_inputs

NEED_KERNELS = "qwen3_next qwen3_5 qwen3_5_text qwen3_5_moe_text lfm2 granitemoehybrid falcon_h1 nemotron_h mamba2"
REFUSED = {"bloom", "mamba", *NEED_KERNELS.split()}
FALCON = {"vocab_size": tiny.VOCABULARY, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
NO_DROPOUT = dict.fromkeys(["dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A few chats, and a run whose only step holds them all, in two micro-batches of two rows."""
    home = tmp_path_factory.mktemp("families")
    records = samples.write_jsonl(home / "chats.jsonl", samples.chats(12, most=4))
    varprep.tokenize(records, tokenizer=samples.tiny_tokenizer(), output=home / "EXAMPLES")
    rows = varprep.pack(home / "EXAMPLES", seq_len=72)
    assert varprep.repeat_epochs(rows, epochs=1, batch_size=2, grad_accum=2, output=home / "run")
    assert varprep.open(home / "run").steps == 1
    return home


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def expected_loss(model, home):
    return tiny.loss_one_by_one(model, home / "EXAMPLES")


def trained_loss(model, run, trainer="Trainer"):
    return handing.build(trainer, run, model, learning_rate=0).train().training_loss


@pytest.mark.parametrize("family", [family for family in families.ALL if family not in REFUSED])
def test_a_family_gets_the_loss_of_its_examples(home, family):
    model = families.build(family, **NO_DROPOUT)
    assert trained_loss(model, home / "run") == pytest.approx(expected_loss(model, home), abs=tiny.TOLERANCE)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen2_5_vl", "qwen3_vl"])
def test_so_it_does_in_trl(home, family):
    model = families.build(family, router_aux_loss_coef=0.0)
    expected = expected_loss(model, home)
    assert trained_loss(model, home / "run", "SFT") == pytest.approx(expected, abs=tiny.TOLERANCE)


@pytest.mark.parametrize("family", sorted(REFUSED))
def test_a_family_that_leaks_is_refused_and_trains_right_on_padded_rows(home, family):
    model = families.build(family)
    with pytest.raises(varprep.VarprepError, match=r"crosses from one example.*`varprep pad EXAMPLES --seq-len 72"):
        trainer_inputs(home / "run", model, handing.arguments())
    expected = expected_loss(model, home)
    packed = default_data_collator(list(varprep.open(home / "run")))
    assert abs(model(**packed, use_cache=False).loss.item() - expected) > 10 * tiny.TOLERANCE  # the control
    rows = varprep.pad(home / "EXAMPLES", seq_len=40)
    run = varprep.repeat_epochs(rows, epochs=1, batch_size=6, grad_accum=2, output="padded")
    assert trained_loss(model, run) == pytest.approx(expected, abs=tiny.TOLERANCE)


def test_the_commands_of_a_refusal_run(home, shell, tmp_path):
    model = families.build("mamba")
    with pytest.raises(varprep.VarprepError) as refusal:
        trainer_inputs(home / "run", model, handing.arguments())
    shell(re.search(r"`(varprep pad .*)`", str(refusal.value))[1].replace("EXAMPLES", str(home / "EXAMPLES")))
    assert handing.train(handing.build("Trainer", tmp_path / "padded", model))["steps"] == 3


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "deepseek_v3", "mpt", "falcon_h1", "lfm2", "mamba"])
def test_the_verdict_holds_in_bfloat16_with_dropout_and_faint_leaks(home, family):
    model = families.build(family, torch.bfloat16, initializer_range=0.02, attention_dropout=0.5).train()
    if family in REFUSED:
        with pytest.raises(varprep.VarprepError, match="crosses"):
            trainer_inputs(home / "run", model, handing.arguments())
    else:
        assert trainer_inputs(home / "run", model, handing.arguments(bf16=True))["model"] is model


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_the_model_and_the_random_state_stay_as_they_were(home, family):
    model = families.build(family).train()
    model.get_input_embeddings().eval()
    args, trainer = handing.arguments(), handing.build("Trainer", home / "run", model)

    def state():
        modules = [(module.training, len(module._forward_hooks)) for module in model.modules()]
        weights = handing.weights_of(model).tolist(), [weight.grad for weight in model.parameters()]
        generators = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
        return modules, weights, generators, model.config.to_dict(), args.to_dict()

    before = state()
    trainer_inputs(home / "run", model, args)
    check_trainer(trainer, home / "run")
    assert state() == before


def flash_attention(module, query, key, value, attention_mask, *, position_ids, cu_seq_lens_q=None, **others):
    """Like the kernel, it takes no mask. Like transformers, it reads boundaries from positions only at batch size 1."""
    bounds = [0, query.shape[2]] if cu_seq_lens_q is None else cu_seq_lens_q.tolist()
    if cu_seq_lens_q is None and len(query) == 1:
        bounds = [*(position_ids[0] == 0).nonzero().flatten().tolist(), query.shape[2]]
    spans = [slice(*span) for span in itertools.pairwise(bounds)]
    attend = torch.nn.functional.scaled_dot_product_attention
    parts = [attend(query[:, :, span], key[:, :, span], value[:, :, span], is_causal=True) for span in spans]
    return torch.cat(parts, dim=2).transpose(1, 2), None


def test_attention_that_takes_no_mask_gets_flattened_rows(home):
    AttentionInterface.register("kernel", flash_attention)
    model = families.build("llama", attention="kernel")
    assert trained_loss(model, home / "run") == pytest.approx(expected_loss(model, home), abs=tiny.TOLERANCE)
    inputs = trainer_inputs(home / "run", model, handing.arguments())
    with pytest.raises(varprep.VarprepError, match="collate_flat"):
        check_trainer(Trainer(**inputs | {"data_collator": default_data_collator}), home / "run")


def test_a_convolution_that_can_restart_is_given_seq_idx(home, monkeypatch):
    """A stand-in for the GPU kernel of causal-conv1d, in a real hybrid model."""

    def convolve(states, weight, bias=None, *, seq_idx=None, **others):
        lengths = (
            [states.shape[-1]] if seq_idx is None else seq_idx[0].unique_consecutive(return_counts=True)[1].tolist()
        )
        parts = [torch.nn.functional.pad(part, (weight.shape[-1] - 1, 0)) for part in states.split(lengths, -1)]
        return torch.cat([torch.conv1d(part, weight[:, None], bias, groups=len(weight)) for part in parts], -1)

    model = families.build("lfm2")
    expected = expected_loss(model, home)
    monkeypatch.setattr("transformers.models.lfm2.modeling_lfm2.causal_conv1d_fn", convolve)
    assert trained_loss(model, home / "run") == pytest.approx(expected, abs=tiny.TOLERANCE)


def test_a_model_that_counts_positions_for_itself_is_refused(home):
    model = families.build("gpt2")
    model.transformer.wpe.register_forward_pre_hook(lambda module, given: torch.arange(given[0].shape[-1])[None])
    with pytest.raises(varprep.VarprepError, match="depend on where it lies"):
        trainer_inputs(home / "run", model, handing.arguments())


def test_a_leak_that_begins_only_after_128_tokens_is_found(home):
    with pytest.raises(varprep.VarprepError, match="crosses"):
        trainer_inputs(varprep.pack(home / "EXAMPLES", seq_len=256), families.build("deepseek_v4"), handing.arguments())


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: families.build("llama4_text", attention_chunk_size=64), "restarts every 64 positions"),
        (lambda: families.build("llama4_text", floor_scale=64), "temperature changes every 64 positions"),
        (lambda: FalconForCausalLM(FalconConfig(**FALCON, alibi=True)), "ALiBi is counted along the row"),
    ],
)
def test_what_is_counted_along_a_row_is_refused(home, build, reason):
    with pytest.raises(varprep.VarprepError, match=reason):
        trainer_inputs(home / "run", build(), handing.arguments())


@pytest.mark.parametrize("family", ["llama", "mixtral", "mamba"])
def test_a_model_that_is_not_ready_is_tested_when_training_begins(home, monkeypatch, family):
    """As under DeepSpeed or FSDP."""
    monkeypatch.setattr("varprep.integrations.trainer.leaks.is_sharded", lambda args: True)
    model = families.build(family)
    inputs = trainer_inputs(home / "run", model, handing.arguments(learning_rate=0))
    with pytest.raises(varprep.UsageError, match="has not been tested for leaks"):
        inputs["data_collator"]([varprep.open(home / "run")[0]])
    if family in REFUSED:
        with pytest.raises(varprep.VarprepError, match="crosses"):
            Trainer(**inputs).train()
    else:
        assert Trainer(**inputs).train().training_loss == pytest.approx(expected_loss(model, home), abs=tiny.TOLERANCE)

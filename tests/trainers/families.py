"""Tiny random models of many families, built from their configs."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.samples import BOS, EOS
from tests.trainers.tiny import VOCABULARY

_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
    "initializer_range": 0.2,  # with the usual small weights, the context hardly moves the loss
}
_EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARED = {**_EXPERTS, "shared_expert_intermediate_size": 16}
_WINDOW = {"sliding_window": 8}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
_PER_LAYER = {**_WINDOW, "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
_BOTH_LAYERS = {"layer_types": ["sliding_attention", "full_attention"], "num_kv_shared_layers": 0}

TEXT = {
    **{name: {} for name in ["llama", "qwen2", "qwen3", "gemma", "phi", "phi3", "olmo", "olmo2"]},
    **{name: {} for name in ["gpt2", "gpt_neox", "gpt_bigcode"]},
    **{name: {} for name in ["granite", "cohere", "stablelm", "starcoder2", "smollm3", "glm4", "bloom", "mamba"]},
    **dict.fromkeys(["mistral", "gemma2", "gemma3_text", "olmo3"], _WINDOW),
    "gemma4_text": {**_PER_LAYER, **_BOTH_LAYERS, "global_head_dim": 16},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32, "init_std": 0.2},
    "gptj": {"rotary_dim": 8},
    "mpt": {"max_seq_len": 512},
    "mixtral": _EXPERTS,
    "llama4_text": {"intermediate_size_mlp": 32, "num_local_experts": 2, "no_rope_layers": [1, 0]},
    "olmoe": _EXPERTS,
    "qwen3_moe": _EXPERTS,
    "gpt_oss": {**_EXPERTS, **_WINDOW},
    "deepseek_v3": {
        **_EXPERTS,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "head_dim": 8,
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
    "qwen3_next": {**_LINEAR, **_SHARED},
    "qwen3_5_text": _LINEAR,
    "qwen3_5_moe_text": {**_LINEAR, **_SHARED},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {**_MAMBA, **_EXPERTS, "layer_types": ["mamba", "attention"], "shared_intermediate_size": 16},
    "falcon_h1": {**_MAMBA, "mamba_d_ssm": 64},
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 1,
        "chunk_size": 8,
    },
    "mamba2": {"num_heads": 4, "n_groups": 1, "state_size": 8, "chunk_size": 8},
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
WRAPPED = {
    "llava": ({"model_type": "llama"}, {**_TOWER, "model_type": "clip_vision_model"}),
    "gemma3": (_WINDOW, _TOWER),
    "qwen2_5_vl": (_MROPE, _QWEN_TOWER),
    "qwen3_vl": (_MROPE, {**_QWEN_TOWER, "deepstack_visual_indexes": []}),
    "qwen3_5": (_LINEAR, _QWEN_TOWER),
}
"""Models that hold a text model beside an image model."""
ALL = [*TEXT, *WRAPPED]


def build(family, dtype=torch.float32, attention=None, **settings):
    torch.manual_seed(0)
    if family in WRAPPED:
        text, tower = WRAPPED[family]
        config = AutoConfig.for_model(family, text_config=_SMALL | text | settings, vision_config=dict(tower))
        return AutoModelForImageTextToText.from_config(config, dtype=dtype, attn_implementation=attention)
    config = AutoConfig.for_model(family, **_SMALL | TEXT.get(family, {}) | settings)
    return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)

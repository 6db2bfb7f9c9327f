"""What the config.json beside a tokenizer says about its model."""

import re
from collections.abc import Mapping
from typing import Any

_ENCODERS = ("bert", "electra", "mpnet", "longformer", "funnel", "big_bird", "canine")
_LAYER_LISTS = ("layer_types", "layers_block_type", "block_types")
_STATEFUL_LAYER = re.compile("linear|conv|mamba|recurrent|hybrid")
_STATEFUL_KEY = re.compile("mamba_|ssm_|conv_kernel|conv_L_cache|linear_conv|linear_attn|rwkv|xlstm")


def architecture(model: Mapping[str, Any]) -> str | None:
    classes = str(model.get("architectures") or "")
    if model.get("is_encoder_decoder"):
        return "encoder-decoder"
    if model.get("is_decoder") or "CausalLM" in classes or "LMHeadModel" in classes:
        return "decoder"
    if "MaskedLM" in classes or any(family in str(model.get("model_type")) for family in _ENCODERS):
        return "encoder"
    return None


def text_model(model: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's part of a config that may also describe an image or audio encoder."""
    return inner if isinstance(inner := model.get("text_config"), dict) else model


def carries_state(model: Mapping[str, Any]) -> bool:
    """Whether it has recurrent, convolutional or linear-attention layers, which position ids don't reset."""
    config = text_model(model)
    if listed := [config[key] for key in _LAYER_LISTS if config.get(key)]:
        return bool(_STATEFUL_LAYER.search(str(listed)))
    return any(map(_STATEFUL_KEY.match, [*config, str(config.get("model_type"))]))

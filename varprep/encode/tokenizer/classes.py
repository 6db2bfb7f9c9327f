"""Makes a tokenizer's files give the same ids through `AutoTokenizer`, which servers load, as tokenizer.json alone.

For some classes, transformers 5 keeps only the vocabulary and the merges of that file, and builds the rest anew. Most
files of Llama's class differ from the result, and so do those of GPT-2's that split off digits, as SmolLM2's does.
"""

import json
from typing import Any

from varprep.encode.tokenizer.finding import (
    MODEL,
    SETTINGS,
    TOKENIZER,
    Files,
    has_processor,
    read_settings,
    with_settings,
)

LOADED_AS_SAVED = frozenset(
    """
    arctic aria chatlm ernie4_5 ernie4_5_moe fuyu granite granitemoe h2ovl_chat hyperclovax hyperclovax_vlm internlm2
    internlm3 iquestcoder jamba llava llava_next minicpm3 minicpm_ocr minicpmv minicpmv4_6 minicpmv4_7 ministral
    ministral3 mistral mistral3 mixtral molmo nemotron openvla paddleocr_vl persimmon phi3 phi3_v phimoe pixtral
    stablelm step3_vl vipllava
    """.split()  # noqa: SIM905
)
"""Types of model for which `AutoTokenizer` disregards the class, and loads the file as it is."""


def as_its_class_builds_it(files: Files, name: str) -> Files:
    """Files that need no change keep their bytes."""
    settings, model = (read_settings(files, file, name) for file in (SETTINGS, MODEL))
    declared = str(settings.get("tokenizer_class") or model.get("tokenizer_class")).removesuffix("Fast")
    if str(model.get("model_type")) in LOADED_AS_SAVED:
        return files
    if declared in ("LlamaTokenizer", "CodeLlamaTokenizer"):
        return _as_llama(files, settings, declared)
    return _as_gpt2(files, settings) if declared == "GPT2Tokenizer" else files


def _as_gpt2(files: Files, settings: dict[str, Any]) -> Files:
    """The class leaves out a step for digits, and so splits the white space before a number otherwise.

    The model was trained with the step, so it stays, and the files name a class that keeps it. But a processor builds
    its own tokenizer, so for a model that has one the step goes.
    """
    if b'"individual_digits"' not in files[TOKENIZER]:  # that step's setting; parsing the file would slow every start
        return files
    if not has_processor(files):
        return with_settings(files, settings | {"tokenizer_class": "PreTrainedTokenizerFast"})
    match saved := json.loads(files[TOKENIZER].decode("utf-8-sig")):
        case {"pre_tokenizer": {"pretokenizers": [{"type": "Digits"}, {"type": "ByteLevel"} as rest]}}:
            return _with_definition(files, saved | {"pre_tokenizer": rest})
    return files


def _as_llama(files: Files, settings: dict[str, Any], declared: str) -> Files:
    saved = json.loads(files[TOKENIZER].decode("utf-8-sig"))
    is_byte_level = '"ByteLevel"' in json.dumps([saved.get("pre_tokenizer"), saved.get("decoder")])
    if is_byte_level or "merges" not in saved["model"]:
        return files
    scheme = "always" if settings.get("legacy") and declared == "LlamaTokenizer" else "first"
    built: dict[str, Any] = saved | {
        "normalizer": None,
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": "never" if settings.get("add_prefix_space") is False else scheme,
            "split": False,
        },
        "model": saved["model"] | {"fuse_unk": True, "byte_fallback": True},
    }
    if built["model"].get("ignore_merges"):
        built["model"]["ignore_merges"] = False
    return files if built == saved else _with_definition(files, built)


def _with_definition(files: Files, definition: dict[str, Any]) -> Files:
    return files | {TOKENIZER: json.dumps(definition, separators=(",", ":")).encode()}

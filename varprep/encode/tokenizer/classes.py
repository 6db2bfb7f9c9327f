"""What `AutoTokenizer` changes in a tokenizer because of its class, written into tokenizer.json.

For Llama's class, transformers 5 keeps only the vocabulary and the merges of that file, and builds the rest anew. Most
files of that class differ from the result, and servers load the model through `AutoTokenizer`.
"""

import json
from typing import Any

from varprep.encode.tokenizer.finding import MODEL, SETTINGS, TOKENIZER, Files, read_settings

LOADED_AS_SAVED = frozenset(
    """
    arctic aria chatlm ernie4_5 ernie4_5_moe fuyu granite granitemoe h2ovl_chat hyperclovax hyperclovax_vlm internlm2
    internlm3 iquestcoder jamba llava llava_next minicpm3 minicpm_ocr minicpmv minicpmv4_6 minicpmv4_7 ministral
    ministral3 mistral mistral3 mixtral molmo nemotron openvla paddleocr_vl persimmon phi3 phi3_v phimoe pixtral
    stablelm step3_vl vipllava
    """.split()  # noqa: SIM905
)
"""Types of model for which `AutoTokenizer` disregards a class of Llama's, and loads the file as it is."""


def as_its_class_builds_it(files: Files, name: str) -> Files:
    """Files that need no change keep their bytes."""
    settings, model = (read_settings(files, file, name) for file in (SETTINGS, MODEL))
    declared = str(settings.get("tokenizer_class") or model.get("tokenizer_class")).removesuffix("Fast")
    if declared not in ("LlamaTokenizer", "CodeLlamaTokenizer") or str(model.get("model_type")) in LOADED_AS_SAVED:
        return files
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
    return files if built == saved else files | {TOKENIZER: json.dumps(built, separators=(",", ":")).encode()}

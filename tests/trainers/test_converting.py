"""Models with no tokenizer.json."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import sentencepiece
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

import varprep
from tests.samples import table

TEXTS = ["Hello  wörld, it's 12,345!\n\tNew line", " 你好 🙂 a space first"]
OWN_CODE = """
import pathlib
from transformers import GPT2Tokenizer
pathlib.Path({marker!r}).touch()
class Own(GPT2Tokenizer):
    pass
"""


@pytest.fixture
def older_gpt2(tmp_path):
    (folder := tmp_path / "the model's folder").mkdir()
    for file in ("config.json", "tokenizer_config.json", "vocab.json", "merges.txt"):
        shutil.copy(hf_hub_download("openai-community/gpt2", file), folder)
    return folder


def ids_of(tokenizer):
    examples = varprep.tokenize([{"text": text} for text in TEXTS], tokenizer=tokenizer)
    return [row["input_ids"].tolist() for row in varprep.open(examples)]


def expected(model):
    theirs = AutoTokenizer.from_pretrained(model)
    return [[*ids, theirs.eos_token_id] for ids in theirs(TEXTS).input_ids]


def follow(error, folder):
    """Run the error's Python line as a user would, and give the folder that it says to pass."""
    line, saved = re.search(r"`(python -c .*)`\. Then pass --tokenizer ([\w-]+)\.", str(error)).groups()
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "HF_MODULES_CACHE": str(folder / "modules")}
    subprocess.run(["bash", "-c", line], cwd=folder, env=environment, check=True)
    return folder / saved


def test_a_sentencepiece_model_gives_the_ids_of_autotokenizer_and_keeps_its_template(tmp_path):
    (folder := tmp_path / "llama").mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(argparse.__doc__.splitlines() + TEXTS),
        model_prefix=str(folder / "tokenizer"),
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    template = "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    assert ids_of(folder) == expected(folder)
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "New line"}]
    varprep.tokenize([{"messages": chat}], tokenizer=folder, output=tmp_path / "out")
    theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, return_dict=False)
    assert table(tmp_path / "out")["input_ids"].to_pylist() == [theirs]
    assert ids_of(tmp_path / "out/.tokenizer") == expected(folder)


def test_a_vocabulary_with_merges_gives_the_published_ids(older_gpt2):
    assert ids_of(older_gpt2) == expected("openai-community/gpt2")


def test_a_class_that_finds_no_vocabulary_is_not_taken_for_a_tiny_one(older_gpt2):
    (older_gpt2 / "vocab.json").rename(older_gpt2 / "old_vocab.json")
    (older_gpt2 / "merges.txt").unlink()
    with pytest.raises(varprep.VarprepError, match="found no vocabulary"):
        ids_of(older_gpt2)


def test_a_failure_of_transformers_is_one_line_with_its_cause(older_gpt2):
    (older_gpt2 / "merges.txt").unlink()
    with pytest.raises(varprep.VarprepError, match=r"^[^\n]*couldn't make one: \w+Error: [^\n]*merges[^\n]*$"):
        ids_of(older_gpt2)


def test_without_transformers_the_errors_lines_make_one(older_gpt2, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(varprep.VarprepError, match="pip install") as raised:
        patch.setitem(sys.modules, "transformers", None)
        ids_of(older_gpt2)
    assert ids_of(follow(raised.value, tmp_path)) == expected("openai-community/gpt2")


def test_a_models_code_runs_only_when_the_user_follows_the_error(older_gpt2, tmp_path):
    (older_gpt2 / "own.py").write_text(OWN_CODE.format(marker=str(marker := tmp_path / "ran")))
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (older_gpt2 / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(varprep.VarprepError, match="the model's own code") as raised:
        ids_of(older_gpt2)
    assert not marker.exists()
    saved = follow(raised.value, tmp_path)
    marker.unlink()
    assert ids_of(saved) == expected("openai-community/gpt2")
    assert not marker.exists()

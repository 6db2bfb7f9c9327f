"""Tokenizer folders and objects, against what transformers makes of them."""

import json
import re
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

import varprep
from tests.encode.conftest import PREPEND, pieces_files
from tests.samples import IGNORE, table, texts, tiny_tokenizer, write_jsonl
from tests.trainers.tokenizer_folders import TEMPLATE, TEXTS, definition, edited_folder
from varprep.encode.tokenizer.classes import LOADED_AS_SAVED
from varprep.encode.tokenizer.loading import load_tokenizer
from varprep.options.encoding import EncodeOptions

CHAT = [
    {"role": "user", "content": "What is 2 + 2?"},
    {"role": "assistant", "content": "<think>Easy.</think> Four."},
]


def test_an_edited_folder_and_its_stored_copy_give_the_ids_of_transformers(tmp_path):
    written = definition()
    for seed in range(200):
        folder = edited_folder(tmp_path / str(seed), written, seed)
        theirs, ours = PreTrainedTokenizerFast.from_pretrained(folder), load_tokenizer(EncodeOptions(tokenizer=folder))
        expected = theirs(TEXTS).input_ids
        assert [[*ours.opening, *ours.engine.encode_one(text)] for text in TEXTS] == expected, seed
        assert (ours.facts["vocab_size"], ours.facts["eos_id"]) == (len(theirs), theirs.eos_token_id), seed
        assert set(ours.specials) == {i for i, token in theirs.added_tokens_decoder.items() if token.special}, seed
        rendered = "|".join(ours.roles.get(name, "") for name in re.findall(r"\w+", TEMPLATE))
        assert rendered == theirs.apply_chat_template(CHAT, tokenize=False), seed
        shutil.rmtree(folder)
        folder.mkdir()
        for name, content in ours.files.items():
            (folder / name).write_bytes(content)
        assert PreTrainedTokenizerFast.from_pretrained(folder)(TEXTS).input_ids == expected, seed


def llama_folder(folder, settings, model_type):
    """As Llama 2 was published: a normalizer puts the space mark before every stretch of text."""
    folder.mkdir()
    files = pieces_files(normalizer=PREPEND)
    named = json.loads(files["tokenizer_config.json"]) | {"tokenizer_class": "LlamaTokenizer"}
    files["tokenizer_config.json"] = json.dumps(named | settings).encode()
    if model_type:
        files["config.json"] = json.dumps({"model_type": model_type}).encode()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("model_type", [None, "llama", "mistral", "phi3"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"legacy": True},
        {"legacy": False, "add_prefix_space": None},
        {"add_prefix_space": False},
        {"tokenizer_class": "LlamaTokenizerFast"},
        {"tokenizer_class": "CodeLlamaTokenizer", "legacy": True},
        {"tokenizer_class": "PreTrainedTokenizerFast"},
    ],
)
def test_llamas_class_gives_the_ids_of_autotokenizer(tmp_path, settings, model_type):
    folder = llama_folder(tmp_path / "model", settings, model_type)
    theirs = AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": " ab  ok é"}, {"role": "assistant", "content": "ok ab"}]
    for number, given in enumerate([folder, theirs, tmp_path / "0/.tokenizer"]):
        varprep.tokenize([{"messages": chat}], tokenizer=given, output=tmp_path / str(number))
        assert table(tmp_path / str(number))["input_ids"].to_pylist() == [theirs.apply_chat_template(chat)["input_ids"]]
    ours = load_tokenizer(EncodeOptions(tokenizer=folder)).engine
    for text in ("ab", " ab", "a</s>b <s> ok", "\n é"):
        assert ours.encode_one(text) == theirs.encode(text, add_special_tokens=False)


def test_autotokenizer_gives_the_stored_ids_though_its_class_would_drop_the_step_for_digits(tmp_path, smollm):
    text = "Do this:\n\n1. Mix  2 eggs"
    ids = PreTrainedTokenizerFast.from_pretrained(smollm)(text).input_ids
    assert AutoTokenizer.from_pretrained(smollm)(text).input_ids != ids
    varprep.tokenize([{"text": text}], tokenizer=smollm, output=tmp_path / "out")
    loaded = AutoTokenizer.from_pretrained(tmp_path / "out/.tokenizer")
    assert table(tmp_path / "out")["input_ids"].to_pylist() == [[*ids, loaded.eos_token_id]]
    assert loaded(text).input_ids == ids


def test_the_model_types_that_disregard_llamas_class_are_those_of_transformers():
    assert {TOKENIZER_MAPPING_NAMES[name] for name in LOADED_AS_SAVED} <= {"TokenizersBackend", "MistralCommonBackend"}


def test_split_special_tokens_keeps_them_as_text(tmp_path, gpt2):
    theirs = PreTrainedTokenizerFast.from_pretrained(gpt2, eos_token="<|endoftext|>", split_special_tokens=True)
    theirs.save_pretrained(tmp_path / "saved")
    varprep.tokenize([{"text": "a<|endoftext|>b"}], tokenizer=tmp_path / "saved", output=tmp_path / "out")
    assert table(tmp_path / "out")["input_ids"].to_pylist() == [[*theirs("a<|endoftext|>b").input_ids, 50256]]


def test_a_tokenizer_object_counts_with_the_changes_made_to_it(tmp_path, smollm):
    theirs = AutoTokenizer.from_pretrained(smollm)
    theirs.add_tokens(["<think>", "</think>"])
    theirs.chat_template = theirs.chat_template.replace("SmolLM", "Pat")
    source = write_jsonl(tmp_path / "chats.jsonl", [{"messages": CHAT}])
    examples = varprep.tokenize(source, tokenizer=theirs, output=tmp_path / "out")
    (ids,) = table(tmp_path / "out")["input_ids"].to_pylist()
    assert ids == theirs.apply_chat_template(CHAT)["input_ids"]
    assert len(theirs) - 1 in ids
    assert varprep.verify(examples, source="all")["ok"]


def test_a_base_model_learns_chatml_by_the_summarys_steps(tmp_path, gpt2, caplog):
    source = write_jsonl(tmp_path / "chats.jsonl", [{"messages": CHAT}])
    examples = varprep.tokenize(
        source, tokenizer=gpt2, chat_template="chatml", add_tokens="<think>,</think>", output=tmp_path / "out"
    )
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1))
    scope = {"model": model, "AutoTokenizer": AutoTokenizer}
    exec(re.search(r"with it: (.*)\. With LoRA", caplog.text)[1], scope)
    tokenizer, (row,) = scope["tokenizer"], table(tmp_path / "out").to_pylist()
    assert len(tokenizer) == 50257 + 4
    assert row["input_ids"] == tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert tokenizer.decode([label for label in row["labels"] if label != IGNORE]) == CHAT[1]["content"] + "<|im_end|>"
    assert (tokenizer.eos_token, tokenizer.pad_token) == ("<|im_end|>", "<|endoftext|>")
    assert model.generation_config.eos_token_id == tokenizer.eos_token_id
    assert model(torch.tensor([row["input_ids"]]), labels=torch.tensor([row["labels"]])).loss.isfinite()
    assert varprep.verify(examples, source="all")["ok"]


STATEFUL = "qwen3_next qwen3_5 qwen3_5_moe lfm2_moe granitemoehybrid falcon_h1 nemotron_h mamba mamba2 jamba bamba"
STATEFUL += " recurrent_gemma rwkv xlstm zamba2 minimax"
ATTENTION = "llama mistral qwen2 qwen3 qwen3_vl gemma3 gemma3n llama4 phi3 gpt2 gpt_oss deepseek_v3 phi4_multimodal"


@pytest.mark.parametrize("family", [*STATEFUL.split(), *ATTENTION.split()])
def test_pack_warns_of_the_models_that_carry_state_between_examples(tmp_path, caplog, family):
    folder = shutil.copytree(tiny_tokenizer(), tmp_path / "model")
    AutoConfig.for_model(family).to_json_file(folder / "config.json")
    varprep.pack(varprep.tokenize(texts(9), tokenizer=folder), seq_len=64)
    assert ("linear-attention layers" in caplog.text) == (family in STATEFUL.split())

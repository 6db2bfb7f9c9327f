import json
import pickle
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from varprep.encode.encoder import make_encoder
from varprep.encode.tokenizer.loading import Tokenizer
from varprep.errors import UsageError
from varprep.options.encoding import EncodeOptions

TEXTS = [
    "Hello world",
    " x\n\n  y \t",
    "naïve cafe\u0301 ﬁ 你好 🙂 \U00013000",
    "12,345.6 it's\r\n",
    "a\x00b\x04",
    "<|endo",
]
PARTS = st.sampled_from(["a", " ", "\n", "é", "'s", "12", "<", "|>", "<|endoftext|>", "<s>", "<pad>", "[PAD]", "你"])


@pytest.mark.parametrize("name", ["gpt2", "smol", "roberta", "xlm", "bert", "t5", "first", "prepend", "rstrip"])
@pytest.mark.parametrize("times", [1, 200])
def test_ids_are_the_references_and_end_in_one_eos(encode, reference, name, times):
    texts = [text * times for text in TEXTS]
    result = encode([{"text": text} for text in texts], name)
    eos = result.tokenizer.facts["eos_id"]
    expected = [reference(name, text) for text in texts]
    assert result.ids == [ids if ids[-1] == eos else [*ids, eos] for ids in expected]
    assert result.encoded.labels is None and not result.warnings


@pytest.mark.parametrize("name", ["gpt2", "smol", "bert", "t5", "first", "prepend"])
@given(texts=st.lists(st.lists(PARTS, max_size=6).map("".join), min_size=1, max_size=8))
def test_a_text_gets_the_same_ids_in_any_company(tokenizer_named, reference, name, texts):
    ids, lengths = tokenizer_named(name).engine.encode(texts)
    expected = [reference(name, text, False) for text in texts]
    assert lengths.tolist() == list(map(len, expected))
    assert ids.tolist() == [one for each in expected for one in each]


def test_known_ids(encode):
    assert encode([{"text": "Hello world"}], "gpt2").ids == [[15496, 995, 50256]]
    assert encode([{"text": "Hello world"}], "bert").ids == [[101, 7592, 2088, 102]]


def test_bos_comes_once_whether_or_not_it_is_typed(encode):
    result = encode([{"text": "Hello"}, {"text": "<s>Hello"}, {"text": "Hello</s></s>"}], "roberta")
    assert result.ids == [[0, 31414, 2]] * 3


def test_a_bos_that_only_the_settings_ask_for_gets_a_warning(tokenizer_named):
    tokenizer = Tokenizer.from_files(
        tokenizer_named("gpt2").files | {"tokenizer_config.json": b'{"add_bos_token": true}'}
    )
    assert "adds no BOS" in make_encoder([{"text": "a"}], tokenizer, EncodeOptions(tokenizer="x")).warnings[0]


def test_typed_special_tokens_are_parsed_and_counted_unless_asked_otherwise(encode):
    records = [{"text": "a<|endoftext|>b<|endoftext|>c"}, {"text": "plain"}]
    parsed = encode(records, "gpt2")
    assert parsed.ids[0] == [64, 50256, 65, 50256, 66, 50256]
    assert "1 record " in parsed.warnings and "--special-tokens text" in parsed.warnings
    assert not encode(records, "gpt2", special_tokens="parse").warnings
    literal = encode(records, "gpt2", special_tokens="text")
    assert literal.ids[0].count(50256) == 1 and literal.text() == records[0]["text"] + "<|endoftext|>"


def test_a_tokenizer_that_cannot_keep_special_tokens_as_text_says_so(encode):
    assert "among its words" in encode([{"text": "a </s> b"}], "t5", special_tokens="text").warnings


def test_bad_and_empty_records_are_reported_and_the_rest_kept(encode):
    records = [
        {"text": "a"},
        {"text": None},
        {},
        {"text": ["a", "b"]},
        {"text": "\ud800"},
        {"text": ""},
        {" TEXT": "b"},
    ]
    result = encode(records, "gpt2")
    assert result.ids == [[64, 50256], [65, 50256]]
    assert result.reasons == {1: "null field", 2: "missing field", 3: "wrong type", 4: "lone surrogate"}
    assert result.encoded.empty == [5]


@pytest.mark.parametrize("records", [[], [{"text": ""}], [{"text": 3}]])
def test_a_block_may_give_no_example(encode, records):
    assert encode(records, "roberta", sample=[{"text": "a"}]).ids == []


def test_a_text_that_the_tokenizer_rejects_is_a_bad_record():
    model = {"type": "WordLevel", "vocab": {"a": 0, "b": 1, "end": 7}, "unk_token": "absent"}
    definition = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    tokenizer = Tokenizer.from_files({"tokenizer.json": json.dumps(definition).encode()}, eos_token="end")
    records = [{"text": "a b"}, {"text": "c"}]
    encoded = make_encoder(records, tokenizer, EncodeOptions(tokenizer="x")).encode(records)
    assert tokenizer.facts["vocab_size"] == 8
    assert encoded.ids.tolist() == [0, 1, 7] and encoded.bad[0][:2] == (1, "not encodable")


def test_saved_truncation_padding_and_dropout_are_switched_off(tokenizer_named, reference):
    files = tokenizer_named("first").files
    definition = json.loads(files["tokenizer.json"])
    definition["model"]["dropout"] = 0.9
    definition["truncation"] = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 99}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"}
    changed = json.dumps(definition | {"padding": padding}).encode()
    tokenizer = Tokenizer.from_files(files | {"tokenizer.json": changed})
    records = [{"text": "ab ok " * 9}]
    encoded = make_encoder(records, tokenizer, EncodeOptions(tokenizer="x")).encode(records)
    assert encoded.ids.tolist() == [*reference("first", records[0]["text"]), 2]


def test_kept_columns_take_the_type_of_their_first_value(encode):
    records = [
        {"text": "a", "Rank": 1, "tag": "007", "ok": True},
        {"text": "b", "Rank": 2.5},
        {"text": "c", "Rank": 2**53 + 1},
        {"text": "d", "Rank": "3"},
        {"text": "", "Rank": 4},
    ]
    result = encode(records, keep=["rank", "tag", "ok"])
    assert result.encoder.kept == {"rank": "float64", "tag": "string", "ok": "bool"}
    assert result.encoded.kept == {"rank": [1.0, 2.5], "tag": ["007", None], "ok": [True, None]}
    assert result.reasons == {2: "inexact number", 3: "wrong type"}


@pytest.mark.parametrize(("name", "cause"), [("length", "itself"), ("absent", "no such"), ("meta", "only text")])
def test_a_column_that_cannot_be_kept_is_refused(encode, name, cause):
    with pytest.raises(UsageError, match=cause):
        encode([{"text": "a", "length": 1, "meta": {}}], keep=[name])


def test_the_fingerprint_follows_what_decides_the_ids(encode):
    records = [{"text": "a", "other": "b"}]
    same = [encode(records).encoder.fingerprint, encode([{"other": "c", "text": "d"}]).encoder.fingerprint]
    others = [encode(records, "gpt2"), encode(records, text_column="other"), encode(records, special_tokens="text")]
    assert same[0] == same[1]
    assert len({same[0], *(other.encoder.fingerprint for other in others)}) == 4


def test_an_encoder_gives_the_same_in_a_new_process_and_in_its_fork(encode, chat):
    records = [{"messages": chat("a<|im_end|>", "b")}, {"messages": chat("c", "d")}] * 40
    result = encode(records, "first")
    program = (
        "import os, pickle, sys\n"
        "from varprep.encode.tokenizer.engine import set_threads\n"
        "encoder, records = pickle.load(sys.stdin.buffer)\n"
        "print(encoder.encode(records).labels.tolist(), encoder.fingerprint, flush=True)\n"
        "if os.fork(): os.wait()\n"
        "else: set_threads(1); print(encoder.encode(records).labels.tolist(), encoder.fingerprint)\n"
    )
    given = pickle.dumps((result.encoder, records))
    printed = subprocess.check_output([sys.executable, "-c", program], input=given, timeout=120)
    assert printed.decode().splitlines() == [f"{result.encoded.labels.tolist()} {result.encoder.fingerprint}"] * 2


@pytest.mark.parametrize("ending", ["\n", " \n\n", "\n<|im_end|>\n"])
def test_a_rendered_chat_ends_in_one_eos(encode, ending):
    assert encode([{"text": f"Hi \n<|im_end|>{ending}"}]).text() == "Hi \n<|im_end|>"

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from varprep.encode.tokenizer.engine import load_engine
from varprep.inspection.decoding import decode_stretches

TEXTS = st.text("ab é日本🦜Ꙋ\n", min_size=1, max_size=16)


def fallback_engine():
    """As Llama 2: ▁ for a space, one space dropped at the start, and bytes for what the vocabulary lacks."""
    tokens = ["<unk>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, space]},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": ["▁ a"], "byte_fallback": True, "unk_token": "<unk>"},
    }
    return load_engine(json.dumps(definition).encode())


def fallback_bytes(token):
    return bytes([int(token[3:5], 16)]) if token.startswith("<0x") else token.replace("▁", " ").encode()


@pytest.fixture(scope="module", params=["byte level", "byte fallback"])
def spelling(request):
    """An engine, the bytes in each of its tokens, and the bytes that its decoder drops."""
    if request.param == "byte fallback":
        return fallback_engine(), lambda token: len(fallback_bytes(token)), 1
    return load_engine(Path(request.getfixturevalue("gpt2"), "tokenizer.json").read_bytes()), len, 0


@given(text=TEXTS, data=st.data())
def test_each_character_goes_whole_with_its_last_token(spelling, text, data):
    engine, size, dropped = spelling
    ids = engine.encode_one(text)
    cuts = sorted(data.draw(st.sets(st.integers(1, len(ids)))) - {len(ids)})
    stretches = decode_stretches(engine.decode, ids, cuts)
    assert "".join(stretches) == text
    for index, cut in enumerate(cuts):
        count = sum(size(engine.vocabulary[token]) for token in ids[:cut]) - dropped
        assert "".join(stretches[: index + 1]) == text.encode()[:count].decode(errors="ignore")


def test_a_piece_that_continues_another_keeps_its_leading_space():
    engine = fallback_engine()
    ids = engine.encode_one("b a a")
    assert decode_stretches(engine.decode, ids[2:], [1], before=[0]) == [" a", " a"]


def test_a_piece_that_is_cut_within_characters_loses_only_those():
    engine = fallback_engine()
    ids = engine.encode_one("日本日本")[2:-1]
    assert decode_stretches(engine.decode, ids, [1], before=[0]) == ["\ufffd", "\ufffd本日\ufffd\ufffd"]


def test_the_work_does_not_grow_with_the_cuts():
    engine, decoded = fallback_engine(), []
    ids = engine.encode_one("a日" * 500)
    decode_stretches(lambda some: decoded.append(len(some)) or engine.decode(some), ids, range(1, len(ids)))
    assert sum(decoded) < 20 * len(ids)

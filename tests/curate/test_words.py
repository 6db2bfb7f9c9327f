import json
import re
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from varprep.curate.hashed_words import HashedWords
from varprep.curate.token_bytes import END, TokenBytes
from varprep.encode.tokenizer.loading import load_tokenizer
from varprep.options.encoding import EncodeOptions

TEXT = "The naïve tokenization of 1,234 unbelievable strings:\n\tПривет, 你好 世界."


def words_of(text):
    return HashedWords.of(text + END).spaced().split()[:-1]


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "FacebookAI/xlm-roberta-base", "google-bert/bert-base-multilingual-cased"]
)
def test_the_table_spells_the_words_that_the_tokenizer_decodes(name):
    tokenizer = load_tokenizer(EncodeOptions(tokenizer=name))
    ids = np.array(tokenizer.engine.encode_one(TEXT))
    spelt = TokenBytes.of(tokenizer.files, markup=False).spell(ids, np.array([len(ids)]))[0].decode()
    assert words_of(spelt.removesuffix(END)) == words_of(tokenizer.decode(ids)) == words_of(TEXT)


def test_words_are_runs_of_letters_and_single_chinese_characters():
    assert " ".join(words_of("Straße—ﬁne_Café, 你好x 한글 ５")) == "strasse fine cafe 你 好 x 한글 5"


@given(
    st.text(st.characters(exclude_characters=END + "\\", exclude_categories=["Cs"])), st.integers(1, 2), st.booleans()
)
def test_text_has_the_same_words_inside_json(text, depth, as_ascii):
    text = escaped = re.sub(r"[\0-\x08\x0b\x0c\x0e-\x1f]", " ", text) + '\nprint("a\\n")'
    for _ in range(depth):
        escaped = json.dumps(escaped, ensure_ascii=as_ascii)
    assert words_of(escaped) == words_of(text)


@given(st.text(st.characters(exclude_characters=END, exclude_categories=["Cs", "P"])))
def test_any_text_has_the_same_letters_with_other_spacing(text):
    assert "".join(words_of(" ".join(text))) == "".join(words_of(text))
    assert not any(unicodedata.category(letter)[0] in "ZC" for letter in "".join(words_of(text)))


def test_bytes_that_stand_in_for_a_missing_character_are_spelt():
    vocabulary = {
        token: index for index, token in enumerate(["</s>", "▁", "a", "b", *(f"<0x{n:02X}>" for n in range(256))])
    }
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
    }
    files = {"tokenizer.json": json.dumps(definition).encode(), "tokenizer_config.json": b'{"eos_token": "</s>"}'}
    assert (
        TokenBytes.of(files, markup=False).spell(np.array([2, 1, 4 + 0xC3, 4 + 0xA9]), np.array([3, 1]))[0]
        == b"a \xc3\0\xa9\0"
    )

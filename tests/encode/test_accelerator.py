import json
import sys
import unicodedata
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import varprep
from tests.samples import shard_bytes, table, write_jsonl
from varprep.encode.tokenizer import accelerator

RECORDS = [{"text": f"ab ok {number} " * 30} for number in range(200)]


class Double:
    """Stands in for fastokens, and goes wrong in the way that `fault` names."""

    fault = None

    def __init__(self, engine):
        self.engine, self.texts = engine, 0

    def from_json_str(self, _):
        if self.fault == "loading":
            raise ValueError("unsupported")
        return self

    def encode(self, text):
        return SimpleNamespace(ids=self.engine.encode_one(text)[self.fault == "probes" :])

    def encode_batch_flat(self, texts, _, literal):
        if self.fault == "raising":
            raise RuntimeError("failed")
        self.texts += len(texts)
        ids, lengths = self.engine.encode(texts, literal=literal)
        return (ids + (self.fault == "ids")).astype("<u4").tobytes(), np.cumsum([0, *lengths], dtype="<u8").tobytes()


@pytest.fixture
def double(monkeypatch, tokenizer_named):
    core = Double(tokenizer_named("first").engine)
    monkeypatch.setitem(sys.modules, "fastokens", SimpleNamespace(Tokenizer=core))
    monkeypatch.setattr(accelerator, "IS_FAST", False)
    monkeypatch.setattr(accelerator, "_version", lambda: "0")
    accelerator.load_accelerator.cache_clear()
    yield core
    accelerator.load_accelerator.cache_clear()


@pytest.mark.parametrize("fault", [None, "loading", "probes", "raising"])
@pytest.mark.parametrize("records", [RECORDS, [{"text": "ab " * 9000}]])
def test_the_ids_are_the_references_however_the_accelerator_fails(encode, double, fault, records):
    expected = encode(records, "first", accelerator="off").ids
    assert double.texts == 0
    double.fault = fault
    result = encode(records, "first")
    assert result.ids == expected
    assert (double.texts >= len(records)) == (fault is None) and not result.warnings


@pytest.fixture
def late_difference(double, tmp_path, tokenizer_named):
    """A file of several blocks. fastokens errs in the first where no sample looks, and everywhere in the last."""
    honest = double.encode_batch_flat

    def encode_batch_flat(texts, _, literal):
        return honest([text.replace("zz", "a") for text in texts], _, literal)

    double.encode_batch_flat = encode_batch_flat
    for name, content in tokenizer_named("first").files.items():
        (tmp_path / name).write_bytes(content)
    records = [{"text": "ab ok " * 200 + "zz" * (number == 1 or number > 2800)} for number in range(4000)]
    return write_jsonl(tmp_path / "in.jsonl", records), {"tokenizer": tmp_path, "workers": 1}


def test_one_difference_and_no_block_of_the_accelerator_is_kept(late_difference, tmp_path, caplog):
    source, options = late_difference
    varprep.tokenize(source, accelerator="off", output=tmp_path / "right", **options)
    with caplog.at_level("INFO", "varprep"):
        out = varprep.tokenize(source, output=tmp_path / "out", **options)
    assert "encoded every record again" in caplog.text and varprep.verify(out, source="all")["ok"]
    assert shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "right")


def test_the_cache_never_serves_its_earlier_blocks(late_difference, tmp_path, monkeypatch):
    source, options = late_difference
    monkeypatch.setenv("VARPREP_CACHE", str(tmp_path / "cache"))
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("{inputs: in.jsonl, tokenizer: tokenizer.json, output: out, overwrite: true}")
    varprep.run(recipe, workers=1)
    source.write_text("".join(source.read_text().splitlines(keepends=True)[:2700]))
    accelerator.load_accelerator.cache_clear()
    varprep.run(recipe, workers=1)
    varprep.tokenize(source, accelerator="off", output=tmp_path / "right", **options)
    assert table(tmp_path / "out")["input_ids"] == table(tmp_path / "right")["input_ids"]


def test_a_part_cannot_start_again_by_itself(late_difference, tmp_path):
    source, options = late_difference
    with pytest.raises(varprep.VarprepError, match="Pass --accelerator off"):
        varprep.tokenize(source, part="0/1", output=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_bad_record_does_not_switch_the_accelerator_off(encode, double):
    result = encode([*RECORDS, {"text": "\ud800"}], "first")
    assert result.reasons == {200: "lone surrogate"} and not result.warnings


@pytest.fixture(scope="module", params=["as published", "with an added token and no step for digits"])
def with_smollm(smollm, request):
    """The real fastokens with SmolLM2's tokenizer. It gives its ids unchecked, and then those of `tokenizers`."""
    if accelerator.IS_FAST:
        pytest.skip("fastokens is used only beside tokenizers 0.x")
    pytest.importorskip("fastokens")
    definition = json.loads(Path(smollm, "tokenizer.json").read_bytes())
    if request.param != "as published":
        definition["pre_tokenizer"] = definition["pre_tokenizer"]["pretokenizers"][1]
        definition["added_tokens"].append(definition["added_tokens"][0] | {"id": 49152, "content": "<|im_image|>"})
    loaded = accelerator.load_accelerator.__wrapped__(json.dumps(definition).encode())
    assert loaded._adapted
    return lambda texts, literal=False: [
        [part.tolist() for part in tokens]
        for tokens in (loaded._encode(texts, literal), loaded._engine.encode(texts, literal=literal))
    ]


_AROUND_DIGITS = [*"07 \n\t.!aé½²٣𝟗Ⅷ一\x04\x1d\xa0\U00040000", "  ", "'s", "<|im_end|>", "<|im_", "image|>"]


@settings(max_examples=400)
@given(
    st.lists(st.lists(st.sampled_from(_AROUND_DIGITS), max_size=12).map("".join), min_size=1, max_size=5), st.booleans()
)
def test_adapting_a_tokenizer_changes_no_id(with_smollm, texts, literal):
    ours, theirs = with_smollm(texts, literal)
    assert ours == theirs


def test_every_numeral_is_split_off(with_smollm):
    numerals = [c for c in map(chr, range(sys.maxunicode + 1)) if unicodedata.category(c).startswith("N")]
    ours, theirs = with_smollm([f"a  {numeral}{numeral} {numeral}b" for numeral in numerals])
    assert ours == theirs

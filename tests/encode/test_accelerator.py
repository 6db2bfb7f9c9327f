import sys
from types import SimpleNamespace

import numpy as np
import pytest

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


@pytest.mark.parametrize("fault", [None, "loading", "probes", "raising", "ids"])
@pytest.mark.parametrize("records", [RECORDS, [{"text": "ab " * 9000}]])
def test_the_ids_are_the_references_however_the_accelerator_fails(encode, double, fault, records):
    expected = encode(records, "first", accelerator="off").ids
    assert double.texts == 0
    double.fault = fault
    result = encode(records, "first")
    assert result.ids == expected
    assert (double.texts >= len(records)) == (fault in (None, "ids"))
    assert ("--accelerator off" in result.warnings) == (fault == "ids")


def test_a_bad_record_does_not_switch_the_accelerator_off(encode, double):
    result = encode([*RECORDS, {"text": "\ud800"}], "first")
    assert result.reasons == {200: "lone surrogate"} and not result.warnings

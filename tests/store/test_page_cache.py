from pathlib import Path

import pytest

import varprep
from tests.samples import texts, tiny_tokenizer, write_jsonl
from varprep.base import files


@pytest.mark.parametrize(("memory", "is_large"), [("100kB", True), ("1GB", False)])
def test_only_a_large_output_leaves_the_page_cache(tmp_path, monkeypatch, memory, is_large):
    forgotten, uncache = set(), files.uncache
    monkeypatch.setattr(files, "uncache", lambda path: forgotten.add(Path(path).name) or uncache(path))
    examples = varprep.tokenize(write_jsonl(tmp_path / "in.jsonl", texts(500)), tokenizer=tiny_tokenizer())
    rows = varprep.pack(examples, seq_len=64, output=tmp_path / "out", shard_size="20kB", memory=memory)
    shards = {path.name for path in Path(rows, "train").glob("*.arrow")}
    assert len(shards) > 4
    assert forgotten == (shards if is_large else set())
    assert varprep.verify(rows)["ok"]

"""A recipe that was written for a release keeps working. Released datasets are in test_fixtures.py."""

import shutil
from pathlib import Path

import varprep
from tests.samples import chats, table, texts, tiny_tokenizer, write_jsonl


def test_a_released_recipe_runs(tmp_path):
    write_jsonl(tmp_path / "text.jsonl", texts(80))
    write_jsonl(tmp_path / "chats.jsonl", chats(80))
    shutil.copytree(tiny_tokenizer(), tmp_path / "tokenizer")
    varprep.tokenize(tmp_path / "text.jsonl", tokenizer=tmp_path / "tokenizer", limit=20, output=tmp_path / "examples")
    run = varprep.run(shutil.copy(Path(__file__).with_name("recipe-v1.yaml"), tmp_path), no_cache=True)
    assert varprep.verify(run, source="all", seq_len=64, steps=5, batch_size=2, world_size=2)["ok"]
    assert [source["name"] for source in varprep.stats(run)["sources"]] == ["web", "chats.jsonl", "examples"]
    assert table(run.path).column_names == ["input_ids", "labels", "position_ids", "seq_lengths"]

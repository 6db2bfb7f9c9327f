"""The stored format, as `datasets` and later releases read it."""

import json
import shutil
from pathlib import Path

import datasets
import pytest

import varprep
from tests.samples import chats, pairs, shard_bytes, table, texts, tiny_tokenizer, unpaired, write_jsonl


def build(tmp_path, records, then=lambda examples: examples, **options):
    examples = varprep.tokenize(write_jsonl(tmp_path / "in.jsonl", records), tokenizer=tiny_tokenizer())
    return then(varprep.split(examples, validation=3)).save(tmp_path / "out", overwrite=True, **options).path


@pytest.mark.parametrize(
    ("records", "then", "compression"),
    [
        (chats(60), lambda e: e, "none"),
        (pairs(60), lambda e: e, "none"),
        (texts(60), lambda e: varprep.repeat_epochs(varprep.pack(e, seq_len=32), epochs=2, batch_size=2), "zstd"),
        (unpaired(60), lambda e: varprep.repeat_epochs(varprep.pad(e, seq_len=64), epochs=1, buckets=[32]), "none"),
    ],
)
def test_every_loader_gives_the_rows_in_stored_order(tmp_path, records, then, compression):
    folder = build(tmp_path, records, then, shard_size="3kB", compression=compression)
    assert len(list(Path(folder, "train").glob("*.arrow"))) > 1
    for loaded in (
        datasets.load_from_disk(folder),
        datasets.load_dataset(folder, cache_dir=tmp_path / "cache"),
        datasets.load_dataset(folder, streaming=True),
    ):
        assert {name: list(split) for name, split in loaded.items()} == {
            name: table(folder, name).to_pylist() for name in ("train", "validation")
        }


def test_load_dataset_does_not_serve_its_cache_after_a_rewrite(tmp_path):
    for seed in (0, 1):
        folder = build(tmp_path, texts(20, seed=seed))
        assert list(datasets.load_dataset(folder, cache_dir=tmp_path / "cache")["train"]) == table(folder).to_pylist()


def test_a_damaged_input_is_not_passed_on_under_a_fresh_checksum(tmp_path):
    shard = next(Path(build(tmp_path, texts(50)), "train").glob("*.arrow"))
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    with pytest.raises(varprep.VarprepError, match=r"data-00000-of-00001\.arrow does not match its checksum"):
        varprep.pack(tmp_path / "out", seq_len=64)


def test_a_newer_format_is_refused_by_its_number(tmp_path):
    path = Path(build(tmp_path, texts(9)), "varprep.json")
    path.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(varprep.VarprepError, match=r"format version 99.*Upgrade varprep"):
        varprep.sort(path.parent)


def test_nothing_is_replaced_without_overwrite_and_an_input_never(shell, tmp_path):
    before = shard_bytes(build(tmp_path, texts(9)))
    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("keep")
    assert "--overwrite" in shell("varprep sort copy -o out", status=1).stderr
    assert "not a varprep dataset" in shell("varprep sort copy -o mine --overwrite", status=1).stderr
    assert "holds an input" in shell("varprep sort out -o out/ --overwrite", status=2).stderr
    assert "holds an input" in shell("varprep sort out | varprep sort -o out --overwrite", status=2).stderr
    assert shard_bytes(tmp_path / "out") == before
    assert (tmp_path / "mine/notes.txt").read_text() == "keep"

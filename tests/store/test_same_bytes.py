"""The same inputs, options and seed give the same shards, however the data travels."""

import numpy as np
import pytest

import varprep
from tests.samples import chats, pairs, shard_bytes, table, texts, tiny_tokenizer, unpaired, write_jsonl
from varprep.model import contents
from varprep.store import spill

WITH_LABELS = [{"input_ids": [7] * n + [8, 9], "labels": [-100] * n + [8, 9]} for n in range(1, 60)]
WITHOUT_LABELS = [{"input_ids": list(range(n, 3 * n))} for n in range(1, 60)]


@pytest.mark.parametrize(
    ("records", "stages"),
    [
        (texts(300), ["split --validation 9", "sort --by level", "pack --seq-len 32", "repeat-epochs --epochs 2"]),
        (
            chats(300),
            ["truncate --max-length 40 --overflow truncate-left", "truncate --max-length 30 --overflow turns"],
        ),
        (pairs(300), ["truncate --max-length 30", "pad --seq-len 24", "repeat-epochs --steps 99 --buckets 16"]),
        (WITHOUT_LABELS, ["pack --seq-len 32 --strategy concat"]),
    ],
)
def test_a_pipe_and_folders_give_the_same_bytes(shell, tmp_path, records, stages):
    write_jsonl(tmp_path / "in.jsonl", records)
    first = f"varprep tokenize in.jsonl --tokenizer {tiny_tokenizer()} {'--keep level' * ('level' in records[0])}"
    shell(" | varprep ".join([first, *stages]) + " --shard-size 9kB --workers 1 -o piped")
    steps = [f"varprep {stage} {index} --shard-size 9kB -o {index + 1}" for index, stage in enumerate(stages)]
    shell(" && ".join([f"{first} --compression zstd -o 0", *steps]))
    assert len(shard_bytes(tmp_path / "piped")) > 2
    assert shard_bytes(tmp_path / "piped") == shard_bytes(tmp_path / str(len(stages)))


@pytest.mark.parametrize("records", [texts(400), chats(400), pairs(400), unpaired(400), WITH_LABELS])
def test_spilling_gives_the_same_bytes_as_memory(tmp_path, monkeypatch, records):
    monkeypatch.setattr(contents, "BATCH_TOKENS", 300)
    monkeypatch.setattr(spill, "_is_nearly_in_order", lambda *_: False)
    rewritten, rewrite = [], spill._rewrite
    monkeypatch.setattr(spill, "_rewrite", lambda window: rewritten.append(1) or rewrite(window))
    examples = varprep.tokenize(write_jsonl(tmp_path / "in.jsonl", records), tokenizer=tiny_tokenizer())
    rows = varprep.pad(examples, seq_len=24, overflow="truncate-left")
    held = varprep.repeat_epochs(rows, epochs=2, shard_size="20kB", output=tmp_path / "held")
    assert not rewritten
    for name, given in {"planned": rows, "stored": rows.save(tmp_path / "rows")}.items():
        spilled = varprep.repeat_epochs(given, epochs=2, shard_size="20kB", memory=2000, output=tmp_path / name)
        assert shard_bytes(spilled) == shard_bytes(held)
    assert len(rewritten) > 4


def test_only_a_shuffled_order_is_spilled():
    lengths = np.full(100_000, 10)
    starts = np.arange(100_000) * 10
    assert spill._is_nearly_in_order(np.tile(starts, 3), np.tile(lengths, 3))
    assert not spill._is_nearly_in_order(np.random.default_rng(0).permutation(starts), lengths)


def test_a_pipe_that_outgrows_memory_gives_the_same_bytes(shell, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", chats(45_000))
    shell(f"varprep tokenize in.jsonl --tokenizer {tiny_tokenizer()} > stream")
    shell("varprep pack --seq-len 256 -o held < stream && varprep pack stream --seq-len 256 --memory 3MB -o spooled")
    assert shard_bytes(tmp_path / "held") == shard_bytes(tmp_path / "spooled")


def test_another_seed_gives_another_order_and_zstd_the_same_rows(tmp_path):
    examples = varprep.tokenize(write_jsonl(tmp_path / "in.jsonl", texts(200)), tokenizer=tiny_tokenizer())
    rows = varprep.pack(examples, seq_len=64)
    plain, zipped, other = (
        varprep.repeat_epochs(rows, epochs=2, output=tmp_path / str(index), **options)
        for index, options in enumerate([{}, {"compression": "zstd"}, {"seed": 1}])
    )
    assert table(plain) == table(zipped) != table(other)
    assert sum(map(len, shard_bytes(zipped).values())) < sum(map(len, shard_bytes(plain).values())) / 2

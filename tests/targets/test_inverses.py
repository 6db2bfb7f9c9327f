"""Every target's folder reads back as the pieces that it was rendered from."""

import pytest

import varprep
from tests.samples import shard_bytes, table

SFT = ("hf", "trl", "llama-factory", "torchtune")
TAKEN = [
    *((target, kind, stage) for target in SFT for kind in ("text", "chats") for stage in ("pack", "pad")),
    *((target, "pairs", "pad") for target in SFT),
    *((target, "pairs", "pack") for target in ("hf", "trl")),
    *((target, "unpaired", "pad") for target in ("hf", "trl", "llama-factory")),
    ("easycontext", "text", "pack"),
    ("nanotron", "text", "pack"),
    ("axolotl", "text", "pad"),
    ("axolotl", "chats", "pad"),
]
BUCKETED = [
    (target, kind)
    for target, kind, stage in TAKEN
    if stage == "pad" and target != "axolotl" and not (target == "trl" and kind in ("pairs", "unpaired"))
]
RUN = {"epochs": 2, "batch_size": 2, "world_size": 2, "shard_size": 20_000}


@pytest.mark.parametrize(("target", "kind", "stage"), TAKEN)
def test_a_run_has_the_same_bytes_from_a_folder_as_from_its_plan(examples, tmp_path, target, kind, stage):
    rows = getattr(varprep, stage)(examples[kind], seq_len=32, target=target)
    direct = varprep.repeat_epochs(rows, output=tmp_path / "direct", **RUN)
    stored = varprep.repeat_epochs(rows.save(tmp_path / "rows"), output=tmp_path / "stored", **RUN)
    again = varprep.repeat_epochs(stored, output=tmp_path / "again", **RUN)
    assert shard_bytes(direct.path) == shard_bytes(stored.path) == shard_bytes(again.path)
    assert table(direct).schema == table(direct, "validation").schema


@pytest.mark.parametrize(("target", "kind"), BUCKETED)
def test_buckets_give_each_step_one_width_and_can_be_undone(examples, tmp_path, target, kind):
    rows = varprep.pad(examples[kind], seq_len=64, target=target)
    narrow = varprep.repeat_epochs(rows, buckets="16,32", output=tmp_path / "narrow", **RUN)
    stored = table(narrow).to_pylist()
    widths = [
        {len(cells) for row in stored[first : first + 4] for cells in row.values() if isinstance(cells, list)}
        for first in range(0, len(stored), 4)
    ]
    assert all(len(step) == 1 for step in widths)
    assert {32, 64} <= set.union(*widths) <= {16, 32, 64}
    wide = varprep.repeat_epochs(narrow, output=tmp_path / "wide", **RUN)
    assert shard_bytes(wide.path) == shard_bytes(varprep.repeat_epochs(rows, output=tmp_path / "direct", **RUN).path)


@pytest.mark.parametrize(
    ("kind", "rows"), [("chats", "pack --target torchtune"), ("unpaired", "pad --target llama-factory")]
)
def test_a_pipe_gives_the_bytes_of_a_folder(examples, shell, tmp_path, kind, rows):
    shell(f"varprep {rows} {examples[kind]} --seq-len 32 | varprep repeat-epochs --epochs 2 --batch-size 2 -o piped")
    stage, _, target = rows.split()
    stored = getattr(varprep, stage)(examples[kind], seq_len=32, target=target, output=tmp_path / "rows")
    varprep.repeat_epochs(stored, epochs=2, batch_size=2, output=tmp_path / "stored")
    assert shard_bytes(tmp_path / "piped") == shard_bytes(tmp_path / "stored")

"""The same result from every layout, with any memory, and after a stop."""

import logging
import random

import pytest

import varprep
from tests.samples import WORDS, chats, shard_bytes, texts, write_jsonl
from varprep.base import large
from varprep.curate import near

LAYOUTS = ("rendered", "indexed", "linked")


@pytest.fixture
def blend(tokenized, tmp_path):
    """Text with copies and near copies, and chats: split, cut, repeated, shuffled, and with a validation split."""
    rng = random.Random(0)
    records = texts(40, most=200)
    records += [{"text": f"{record['text']} {rng.choice(['', *WORDS[:2]])}"} for record in rng.choices(records, k=30)]
    text = varprep.truncate(
        tokenized(records, validation=[*records[:2], *texts(3, seed=1)]), max_length=64, overflow="split"
    )
    write_jsonl(tmp_path / "test.jsonl", records[5:9])
    talk = varprep.truncate(tokenized(chats(20) + chats(10)), max_length=24, overflow="truncate-left")
    return varprep.mix([text, talk])


def every_stage(dataset, folder, name, **options):
    stages = {
        varprep.filter: {"where": "line % 7 <> 0 and trained > 3"},
        varprep.dedup: {"near": 0.8},
        varprep.decontaminate: {"against": folder / "test.jsonl"},
    }
    rejects = []
    for number, (stage, own) in enumerate(stages.items()):
        dataset = stage(dataset, output=folder / f"{name}-{number}", rejects=folder / "rejects", **own, **options)
        rejects.append((folder / "rejects").read_text())
    assert all(rejects)
    return dataset, rejects


def test_every_layout_and_any_memory_give_the_same_result(blend, tmp_path, monkeypatch):
    given = {layout: blend.save(tmp_path / layout, layout=layout) for layout in LAYOUTS[:2]}
    given["linked"] = given["indexed"].save(tmp_path / "linked", layout="linked")
    expected, rejects = every_stage(blend, tmp_path, "memory", workers=1)
    assert all(f'"{reason}"' in rejects[1] for reason in ("duplicate", "near duplicate", "in validation"))
    found, changes = varprep.find(blend, "w7", limit=9), varprep.diff(blend, expected)
    for layout, dataset in given.items():
        small = {"workers": 2, "memory": 1000} if layout == "linked" else {"workers": 1}
        if layout == "linked":
            monkeypatch.setattr(large, "CHUNK", 30)
            monkeypatch.setattr(large, "SMALLEST_FILE", 64)
        result, listed = every_stage(dataset, tmp_path, layout, layout=layout, **small)
        assert listed == rejects and shard_bytes(result.save(tmp_path / f"{layout}-back")) == shard_bytes(expected.path)
        assert varprep.find(dataset, "w7", limit=9, **small) == found
        assert varprep.diff(dataset, result, **small) == changes
    assert varprep.diff(given["rendered"], given["linked"])["same"]
    assert varprep.verify(result, source="all", workers=1)["problems"] == []


def test_a_stopped_scan_resumes(tokenized, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    records, calls, sign = texts(300, most=300), [], near._Signer.__call__
    examples = tokenized([*records, {"text": records[0]["text"] + " w1"}]).save(tmp_path / "examples")

    def counted(signer, batch):
        calls.append(len(batch.lengths))
        if len(calls) == 15:
            raise KeyboardInterrupt
        return sign(signer, batch)

    monkeypatch.setattr(near._Signer, "__call__", counted)
    with pytest.raises(KeyboardInterrupt):
        varprep.dedup(examples, near=0.8, workers=1, output=tmp_path / "out")
    varprep.dedup(examples, near=0.8, workers=1, output=tmp_path / "out")
    assert 0 < sum(calls[15:]) < 200 and "kept 300 of 301 examples" in caplog.text

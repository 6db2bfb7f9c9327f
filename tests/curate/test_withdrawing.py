import json
import re
from collections import defaultdict

import numpy as np
import pytest

import varprep
from tests.samples import EOS, IGNORE, chats, pairs, provenance, table, texts
from varprep.model import contents

STEPS = {"batch_size": 4, "world_size": 2}
CASES = {
    "packed text": (texts(90, most=70), varprep.pack, {}, {"epochs": 2.4}),
    "padded text, in order": (texts(90, most=20), varprep.pad, {}, {"epochs": 2, "order": "keep"}),
    "under one epoch": (texts(300, most=70), varprep.pack, {"loss_weights": "example"}, {"epochs": 0.5}),
    "buckets": (chats(90, most=3), varprep.pad, {"source_ids": True}, {"epochs": 1.5, "buckets": [16]}),
    "trl": (chats(90), varprep.pack, {"target": "trl", "align": 4}, {"epochs": 1}),
    "torchtune": (texts(90, most=70), varprep.pack, {"target": "torchtune"}, {"epochs": 1}),
    "llama-factory": (chats(90), varprep.pack, {"target": "llama-factory"}, {"epochs": 1}),
    "packed pairs": (pairs(90, most=7), varprep.pack, {}, {"epochs": 2}),
}


def rows_of(dataset):
    reader = varprep.open(dataset)
    return [{name: np.asarray(value).tolist() for name, value in reader[row].items()} for row in range(len(reader))]


def lines_in_rows(folder):
    lines = defaultdict(list)
    for piece in provenance(folder).to_pylist():
        lines[piece["row"]] += [(piece["line"], piece["offset"])] * (piece["length"] > 0)
    return lines


@pytest.mark.parametrize("case", CASES)
def test_a_record_leaves_a_run_and_every_other_row_stays(tokenized, tmp_path, monkeypatch, case):
    monkeypatch.setattr(contents, "BATCH_TOKENS", 32 if case == "packed text" else 512)
    records, rows, shape, length = CASES[case]
    made = varprep.repeat_epochs(rows(tokenized(records), seq_len=32, **shape), **STEPS, **length)
    run = made.save(tmp_path / "rendered")
    held, before = lines_in_rows(run.path), rows_of(run)
    gone = {line for line, _ in held[5] + held[max(held)]} | {held[18][0][0]}
    given = {"rendered": run, "indexed": made, "linked": made.save(tmp_path / "indexed", layout="indexed")}
    for layout, dataset in given.items():
        where, out = f"line not in {tuple(gone)}", tmp_path / f"out-{layout}"
        varprep.filter(dataset, where=where, layout=layout, rejects=tmp_path / "rejects.jsonl", output=out)
        assert varprep.verify(out, source="all", workers=1)["problems"] == []
        assert lines_in_rows(out) == {row: [p for p in pieces if p[0] not in gone] for row, pieces in held.items()}
        after = rows_of(out)
        assert len(after) == len(before) and after == rows_of(tmp_path / "out-rendered")
        assert [a == b for a, b in zip(after, before, strict=True)] == [
            not gone & {line for line, _ in pieces} for pieces in held.values()
        ]
        assert set(after[5].get("input_ids") or after[5]["tokens"]) == {EOS} and set(after[5]["labels"]) == {IGNORE}
        assert {json.loads(line)["line"] for line in (tmp_path / "rejects.jsonl").read_text().splitlines()} == gone
    assert varprep.stats(out)["steps"] == varprep.stats(run)["steps"]
    assert "padding" in varprep.show(out, rows=5)
    varprep.report(out, output=tmp_path / "report.html")
    assert varprep.diff(run, out)["splits"]["train"]["went"]["examples"] == len(gone)


def test_a_filtered_run_goes_through_a_pipe_and_can_be_planned_again(tokenized, shell, tmp_path):
    rows = varprep.pad(tokenized(texts(40, most=20), validation=texts(9, seed=1)), seq_len=64)
    varprep.repeat_epochs(rows, epochs=2, **STEPS, output=tmp_path / "run")
    shell("set -o pipefail; varprep filter run --where 'line <> 7' | varprep repeat-epochs --epochs 1 -o again")
    assert (
        "emptied"
        in shell("varprep filter run --where 'line <> 7' | varprep export --to megatron -o m", status=2).stderr
    )
    assert sorted(provenance(tmp_path / "again")["line"].to_pylist()) == [n for n in range(1, 41) if n != 7]
    assert len(table(tmp_path / "again", "validation")) == 8 and varprep.verify(tmp_path / "again", source="all")["ok"]
    stages = json.loads((tmp_path / "again/varprep.json").read_text())["stages"]
    assert [stage["name"] for stage in stages] == ["tokenize", "pad", "filter", "repeat-epochs"]


def test_rows_that_are_no_run_lose_an_emptied_row(tokenized, curated):
    rows = varprep.pad(tokenized(texts(6)), seq_len=64)
    assert len(table(curated(varprep.filter, rows, where="line > 2").path)) == 4


@pytest.mark.parametrize(
    ("records", "rows", "target", "batch_size", "said"),
    [
        (texts(40), varprep.pad, "hf", 1, "a micro-batch of step 6 would have nothing to train"),
        (texts(40), varprep.pack, "nanotron", 2, "would train on the padding"),
        (texts(40), varprep.pad, "axolotl", 2, "all padding"),
        (pairs(40), varprep.pad, "hf", 2, "all padding"),
    ],
)
def test_it_refuses_rows_that_would_be_trained_wrongly(tokenized, tmp_path, records, rows, target, batch_size, said):
    made = rows(tokenized(records), seq_len=64, target=target)
    run = varprep.repeat_epochs(made, epochs=1, batch_size=batch_size, order="keep")
    with pytest.raises(varprep.VarprepError, match=said):
        varprep.filter(run, where="line <> 7", output=tmp_path / "out", rejects=tmp_path / "rejects.jsonl")
    assert not (tmp_path / "out").exists() and not (tmp_path / "rejects.jsonl").exists()


def test_a_run_of_phases_is_searched_and_filtered_by_its_own_steps(tokenized, tmp_path):
    records = texts(150, most=40)
    examples = tokenized(records)
    first = varprep.repeat_epochs(varprep.pack(examples, seq_len=32), epochs=1.2, batch_size=4, output=tmp_path / "a")
    second = varprep.repeat_epochs(varprep.pack(examples, seq_len=64), epochs=1.5, batch_size=3, after=first)
    run, steps = varprep.join([first, second], output=tmp_path / "run"), varprep.stats(first)["steps"]
    line, words = next((n, w) for n, r in enumerate(records, 1) if 9 < len(w := r["text"].split()) < 20)
    rows = [row for row, pieces in lines_in_rows(run.path).items() if (line, 0) in pieces]
    (match,) = varprep.find(run, " ".join(words))["matches"]
    assert match["rows"] == rows and match["steps"][0] < steps <= match["steps"][-1]
    assert match["steps"] == [row // 4 if row < 4 * steps else steps + (row - 4 * steps) // 3 for row in rows]
    for number, dataset in enumerate((run, second, first)):
        saved = dataset.path or dataset.save(tmp_path / "b").path
        out = varprep.filter(dataset, where=f"line not in ({line}, 30, 31)", output=tmp_path / f"out-{number}")
        assert varprep.verify(out, source="all", workers=1)["problems"] == []
        assert varprep.find(out, " ".join(words))["examples"] == 0
        held = {line, 30, 31} & set(provenance(saved)["line"].to_pylist())
        assert {place["line"] for place in varprep.diff(dataset, out)["splits"]["train"]["went"]["first"]} == held
    resumed = varprep.join([f"{first.path}@5", f"{out.path}@5:{steps}"], output=tmp_path / "resumed")
    assert varprep.verify(resumed, source="all", workers=1)["problems"] == []


def test_the_summary_of_a_weighted_run_counts_its_rows_and_warns_of_a_fallen_share(tokenized, caplog):
    caplog.set_level("INFO")
    sources = [tokenized([{"text": f"w{n} w{first}"} for n in range(200)]) for first in (1, 2)]
    rows = varprep.pack(varprep.mix(sources, weights=[3, 1]), seq_len=16)
    run = varprep.repeat_epochs(rows, steps=10, batch_size=2)
    varprep.filter(run, where="source like '%0.jsonl' or line > 100")
    stored, gone = map(int, re.search(r"of (\d+) stored pieces; removed (\d+)", caplog.text).groups())
    assert stored == 80 and 0 < gone < 20
    assert f"1.jsonl falls from 25.0% to {100 * (20 - gone) / (80 - gone):.3g}%" in caplog.text

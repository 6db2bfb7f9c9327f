import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import varprep
from tests.samples import IGNORE, chats, ids_of, pairs, table, texts, tiny_tokenizer, unpaired, write_jsonl


def tokenized(path, records, **options):
    return varprep.tokenize(write_jsonl(path, records), tokenizer=tiny_tokenizer(), **options)


def column(folder, name, split="train"):
    return table(folder, split)[name].to_pylist()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Text and chats, blended, held out, split, cut and packed, for two and a half epochs on four ranks."""
    home = tmp_path_factory.mktemp("run")
    blend = varprep.mix(
        [tokenized(home / "web.jsonl", texts(200, 70)), tokenized(home / "chat.jsonl", chats(60))], weights=[2, 1]
    )
    rows = varprep.pack(varprep.split(blend, validation=20), seq_len=32)
    return varprep.repeat_epochs(rows, epochs=2.5, batch_size=2, world_size=4, output=home / "run").path


def test_the_figures_of_a_run_are_those_of_its_shards(run):
    figures, labels, ids = varprep.stats(run), np.array(column(run, "labels")), np.array(column(run, "input_ids"))
    positions = np.array(column(run, "position_ids"))
    padding = sum(
        32 - start
        for row, places in zip(ids, positions, strict=True)
        if set(row[(start := np.flatnonzero(places == 0)[-1]) :]) == {2}
    )
    assert (figures["rows"], figures["seq_len"], figures["steps"]) == (len(ids), 32, len(ids) / 8)
    assert (figures["tokens"], figures["padding"]) == (ids.size - padding, padding)
    assert figures["fill"] == pytest.approx(1 - padding / ids.size)
    assert figures["trained_tokens"] == (labels != IGNORE).sum()
    assert figures["epochs"] == pytest.approx(2.5, abs=0.05)
    assert figures["splits"]["validation"]["rows"] == len(table(run, "validation"))
    assert f"max_steps={figures['steps']}" in " ".join(figures["trainer_settings"])


def test_a_script_can_see_the_ledger_balance(run):
    for split in varprep.stats(run)["splits"].values():
        ledger = split["ledger"]
        gained = sum(ledger[key]["tokens"] for key in ("read", "received", "copied"))
        lost = [ledger["cut"], ledger["held_out"], ledger["unused"], *ledger["dropped"].values()]
        assert gained - sum(count["tokens"] for count in lost) == ledger["kept"]["tokens"]
        assert (
            ledger["kept"]["tokens"] + ledger["repeated"]["tokens"] - ledger["unscheduled"]["tokens"] == split["tokens"]
        )


def test_both_columns_of_the_printed_ledger_add_up(run, shell):
    text = shell(f"varprep stats {run}").stdout
    held, sums = np.zeros(2, int), 0
    for line in text.partition("ledger of train")[2].partition("\n\n")[0].splitlines()[1:-1]:
        counts = np.array([int(word.replace(",", "")) for word in line.split()[-2:]])
        held += {"+": counts, "-": -counts, "=": 0}[line[0]]
        if line[0] == "=":
            assert held.tolist() == counts.tolist()
            sums += 1
    assert sums == 2


def test_a_folder_a_pipe_a_url_and_an_unsaved_dataset_give_the_same_figures(tmp_path, shell):
    examples = tokenized(tmp_path / "chats.jsonl", chats(50))
    expected = varprep.stats(examples)
    folder = examples.save(tmp_path / "examples")
    assert varprep.stats(folder) == expected
    assert varprep.stats(f"file://{folder.path}") == expected
    assert json.loads(shell("varprep truncate examples --max-length 999 | varprep stats --json").stdout) == expected


def test_what_does_not_apply_is_null_and_never_missing(run, tmp_path):
    figures = varprep.stats(tokenized(tmp_path / "text.jsonl", texts(30)))
    assert figures.keys() == varprep.stats(run).keys()
    assert {figures[key] for key in ("steps", "rows", "padding", "fill", "epochs", "seq_len", "balance")} == {None}
    assert figures["examples"] == 30


def test_an_example_counts_once_however_it_is_split_or_repeated(tmp_path):
    rows = varprep.pack(tokenized(tmp_path / "text.jsonl", texts(40)), seq_len=16)
    figures = varprep.stats(varprep.repeat_epochs(rows, epochs=3))
    assert figures["examples"] == 40
    assert figures["pieces"] == 3 * sum(math.ceil(len(ids_of(record["text"])) / 16) for record in texts(40))


def test_each_source_has_its_own_epochs(tmp_path):
    sources = [tokenized(tmp_path / f"{count}.jsonl", [{"text": "w1 w2"}] * count) for count in (60, 20)]
    rows = varprep.pack(varprep.mix(sources, weights=[1, 1]), seq_len=16)
    figures = varprep.stats(varprep.repeat_epochs(rows, epochs=2))
    assert [(source["epochs"], source["tokens"]) for source in figures["sources"]] == [(2, 480), (6, 480)]


def test_rows_are_compared_with_the_lower_bound(tmp_path):
    examples = tokenized(tmp_path / "text.jsonl", [{"text": "w1 w2"}] * 20)
    rows = varprep.pack(examples, seq_len=16)
    assert [varprep.stats(rows)[key] for key in ("rows", "lower_bound", "rows_above_bound")] == [5, 5, 0]
    assert varprep.stats(varprep.repeat_epochs(rows, epochs=2, batch_size=3))["rows_above_bound"] == 1
    assert varprep.stats(varprep.pad(examples, seq_len=16))["rows_above_bound"] is None


def test_balance_and_buckets_are_those_of_the_stored_steps(tmp_path):
    rows = varprep.pad(tokenized(tmp_path / "text.jsonl", texts(96)), seq_len=48)
    out = varprep.repeat_epochs(rows, epochs=1, world_size=3, grad_accum=2, buckets=[16, 32], output=tmp_path / "out")
    masks, figures = column(out, "attention_mask"), varprep.stats(out)
    ranks = np.array([sum(mask) ** 2 for mask in masks]).reshape(-1, 2, 3).sum(axis=1)
    ratios = ranks.max(axis=1) / ranks.mean(axis=1)
    assert figures["balance"] == pytest.approx({"mean": ratios.mean(), "worst": ratios.max()})
    widths = [len(mask) for mask in masks[::6]]
    assert figures["buckets"] == [{"width": width, "steps": widths.count(width)} for width in (16, 32, 48)]
    assert figures["fill"] == pytest.approx(np.concatenate(masks).mean())


def test_the_fill_of_pairs_counts_both_sides(tmp_path):
    out = varprep.pad(tokenized(tmp_path / "pairs.jsonl", pairs(30)), seq_len=32, output=tmp_path / "out")
    masks = column(out, "chosen_attention_mask") + column(out, "rejected_attention_mask")
    assert varprep.stats(out)["fill"] == pytest.approx(np.mean(masks))


def test_the_sources_add_up_for_a_trainer_that_knows_no_boundaries(tmp_path):
    joined = varprep.mix([tokenized(tmp_path / f"{seed}.jsonl", texts(30, seed=seed)) for seed in (1, 2)])
    figures = varprep.stats(varprep.pack(joined, seq_len=16, target="nanotron"))
    assert sum(source["trained_tokens"] for source in figures["sources"]) == 16 * figures["rows"]


def test_percentiles_and_histogram_are_those_of_the_lengths(tmp_path):
    lengths = np.array([len(ids_of(record["text"])) for record in texts(203, 300)])
    found = varprep.stats(tokenized(tmp_path / "text.jsonl", texts(203, 300)))["lengths"]
    for percent in (50, 90, 95, 99):
        assert found[f"p{percent}"] == np.percentile(lengths, percent, method="inverted_cdf")
    assert (found["min"], found["mean"], found["max"]) == (lengths.min(), lengths.mean(), lengths.max())
    assert sum(each["count"] for each in found["histogram"]) == 203
    for each in found["histogram"]:
        assert each["count"] == ((lengths >= each["min"]) & (lengths <= each["max"])).sum()


def test_text_and_rows_need_no_shard(run, tmp_path):
    examples = tokenized(tmp_path / "text.jsonl", texts(30), output=tmp_path / "examples")
    for folder in (examples.path, shutil.copytree(run, tmp_path / "run")):
        expected = varprep.stats(folder)
        shutil.rmtree(f"{folder}/train")
        assert varprep.stats(folder) == expected


@pytest.mark.parametrize("make", [texts, unpaired])
def test_the_terminal_gets_a_histogram_and_the_widths(tmp_path, shell, make):
    tokenized(tmp_path / "data.jsonl", make(50), output=tmp_path / "examples")
    text = shell("varprep stats examples --widths 24,1000").stdout
    assert "#" * 40 in text
    assert [line.split()[0] for line in text.partition("\nwidth")[2].splitlines()[1:3]] == ["24", "1,000"]


def test_a_name_cannot_drive_the_terminal(tmp_path, shell):
    varprep.mix(
        [tokenized(tmp_path / name, texts(5)) for name in ("a\x1b[2J.jsonl", "b.jsonl")], output=tmp_path / "out"
    )
    text = shell("varprep stats out").stdout
    assert "\x1b" not in text
    assert r"a\x1b[2J.jsonl" in text


def test_wrong_calls_get_one_line(run, shell):
    assert "--widths is for examples" in shell(f"varprep stats {run} --widths 8", status=2).stderr
    assert "no such dataset" in shell("varprep stats nowhere", status=1).stderr


def test_the_docs_name_every_key(run):
    page = (Path(__file__).parents[2] / "docs/guides/checking.md").read_text("utf-8")
    assert [key for key in varprep.stats(run) if f"`{key}`" not in page] == []

"""`--source` tokenizes the inputs again."""

import gzip
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import varprep
from tests import samples
from tests.samples import IGNORE
from varprep.verification import source

TEXT = samples.texts(30, 12)
PAD = ("pad", {"seq_len": 32})


def tokenized(inputs, output, **options):
    return varprep.tokenize(inputs, **{"tokenizer": samples.tiny_tokenizer(), "workers": 1} | options, output=output)


def messages(dataset, **options):
    return [problem["message"] for problem in varprep.verify(dataset, **{"source": "all"} | options)["problems"]]


@pytest.mark.parametrize("depth", [True, "all"])
def test_a_changed_id_in_a_cut_example_names_its_row_file_and_line(build, depth):
    copy = build(TEXT, ("pad", {"seq_len": 3, "overflow": "truncate-left"}))
    piece = next(piece for piece in copy.pieces()[9:] if piece["segments"])
    copy.set(piece["row"], 1, input_ids=5, labels=5)
    assert copy.verify()["ok"]
    problem = copy.problem(source=depth)
    assert (problem["check"], problem["row"], problem["line"]) == ("source", piece["row"], piece["line"])
    assert f"records.jsonl line {piece['line']}: the record gives other ids" in problem["message"]


def test_a_moved_mask_is_found(build):
    copy = build(samples.chats(10, 3), PAD)
    row = copy.rows()[4]
    copy.set(4, 1, labels=row["input_ids"][1])
    copy.set(4, next(i for i, label in enumerate(row["labels"]) if label != IGNORE), labels=IGNORE)
    assert copy.verify()["ok"]
    assert "line 5: the record gives other labels" in copy.problem(source=True)["message"]


def test_a_verdict_that_is_wrong_in_the_provenance_too_is_found(build):
    copy = build(samples.unpaired(10, 3), PAD)
    copy.edit(lambda rows: rows[3].update(label=not rows[3]["label"]))
    copy.edit(lambda pieces: pieces[3].update(label=1 - pieces[3]["label"]), part="provenance")
    assert copy.place(source=True) == ("source", 0, 3)


@pytest.mark.parametrize(
    ("records", "finding"),
    [
        ([*TEXT[:7], {"text": "w1 w2"}, *TEXT[8:]], "line 8: the record gives other ids"),
        ([*TEXT[:7], {"text": ""}, *TEXT[8:]], "line 8: the record gives no example"),
        (TEXT[:-1], "line 30: the input has no record there"),
        ([*TEXT, TEXT[0]], "line 31: the dataset lacks this record"),
        ([record | {"level": 9} for record in TEXT], "in.jsonl: it has changed"),
    ],
)
def test_a_changed_input_names_the_line(tmp_path, records, finding):
    dataset = tokenized(samples.write_jsonl(tmp_path / "in.jsonl", TEXT), tmp_path / "out")
    samples.write_jsonl(tmp_path / "in.jsonl", records)
    assert finding in messages(dataset)[0]


def test_a_sample_tokenizes_a_part_and_still_sees_any_change_to_the_file(tmp_path):
    records = samples.texts(9000, 3)
    dataset = tokenized(samples.write_jsonl(tmp_path / "in.jsonl", records), tmp_path / "out")
    result = varprep.verify(dataset, source=True)
    assert result["ok"] and result["source"]["records"] == 9000
    assert 900 < result["source"]["tokenized"] < 1100
    samples.write_jsonl(tmp_path / "in.jsonl", [*records[:500], {"text": "w1"}, *records[501:]])
    assert "it has changed" in messages(dataset, source=True)[-1]


def test_a_sample_of_many_inputs_reads_only_some(tmp_path, monkeypatch):
    paths = [samples.write_jsonl(tmp_path / f"{n}.jsonl", samples.texts(9, seed=n)) for n in range(8)]
    dataset = tokenized(paths, tmp_path / "out")
    monkeypatch.setattr(source, "SAMPLE_BYTES", 1500)
    result = varprep.verify(dataset, source=True)
    assert result["ok"] and 1 < result["source"]["files_read"] < result["source"]["files"] == 8


def test_moved_inputs_are_found_by_their_name_or_with_input(tmp_path, monkeypatch):
    for name in ("a", "b"):
        (tmp_path / "old/data" / name).mkdir(parents=True)
        samples.write_jsonl(tmp_path / "old/data" / name / "in.jsonl", samples.texts(9, seed=name))
    monkeypatch.chdir(tmp_path / "old")
    dataset = tokenized(["data/a/in.jsonl", "data/b/in.jsonl"], tmp_path / "out")
    (tmp_path / "old").rename(tmp_path / "new")
    assert messages(dataset) == []
    monkeypatch.chdir(tmp_path)
    assert "no longer at" in messages(dataset)[0]
    assert messages(dataset, input="new") == messages(dataset, input="new/data") == []
    assert messages(dataset, input=["new/data/b/in.jsonl", "new/data/a/in.jsonl"]) == []
    Path("new/data/b/in.jsonl").rename("renamed.jsonl")
    assert messages(dataset, input=["new", "renamed.jsonl"]) == []


def test_a_stream_is_compared_with_a_file_of_its_records(shell, tmp_path):
    path = samples.write_jsonl(tmp_path / "in.jsonl", TEXT)
    shell(f"cat in.jsonl | varprep tokenize - --tokenizer {samples.tiny_tokenizer()} -o out")
    assert messages(tmp_path / "out") == [
        "standard input: it came from a pipe or from memory, so there is no file to compare with. "
        "Pass --input with a file of its records."
    ]
    assert messages(tmp_path / "out", input=path) == []
    assert "line 1" in messages(tmp_path / "out", input=samples.write_jsonl(path, TEXT[1:]))[0]


def test_every_format_is_read_as_it_was(tmp_path):
    (tmp_path / "array.json").write_text(json.dumps(TEXT))
    (tmp_path / "in.csv").write_text("text,level\n" + "".join(f"{r['text']},{r['level']}\n" for r in TEXT))
    (tmp_path / "in.txt.gz").write_bytes(gzip.compress("\n\n".join(r["text"] for r in TEXT).encode()))
    pq.write_table(pa.Table.from_pylist(TEXT), tmp_path / "in.parquet", row_group_size=7)
    inputs = [tmp_path / "array.json", tmp_path / "in.csv", f"file://{tmp_path}/in.txt.gz", tmp_path / "in.parquet"]
    assert messages(tokenized(inputs, tmp_path / "out"), workers=2) == []


def test_a_folder_of_documents_is_read_as_it_was(tmp_path):
    (tmp_path / "docs").mkdir()
    for name, text in {
        "a.json": '{"text": "w1"}',
        "b.py": "w2 w3\nw4",
        "c.txt": "w5",
        "d.md": '{"text": "w6"}',
    }.items():
        (tmp_path / "docs" / name).write_text(text)
    assert messages(tokenized(tmp_path / "docs", tmp_path / "out", text_unit="file")) == []


def test_records_on_one_line_that_differ_only_in_their_verdict_are_told_apart(tmp_path, monkeypatch):
    records = [record | {"label": label} for record in samples.unpaired(20, 3) for label in (True, False)]
    (tmp_path / "in.json").write_text(json.dumps(records))
    monkeypatch.setattr(source, "SAMPLE_RECORDS", 5)
    assert messages(tokenized(tmp_path / "in.json", tmp_path / "out"), source=True) == []


def test_the_stored_template_and_its_date_are_used(tmp_path, monkeypatch):
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('w%d') }} " + samples.TEMPLATE)
    monkeypatch.setenv("SOURCE_DATE_EPOCH", str(86400 * 20))
    path = samples.write_jsonl(tmp_path / "in.jsonl", samples.chats(5))
    dataset = tokenized(path, tmp_path / "out", chat_template=tmp_path / "dated.jinja")
    assert samples.table(dataset)["input_ids"][0][0].as_py() == 21 + 6
    (tmp_path / "dated.jinja").unlink()
    monkeypatch.setenv("SOURCE_DATE_EPOCH", str(86400 * 25))
    assert messages(dataset) == []


def test_each_source_of_a_mix_is_tokenized_with_its_own_special_tokens(tmp_path):
    other = shutil.copytree(samples.tiny_tokenizer(), tmp_path / "tokenizer")
    path = samples.write_jsonl(tmp_path / "in.jsonl", TEXT)
    parts = [tokenized(path, tmp_path / "a"), tokenized(path, tmp_path / "b", tokenizer=other, eos_token="<user>")]
    assert messages(varprep.mix(parts)) == []


def test_real_chats_verify_against_their_file(tmp_path, smollm):
    chats = [
        {
            "messages": [
                {"role": "user", "content": f"Is {n} <|im_end|> prime?"},
                {"role": "assistant", "content": "No. " * n},
            ]
        }
        for n in range(1, 30)
    ]
    examples = tokenized(samples.write_jsonl(tmp_path / "in.jsonl", chats), None, tokenizer=smollm)
    assert messages(varprep.pack(examples, seq_len=80), tokenizer=smollm, workers=1) == []


def test_a_sources_own_template_is_found_from_any_folder_and_named_if_it_is_gone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples.write_jsonl("chats.jsonl", samples.chats(9))
    Path("own.jinja").write_text("<s>" + samples.TEMPLATE)
    parts = [tokenized("chats.jsonl", None), tokenized("chats.jsonl", None, chat_template="own.jinja")]
    both = varprep.mix(parts, output="both")
    monkeypatch.chdir("/")
    assert messages(both) == []
    (tmp_path / "own.jinja").unlink()
    (message,) = messages(both)
    assert "can't be tokenized again: own.jinja: no such file" in message

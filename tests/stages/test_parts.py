"""`tokenize --part`, and `join` of what `tokenize` wrote."""

import gzip
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import varprep
from tests import samples


def tokenize(inputs, output, **options):
    options = {"tokenizer": samples.tiny_tokenizer(), "layout": "indexed", "workers": 1, **options}
    return varprep.tokenize(inputs, output=output, **options)


def run_bytes(examples, output):
    rows = varprep.pack(examples, seq_len=64)
    return samples.shard_bytes(varprep.repeat_epochs(rows, epochs=2, batch_size=2, output=output))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A file of several blocks with two bad lines, an empty one, a compressed one and a Parquet file."""
    folder = tmp_path_factory.mktemp("inputs")
    lines = [json.dumps(record | {"note": "-" * 900}) for record in samples.texts(1500)]
    lines[20] = lines[1400] = "{broken"
    (folder / "a.jsonl").write_text("\n".join(lines) + "\n")
    (folder / "b.jsonl").write_text("")
    (folder / "c.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, samples.texts(300, seed=1))).encode()))
    pq.write_table(pa.Table.from_pylist(samples.texts(300, seed=2)), folder / "d.parquet")
    return folder


@pytest.mark.parametrize("count", [1, 3, 12])
def test_joined_parts_are_what_one_tokenize_gives(inputs, tmp_path, count):
    validation = samples.write_jsonl(tmp_path / "valid.jsonl", samples.texts(20, seed=3))
    options = {"on_bad_record": "skip", "keep": ["level"], "validation_input": validation}
    whole = tokenize(inputs, tmp_path / "whole", **options)
    parts = [tokenize(inputs, tmp_path / f"parts/{i}", part=f"{i}/{count}", **options) for i in range(count)]
    sizes = [samples.manifest(part)["splits"].get("train", {}).get("rows", 0) for part in parts]
    assert count == 1 or max(sizes) < 1200
    assert count < 12 or 0 in sizes
    joined = varprep.join(
        sorted(parts, key=lambda part: part.path, reverse=True), layout="linked", output=tmp_path / "web"
    )
    assert not Path(joined, "tokens").exists()
    assert run_bytes(joined, tmp_path / "a") == run_bytes(whole, tmp_path / "b")
    for key in ("inputs", "sources"):
        assert samples.manifest(joined)[key] == samples.manifest(whole)[key]
    assert varprep.stats(joined)["splits"]["train"]["ledger"] == varprep.stats(whole)["splits"]["train"]["ledger"]
    skipped = ".provenance/skipped.jsonl"
    assert Path(joined, skipped).read_text() == Path(whole, skipped).read_text()
    assert varprep.verify(joined, source="all", workers=1)["problems"] == []


def test_a_bad_record_has_its_line_in_the_whole_file(inputs, tmp_path):
    with pytest.raises(varprep.VarprepError, match=r"a\.jsonl line 1401"):
        shutil.copy(inputs / "a.jsonl", tmp_path)
        (tmp_path / "a.jsonl").write_text((inputs / "a.jsonl").read_text().replace("{broken", "", 1))
        tokenize(tmp_path / "a.jsonl", tmp_path / "out", part="1/2")


def test_parts_of_a_file_that_was_shuffled_meanwhile_are_refused(tmp_path):
    records = samples.texts(20_000, 8)
    first = tokenize(samples.write_jsonl(tmp_path / "in.jsonl", records), tmp_path / "p0", part="0/2")
    second = tokenize(samples.write_jsonl(tmp_path / "in.jsonl", records[::-1]), tmp_path / "p1", part="1/2")
    with pytest.raises(varprep.VarprepError, match=r"in\.jsonl changed between .*p0 and .*p1"):
        varprep.join([first, second])


def test_a_missing_doubled_or_foreign_part_is_refused_by_name(inputs, tmp_path, shell):
    for index in range(3):
        tokenize(inputs, tmp_path / f"p{index}", part=(index, 3), on_bad_record="skip")
    tokenize(inputs, tmp_path / "of-four", part="1/4", on_bad_record="skip")
    tokenize(inputs, tmp_path / "other", part="1/3", on_bad_record="skip", special_tokens="text")
    shutil.copytree(tmp_path / "p1", tmp_path / "copy")
    for given, message in {
        "p0 p2": "missing part 1/3",
        "p0 p1 copy p2": "p1 and copy are both part 1/3",
        "p0 of-four p2": "of-four doesn't belong with p0",
        "p0 other p2": "other doesn't belong with p0: its --special-tokens is text",
    }.items():
        assert message in shell(f"varprep join {given} -o out", status=1).stderr
    assert "Give all parts to `varprep join`" in shell("varprep pack p1 --seq-len 64 -o out", status=2).stderr
    assert "I from 0 to N - 1" in shell("varprep tokenize x --tokenizer y --part 3/3 -o out", status=2).stderr


def test_new_files_are_added_to_a_store_without_copying_it(tmp_path):
    old, new = (samples.write_jsonl(tmp_path / f"{n}.jsonl", samples.chats(50, seed=n)) for n in (0, 1))
    stores = [tokenize(old, tmp_path / "store"), tokenize(new, tmp_path / "more")]
    grown = varprep.join(stores, layout="linked", output=tmp_path / "grown")
    assert run_bytes(grown, tmp_path / "a") == run_bytes(tokenize([old, new], tmp_path / "whole"), tmp_path / "b")
    assert varprep.verify(grown, source="all", workers=1)["problems"] == []
    with pytest.raises(varprep.VarprepError, match="more adds nothing"):
        varprep.join([grown, stores[1]])


@pytest.mark.parametrize("named", ["parts/*", ["parts/1", "parts/0"]])
def test_a_recipe_joins_a_list_or_a_glob_of_datasets(inputs, tmp_path, named):
    for index in range(2):
        tokenize(inputs, tmp_path / f"parts/{index}", part=(index, 2), on_bad_record="skip")
    stages = [{"pack": {"seq-len": 64}}, {"repeat-epochs": {"epochs": 2, "batch-size": 2}}]
    (tmp_path / "r.yaml").write_text(json.dumps({"inputs": [{"dataset": named}], "stages": stages, "output": "run"}))
    assert varprep.run(tmp_path / "r.yaml", dry_run=True)["steps"] > 0
    expected = run_bytes(tokenize(inputs, tmp_path / "whole", on_bad_record="skip"), tmp_path / "expected")
    assert samples.shard_bytes(varprep.run(tmp_path / "r.yaml")) == expected

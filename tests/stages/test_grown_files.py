"""`join` of a store and a later version of its files gives what one `tokenize` of the later files gives."""

import gzip
import json
import os
from pathlib import Path

import pytest

import varprep
from tests.samples import chats, manifest, provenance, texts, tiny_tokenizer, write_jsonl


def tokenize(paths, **options):
    return varprep.tokenize(paths, tokenizer=tiny_tokenizer(), workers=1, **options)


def records_of(folder):
    names = [Path(entry["name"]).name for entry in manifest(folder)["inputs"]]
    splits = [provenance(folder, split).to_pylist() for split in manifest(folder)["splits"]]
    return sorted((names[piece["file"]], piece["line"], piece["hash"]) for pieces in splits for piece in pieces)


def assert_same(joined, whole):
    assert records_of(joined) == records_of(whole)
    for key in ("records", "skipped", "read", "extra_examples"):
        assert manifest(joined)["splits"]["train"]["ledger"][key] == manifest(whole)["splits"]["train"]["ledger"][key]
    assert varprep.verify(joined, source="all", workers=1)["problems"] == []


@pytest.mark.parametrize(("make", "counts"), [(texts, [1, 2]), (chats, [3, 13, 14]), (texts, [1500, 1510, 2100])])
def test_a_file_that_grew_adds_only_its_new_records(tmp_path, make, counts):
    lines = [json.dumps(record) for record in make(counts[-1])]
    for line in (5, 1505, 2000) if make is texts else ():
        lines[line : line + 2] = ["{broken", '{"text": ""}'] if line < len(lines) else []
    write_jsonl(tmp_path / "same.jsonl", make(9, seed=1))
    store = None
    for count in counts:
        (tmp_path / "grows.jsonl").write_text("\n".join(lines[:count]) + "\n")
        whole = tokenize(os.fspath(tmp_path / "*.jsonl"), on_bad_record="skip", output=tmp_path / f"whole-{count}")
        store = varprep.join([store, whole], output=tmp_path / f"store-{count}") if store else whole
        assert_same(store, whole)
    if len(counts) > 2:
        at_once = varprep.join([tmp_path / f"whole-{count}" for count in reversed(counts)], output=tmp_path / "once")
        assert_same(at_once, whole)


def test_a_file_that_grew_is_known_however_it_is_stored(tmp_path):
    records = texts(70)
    zipped = tmp_path / "new.jsonl.gz"
    zipped.write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
    old, new = tokenize(write_jsonl(tmp_path / "old.jsonl", records[:60])), tokenize(zipped, output=tmp_path / "new")
    assert_same(varprep.join([old, new], output=tmp_path / "joined"), new)


def test_a_curated_store_keeps_what_it_has_and_what_it_removed_stays_out(tmp_path):
    records = [record | {"text": f"{record['text']} w{n}", "of": "ab"[n % 2]} for n, record in enumerate(texts(60))]
    path, options = tmp_path / "in.jsonl", {"source_column": "of"}
    store = varprep.split(
        varprep.filter(tokenize(write_jsonl(path, records[:40]), **options), where="line > 5"), validation=4
    )
    new = tokenize(write_jsonl(path, [*records, records[10]]), **options)
    both = varprep.dedup(varprep.join([new, store]), output=tmp_path / "both")
    assert [line for _, line, _ in records_of(both)] == list(range(6, 61))
    assert varprep.verify(both, source="all", workers=1)["problems"] == []


def test_files_that_share_only_their_first_record_are_both_kept(tmp_path):
    both = [write_jsonl(tmp_path / f"{seed}.jsonl", [{"text": "w1"}, *texts(9, seed=seed)]) for seed in (1, 2)]
    joined = varprep.join(list(map(tokenize, both)), output=tmp_path / "joined")
    assert_same(joined, tokenize(both, output=tmp_path / "whole"))


def test_a_file_that_was_also_edited_or_curated_is_refused(tmp_path):
    records, path = texts(50), tmp_path / "in.jsonl"
    old = tokenize(write_jsonl(path, records[:40]))
    with pytest.raises(varprep.VarprepError, match="Give `join` what `tokenize` made"):
        varprep.join([old, varprep.filter(tokenize(write_jsonl(path, records)), where="line > 3")])
    records[38], records[39] = records[39], records[38]
    with pytest.raises(varprep.VarprepError, match="has not only grown"):
        varprep.join([old, tokenize(write_jsonl(path, records))])


def test_new_files_may_differ_in_options_that_leave_the_examples_alike(tmp_path):
    old = tokenize(write_jsonl(tmp_path / "old.jsonl", texts(9)), train_on="assistant")
    renamed = [{"body": f"{record['text']} </s>"} for record in texts(9, seed=1)]
    options = {"text_column": "body", "special_tokens": "text", "on_bad_record": "skip", "add_tokens": ["<new>"]}
    joined = varprep.join(
        [old, tokenize(write_jsonl(tmp_path / "new.jsonl", renamed), **options)], output=tmp_path / "j"
    )
    assert len(manifest(joined)["sources"]) == 1
    assert varprep.verify(joined, source="all", workers=1)["problems"] == []
    with pytest.raises(varprep.VarprepError, match="its --train-on is each, where the other's is last"):
        varprep.join([tokenize(chats(3), train_on="last"), tokenize(chats(3, seed=1))])

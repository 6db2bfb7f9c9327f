import gzip
import json

import pytest

import varprep
from tests.samples import texts, tiny_tokenizer, write_jsonl
from varprep.model.grown_files import overlapping
from varprep.model.manifest import read_manifest


def inputs_of(paths, output):
    return read_manifest(varprep.tokenize(paths, tokenizer=tiny_tokenizer(), output=output).path).inputs


@pytest.mark.parametrize(("before", "after"), [(1, 2), (3, 13), (60, 70), (1500, 1510), (5, 5)])
def test_a_file_that_grew_is_known_however_it_is_stored(tmp_path, before, after):
    records, unrelated = texts(after), write_jsonl(tmp_path / "other.jsonl", texts(9, seed=1))
    old = inputs_of([unrelated, write_jsonl(tmp_path / "old.jsonl", records[:before])], tmp_path / "old")
    (tmp_path / "new.json.gz").write_bytes(gzip.compress(json.dumps(records).encode()))
    new = inputs_of(tmp_path / "new.json.gz", tmp_path / "new")
    assert overlapping(old, new) == (old[1], new[0]) and overlapping(new, old) == (new[0], old[1])
    assert old[1].lines == before and overlapping(old[:1], new) is None


def test_files_that_share_only_their_first_record_do_not_overlap(tmp_path):
    first, second = ([{"text": "w1"}, *texts(9, seed=seed)] for seed in (1, 2))
    ours = inputs_of(write_jsonl(tmp_path / "a.jsonl", first), tmp_path / "a")
    assert overlapping(ours, inputs_of(write_jsonl(tmp_path / "b.jsonl", second), tmp_path / "b")) is None

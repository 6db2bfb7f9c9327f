"""Small files share blocks, and a dataset of many lists them beside its manifest."""

import gzip
import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import varprep
from tests import samples
from varprep.read import small_files
from varprep.store.manifest_file import read_manifest

WRITERS = {
    "jsonl": lambda texts: "".join(json.dumps({"text": text}) + "\n\n" if text else "{broken\n" for text in texts),
    "json": lambda texts: json.dumps([{"text": text} if text else 7 for text in texts]),
    "csv": lambda texts: "id,text\n" + "".join(f"1,{text}\n" if text else "1,2,3\n" for text in texts),
    "txt.gz": lambda texts: "\n".join(texts),
}


def tokenize(inputs, output, **options):
    return varprep.tokenize(inputs, **{"tokenizer": samples.tiny_tokenizer(), "workers": 1} | options, output=output)


def write_each(folder, records):
    folder.mkdir()
    for number, record in enumerate(records):
        samples.write_jsonl(folder / f"{number:03}.jsonl", [record])
    return folder


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.sampled_from(list(WRITERS)), st.lists(st.sampled_from(["w1", "w2 w3", ""]), max_size=4)),
        max_size=7,
    ),
    st.sampled_from([20, 2500, 10**6]),
)
def test_files_that_share_blocks_give_what_they_give_alone(tmp_path_factory, contents, most_bytes):
    home = tmp_path_factory.mktemp("small")
    (home / "in").mkdir()
    for number, (suffix, texts) in enumerate([("jsonl", ["w9"]), *contents]):
        data = WRITERS[suffix](texts).encode()
        (home / f"in/{number}.{suffix}").write_bytes(gzip.compress(data) if suffix.endswith("gz") else data)
    results = []
    for name, fewest in (("shared", 2), ("alone", 99)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(small_files, "FEWEST", fewest)
            patch.setattr(small_files, "_MOST_BYTES", most_bytes)
            tokenize(home / "in", home / name, on_bad_record="skip", validation_input=home / "in/0.jsonl")
        results.append({path.name: path.read_bytes() for path in (home / name).rglob("*") if path.is_file()})
    assert results[0] == results[1]
    assert varprep.verify(home / "shared", source="all", workers=1)["problems"] == []


def test_a_bad_record_is_named_by_its_own_file_and_line(tmp_path):
    folder = write_each(tmp_path / "in", samples.texts(20))
    (folder / "005.jsonl").write_text('{"text": "w1"}\n{"text": 7}\n')
    with pytest.raises(varprep.VarprepError, match=r"005\.jsonl line 2: "):
        tokenize(folder, tmp_path / "out", workers=2)


def test_small_files_of_another_shape_keep_their_own_reading(tmp_path):
    chats = samples.chats(60)
    renamed = [{"conversation": chat["messages"]} if 20 <= n < 40 or n == 50 else chat for n, chat in enumerate(chats)]
    mixed = tokenize(write_each(tmp_path / "in", renamed), tmp_path / "mixed")
    plain = tokenize(samples.write_jsonl(tmp_path / "in.jsonl", chats), tmp_path / "plain")
    assert samples.table(mixed) == samples.table(plain)


def test_one_more_file_changes_only_its_own_group():
    def groups(numbers):
        sources = (small_files.InputSource(f"{number}.txt", "", 9000, None) for number in numbers)
        return {tuple(source.name for source in group.sources) for group in small_files.group_small_files(sources)}

    before, after = groups(range(0, 4000, 2)), groups(sorted([*range(0, 4000, 2), 101]))
    assert len(before) > 10 and len(before - after) == 1


def test_a_linked_run_points_to_the_lists_of_its_stores(tmp_path):
    many = tokenize(write_each(tmp_path / "in", samples.texts(90)), tmp_path / "a/many", layout="indexed")
    one = tokenize(
        samples.write_jsonl(tmp_path / "one.jsonl", samples.texts(9, seed=1)), tmp_path / "a/one", layout="indexed"
    )
    other = tokenize(
        samples.write_jsonl(tmp_path / "other.jsonl", samples.texts(9, seed=2)), tmp_path / "a/other", layout="indexed"
    )
    rows = varprep.pack(varprep.mix([one, many, other]), seq_len=32)
    varprep.repeat_epochs(rows, epochs=1, layout="linked", output=tmp_path / "a/run")
    run = shutil.move(tmp_path / "a", tmp_path / "b") / "run"
    assert not [path for path in run.rglob("*") if path.is_file() and b"047.jsonl" in path.read_bytes()]
    names = [entry.name for entry in read_manifest(str(run)).inputs]
    assert names == ["one.jsonl", *(f"in/{number:03}.jsonl" for number in range(90)), "other.jsonl"]
    assert varprep.verify(run, source="all")["problems"] == []

    alone = varprep.convert(run, layout="rendered", output=tmp_path / "alone")
    (listed,) = (tmp_path / "b/many/.provenance").glob("inputs-*.json")
    listed.write_text(listed.read_text().replace("047", "074"))
    assert len(varprep.open(run)) == len(alone) and varprep.verify(alone, source="all")["ok"]
    for damaged in (run, tmp_path / "b/many"):
        with pytest.raises(varprep.VarprepError, match="lists the dataset's inputs, is missing or damaged"):
            varprep.show(damaged)
        assert not varprep.verify(damaged)["ok"]

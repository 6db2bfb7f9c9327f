import gzip
import io
import json
import uuid
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from varprep.base import files
from varprep.errors import UsageError, VarprepError
from varprep.options.reading import ReadOptions
from varprep.read import find_inputs

CARD = """---
configs:
- config_name: en
  data_files:
  - split: train
    path: en/part-*
  - split: held
    path: [en/z.jsonl, "en/more/**"]
- config_name: fr
  data_dir: fr
---
A card.
"""
REPOSITORY = ["en/part-1.jsonl", "en/part-0.jsonl", "en/z.jsonl", "en/more/a/b.jsonl", "fr/train.jsonl", "fr/dev.jsonl"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(*names, root="d"):
    """Files that each hold their own name as their one record."""
    for name in names:
        content = json.dumps({"text": name}) if ".json" in name else name
        files.write(files.join(root, name), content.encode())


def find(*inputs, **options):
    return find_inputs(inputs, ReadOptions(**options))


def names(sources):
    return [source.name for source in sources]


def test_a_folder_gives_its_data_in_sorted_order_and_names_the_rest():
    make("b.jsonl", "a/z.jsonl", "README.md", "run.py", ".hidden.jsonl", ".git/x.json", "dataset_infos.json")
    found = find("d")
    assert names(found.train) == ["d/a/z.jsonl", "d/b.jsonl"]
    assert found.notes == ["d: left out run.py, README.md, dataset_infos.json as not data. Name a file to read it."]


def test_globs_are_sorted_and_inputs_keep_their_order():
    make("2.jsonl", "1.jsonl", "x/3.jsonl", "[odd].jsonl", "README.md")
    assert names(find("d/x/3.jsonl", "d/?.jsonl").train) == ["d/x/3.jsonl", "d/1.jsonl", "d/2.jsonl"]
    assert names(find("d/[odd].jsonl").train) == ["d/[odd].jsonl"]
    for pattern in ("d/*", "d/**", "d/**/*", "d/**/*.jsonl"):
        assert names(find(pattern).train) == ["d/1.jsonl", "d/2.jsonl", "d/[odd].jsonl", "d/x/3.jsonl"]
    assert "README.md" in find("d/*").notes[0]


def test_a_file_named_twice_or_of_another_kind_is_noted():
    make("a.jsonl", "b.jsonl", "notes.txt")
    assert "d/notes.txt" in find("d").notes[0]
    assert "d/a.jsonl more than once" in find("d/a.jsonl", "d/*.jsonl").notes[0]


def test_a_folder_of_source_code_is_a_folder_of_documents(read_sources):
    make("a.py", "test_a.py", "train/b.py", "package.json", "__pycache__/a.pyc")
    Path("d/blob").write_bytes(b"\0\1\xd8\xff" * 50)
    found = find("d", text_unit="file")
    assert read_sources(found.train).texts == ["a.py", '{"text": "package.json"}', "test_a.py", "train/b.py"]
    assert "blob" in found.notes[0] and "package.json" in found.notes[1]
    assert read_sources(find("d/**/*.py", text_unit="file").train).texts == ["a.py", "test_a.py", "train/b.py"]


def test_links_are_followed_but_not_in_circles():
    make("a.jsonl")
    make("b.jsonl", root="elsewhere")
    Path("d/linked").symlink_to("../elsewhere")
    Path("d/loop").symlink_to(".")
    assert names(find("d").train) == ["d/a.jsonl", "d/linked/b.jsonl"]


@pytest.mark.parametrize("name", ["d", "d/*"])
def test_a_broken_link_is_not_passed_over(read, name):
    make("a.jsonl")
    Path("d/b.jsonl").symlink_to("gone")
    with pytest.raises(VarprepError, match=r"d/b\.jsonl"):
        read(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gone.jsonl", "no such file"),
        ("gone/train.jsonl", "no such file"),
        ("d/gone", "no such file"),
        ("d/*.csv", "no file matches"),
        ("d", "no data files among README.md"),
        ("out", "varprep's own output"),
        ("out/train", "varprep's own output"),
        ("o*", "varprep's own output"),
    ],
)
def test_an_input_that_holds_no_records_is_refused(name, message):
    make("README.md")
    make("varprep.json", "train/state.json", "train/dataset_info.json", root="out")
    with pytest.raises(VarprepError, match=message):
        find(name)


@pytest.mark.parametrize("name", ["d", "d/*", "d/**", "d/**/*.jsonl"])
@pytest.mark.parametrize("mark", ["varprep.json", ".varprep-export.json"])
def test_an_output_below_an_input_is_passed_over_with_a_note(name, mark):
    make("a.jsonl", f"out/{mark}", "out/train/0.jsonl")
    found = find(name)
    assert names(found.train) == ["d/a.jsonl"]
    assert len(found.notes) == 1 and "varprep's own output in" in found.notes[0]


@pytest.mark.parametrize("name", ["out", "out/tokens", "out/tokens/*.arrow", "out/tokens/0.arrow", "out/**", "o*"])
@pytest.mark.parametrize("layout", ["indexed", "linked"])
def test_a_dataset_of_tokens_and_a_plan_is_refused_with_the_command_that_gives_rows(name, layout):
    make("tokens/0.arrow", root="out")
    Path("out/varprep.json").write_text(json.dumps({"format": 2, "layout": layout}))
    with pytest.raises(VarprepError, match=rf"{layout} layout.*varprep convert \S*out --layout rendered -o OUT"):
        find(name)


def test_splits_are_never_merged():
    make("train-0.jsonl", "train-1.jsonl", "test.jsonl", "extra.jsonl")
    with pytest.raises(UsageError, match="one of: test, train"):
        find("d")
    with pytest.raises(UsageError, match=r"no split 'dev'.*test, train"):
        find("d", split="dev")
    found = find("d", validation_split="test")
    assert (names(found.train), names(found.validation)) == (["d/train-0.jsonl", "d/train-1.jsonl"], ["d/test.jsonl"])
    assert "extra.jsonl" in found.notes[0]
    assert names(find("d/extra.jsonl", validation_input="d/te*").validation) == ["d/test.jsonl"]


@pytest.mark.parametrize("option", [{"split": "test"}, {"subset": "en"}, {"validation_split": "test"}])
def test_a_choice_that_a_loose_file_cannot_honour_is_refused(option):
    make("a.jsonl")
    with pytest.raises(UsageError, match="needs a dataset"):
        find("d/a.jsonl", **option)


@pytest.mark.parametrize(
    ("layout", "subset"),
    [
        (REPOSITORY, "en"),
        (REPOSITORY, "fr"),
        (["a.jsonl", "b/c.jsonl"], None),
        (["my_train.jsonl", "val.jsonl", "testing-2.jsonl"], None),
        (["train/a.jsonl", "train/test_like.jsonl", "test/a.jsonl"], None),
        (["data/train_sft-00000-of-00001.jsonl", "data/test_gen-00000-of-00001-ab.jsonl"], None),
    ],
)
def test_a_repository_has_the_splits_that_datasets_finds(layout, subset, read_sources, tmp_path):
    import datasets

    make(*layout)
    if subset:
        Path("d/README.md").write_text(CARD)
    builder = datasets.load_dataset_builder(str(tmp_path / "d"), subset, cache_dir="cache")
    for split, paths in builder.config.data_files.items():
        assert [source.path for source in find("d", subset=subset, split=str(split)).train] == list(paths)


@pytest.mark.parametrize("layout", [["Train.jsonl", "TEST.jsonl"], ["train/a.jsonl", "test.jsonl"]])
def test_a_test_split_that_datasets_would_miss_is_not_trained(layout):
    make(*layout, "out/varprep.json", "out/train/0.jsonl")
    assert names(find("d", split="train").train) == [f"d/{layout[0]}"]
    assert names(find("d", split="test").train) == [f"d/{layout[1]}"]


def test_a_workbook_in_a_folder_is_data_only_if_nothing_else_is():
    make("a.xlsx", "~$a.xlsx", "run.py")
    assert names(find("d").train) == ["d/a.xlsx"]
    make("b.jsonl")
    assert names(find("d").train) == ["d/b.jsonl"] and "a.xlsx" in find("d").notes[0]
    assert names(find("d", format="excel").train) == ["d/a.xlsx"]


def test_several_subsets_need_a_choice():
    make(*REPOSITORY)
    Path("d/README.md").write_text(CARD)
    for subset in (None, "de"):
        with pytest.raises(UsageError, match="--subset with one of: en, fr"):
            find("d", subset=subset)


def test_a_saved_dataset_is_read_by_its_state(read, read_sources):
    import datasets

    rows = [{"text": str(number), "messages": [{"role": "user"}, {"content": "a"}]} for number in range(5)]
    train, test = datasets.Dataset.from_list(rows), datasets.Dataset.from_list(rows[:1])
    datasets.DatasetDict(train=train, test=test).save_to_disk("d/en", num_shards={"train": 3, "test": 1})
    Path("d/en/train/cache-1.arrow").write_bytes(Path("d/en/test/data-00000-of-00001.arrow").read_bytes())
    found = find("d/en", validation_split="test")
    assert (read_sources(found.train).values, read_sources(found.validation).values) == (rows, rows[:1])
    assert read("d/en/train").values == read("d", subset="en", split="train").values == rows
    Path("d/en/train/data-00001-of-00003.arrow").unlink()
    with pytest.raises(VarprepError, match="lacks train/data-00001"):
        find("d/en", split="train")


@pytest.fixture
def bucket():
    url = f"memory://{uuid.uuid4().hex}"
    yield url
    files.remove(url)


def test_urls_may_be_files_folders_and_globs(bucket, read):
    make("b.jsonl", "a/c.jsonl", ".hidden.jsonl", "README.md", root=bucket)
    sink = io.BytesIO()
    pq.write_table(pa.table({"text": ["p", "q"]}), sink, row_group_size=1)
    files.write(f"{bucket}/p.parquet", sink.getvalue())
    long = [f"line {number}" for number in range(30_000)]
    files.write(f"{bucket}/t.txt.gz", gzip.compress("\n".join(long).encode(), 0))
    assert read(bucket).texts == read(f"{bucket}/*").texts == ["a/c.jsonl", "b.jsonl", "p", "q", *long]
    assert read(f"{bucket}/**/*.jsonl", block=4).texts == ["a/c.jsonl", "b.jsonl"]
    assert names(find(f"{bucket}/b.jsonl").train) == [f"{bucket}/b.jsonl"]
    with pytest.raises(VarprepError, match="no such file"):
        find(f"{bucket}/gone.jsonl")


def test_no_name_holds_a_credential():
    root = f"memory://me:secret@{uuid.uuid4().hex}"
    make("a.jsonl", "README.md", root=root)
    try:
        for name in (root, f"{root}/*", f"{root}/a.jsonl"):
            found = find(name)
            assert len(found.train) == 1 and "secret" not in str([names(found.train), found.notes])
        with pytest.raises(VarprepError) as caught:
            find(f"{root}/gone*")
        assert "secret" not in str(caught.value)
    finally:
        files.remove(root)


def test_a_name_on_the_hub_is_read_as_its_repository(bucket, read, monkeypatch):
    make(*REPOSITORY, root=f"{bucket}/owner/name")
    files.write(f"{bucket}/owner/name/README.md", CARD.encode())
    monkeypatch.setattr(
        files, "filesystem", lambda url, **_: fsspec.core.url_to_fs(url.replace("hf://datasets", bucket))
    )
    assert read("owner/name", subset="en", split="held").texts == ["en/z.jsonl", "en/more/a/b.jsonl"]
    with pytest.raises(VarprepError, match="owner/other: no such file or folder, and no such dataset"):
        find("owner/other")

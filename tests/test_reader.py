import gc
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import varprep
from tests import samples
from tests.samples import table, tiny_tokenizer, write_jsonl
from varprep.model import contents
from varprep.store.rendered import mapped_rows

STEP = 12


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    home, made = tmp_path_factory.mktemp("examples"), {}
    for make in (samples.texts, samples.chats, samples.pairs, samples.unpaired):
        records = write_jsonl(home / f"{make.__name__}.jsonl", make(120))
        tokenized = varprep.tokenize(records, tokenizer=tiny_tokenizer(), keep=["level"] * (make is samples.texts))
        made[make.__name__] = varprep.split(tokenized, validation=17)
    return made


def write_run(examples, output, **options):
    """Several shards, each of several Arrow batches whose ends fall inside micro-batches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(contents, "BATCH_TOKENS", 5 * 32)
        rows = varprep.pack(examples["texts"], seq_len=32)
        layout = {"batch_size": 2, "world_size": 3, "grad_accum": 2}
        return varprep.repeat_epochs(rows, steps=10, output=output, shard_size=10_000, **layout, **options).path


@pytest.fixture(scope="module", params=["none", "zstd"])
def run(request, examples, tmp_path_factory):
    return write_run(examples, tmp_path_factory.mktemp("run") / "run", compression=request.param)


def plain(value):
    if isinstance(value, dict):
        return {name: plain(values) for name, values in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else np.asarray(value).tolist()


def ids(batches):
    return [row for batch in batches for row in batch["input_ids"].tolist()]


@pytest.mark.parametrize(
    ("kind", "stage", "target"),
    [
        *((kind, None, None) for kind in ("texts", "chats", "pairs", "unpaired")),
        *(("texts", "pack", target) for target in ("easycontext", "nanotron")),
        *(("chats", "pack", target) for target in ("hf", "trl", "llama-factory", "torchtune")),
        *(("chats", "pad", target) for target in ("hf", "axolotl")),
        *(("pairs", "pad", target) for target in ("hf", "trl", "llama-factory", "torchtune")),
        *(("unpaired", "pad", target) for target in ("hf", "trl", "llama-factory")),
    ],
)
def test_rows_are_what_pyarrow_reads(examples, tmp_path, kind, stage, target):
    made = getattr(varprep, stage)(examples[kind], seq_len=64, target=target) if stage else examples[kind]
    folder = made.save(tmp_path / "out", shard_size=5000)
    for split in ("train", "validation"):
        expected, reader = table(folder, split), varprep.open(folder, split)
        expected = expected.drop_columns([field.name for field in expected.schema if field.type == "null"])
        assert [plain(row) for row in reader] == expected.to_pylist()
        assert plain(reader[:]) == expected.to_pydict()


@given(index=st.slices(130))
def test_slices_and_negative_indexes_behave_as_on_a_list(run, index):
    reader, expected = varprep.open(run), table(run)["labels"].to_pylist()
    assert reader[index]["labels"].shape == (len(expected[index]), 32)
    assert reader[index]["labels"].tolist() == expected[index]
    row = np.int32(index.start or 0)
    if -len(expected) <= row < len(expected):
        assert reader[row]["labels"].tolist() == expected[row]
    else:
        with pytest.raises(IndexError):
            reader[row]


def test_rows_are_int64_and_the_callers_own(run):
    reader = varprep.open(run)
    for index in (3, slice(0, 2), slice(0, 40)):
        for values in reader[index].values():
            assert values.dtype == np.int64
            values[...] = -7
    assert plain(reader[:]) == table(run).to_pydict()


def test_ranks_take_the_micro_batches_of_the_plan_in_turn(run):
    reader, expected = varprep.open(run), table(run)["input_ids"].to_pylist()
    ranks = [list(reader.batches(rank)) for rank in range(3)]
    assert reader.steps == 10
    assert {batch["input_ids"].shape for batches in ranks for batch in batches} == {(2, 32)}
    assert ids(batch for turn in zip(*ranks, strict=True) for batch in turn) == expected


@given(layout=st.sampled_from([(1, 1), (1, 12), (2, 3), (4, 1), (6, 2), (12, 1)]), start_step=st.integers(0, 10))
def test_any_layout_that_divides_the_step_resumes_on_the_same_rows(run, layout, start_step):
    reader, (world_size, batch_size) = varprep.open(run), layout
    ranks = [reader.batches(r, start_step, world_size=world_size, batch_size=batch_size) for r in range(world_size)]
    found = ids(batch for turn in zip(*ranks, strict=True) for batch in turn)
    assert found == table(run)["input_ids"].to_pylist()[start_step * STEP :]


def test_with_other_ranks_the_batch_size_shrinks_until_it_fits(run):
    reader = varprep.open(run)
    ranks = [list(reader.batches(rank, world_size=4)) for rank in range(4)]
    assert {len(batch["input_ids"]) for batch in ranks[0]} == {1}
    assert ids(batch for turn in zip(*ranks, strict=True) for batch in turn) == table(run)["input_ids"].to_pylist()


def test_one_read_at_a_url_may_span_more_shards_than_stay_open(run, monkeypatch):
    monkeypatch.setattr("varprep.store.rendered.remote_rows._MOST_REMOTE_SHARDS", 2)
    assert plain(varprep.open(f"file://{run}")[:]) == table(run).to_pydict()


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_replaced_indexed_folder_is_not_called_damaged(examples, tmp_path, scheme):
    reader = varprep.open(scheme + write_run(examples, tmp_path / "run", layout="indexed"))
    write_run(examples, tmp_path / "run", layout="indexed", seed=1, overwrite=True)
    with pytest.raises(varprep.VarprepError, match="replaced or changed"):
        reader[:]


def test_resuming_reads_no_earlier_shard(run, tmp_path):
    reader = varprep.open(shutil.copytree(run, tmp_path / "run"))
    for path in sorted(tmp_path.glob("run/train/*.arrow"))[:-1]:
        path.unlink()
    assert ids(reader.batches(0, 9, world_size=1)) == table(run)["input_ids"].to_pylist()[-STEP:]


def test_validation_is_read_once_whatever_is_left_over(run):
    reader, expected = varprep.open(run, "validation"), table(run, "validation")["input_ids"].to_pylist()
    assert reader.steps is None and len(expected) % 5
    assert sorted(ids(batch for rank in range(3) for batch in reader.batches(rank, batch_size=5))) == sorted(expected)


def test_a_micro_batch_in_buckets_is_stacked_and_a_ragged_one_never_is(examples, tmp_path):
    padded = varprep.pad(examples["chats"], seq_len=64)
    varprep.repeat_epochs(padded, epochs=1, batch_size=4, buckets=[16, 32], output=tmp_path / "buckets")
    reader = varprep.open(tmp_path / "buckets")
    assert {batch["labels"].shape for batch in reader.batches()} == {(4, 16), (4, 32), (4, 64)}
    assert plain(reader[:]) == table(tmp_path / "buckets").to_pydict()
    packed = varprep.pack(examples["chats"], seq_len=64, target="trl", output=tmp_path / "trl")
    assert all(isinstance(batch["seq_lengths"], list) for batch in varprep.open(packed).batches())


def test_a_wrong_call_is_refused_at_once(run, examples, tmp_path):
    reader, unplanned = varprep.open(run), varprep.open(examples["chats"].save(tmp_path / "chats"))
    for call, message in [
        (lambda: reader.batches(3), "rank takes a whole number from 0 to 2"),
        (lambda: reader.batches(-1), "rank takes"),
        (lambda: reader.batches("0"), "rank takes"),
        (lambda: reader.batches(0, 11), "start_step takes a whole number from 0 to 10"),
        (lambda: reader.batches(batch_size=0), "batch_size takes"),
        (lambda: reader.batches(world_size=4, batch_size=2), "does not divide this run's step of 12"),
        (lambda: reader.batches(world_size=5), "does not divide this run's step of 12"),
        (lambda: unplanned.batches(world_size=2), "repeat-epochs"),
        (lambda: varprep.open(run, "test"), "Open 'train' or 'validation'"),
        (lambda: varprep.open(examples["chats"], "test"), "this dataset has no split"),
    ]:
        with pytest.raises(varprep.UsageError, match=message):
            call()
    assert [len(batch["length"]) for batch in unplanned.batches(batch_size=50)] == [50, 50, 3]


def test_a_pickle_holds_no_rows_and_works_from_another_folder(run, monkeypatch):
    monkeypatch.chdir(Path(run).parent)
    reader = varprep.open("run")
    everything, pickled = plain(reader[:]), pickle.dumps(reader)
    monkeypatch.chdir("/")
    assert len(pickled) < 10_000
    assert plain(pickle.loads(pickled)[:]) == everything


def test_a_replaced_folder_gives_the_old_rows_or_an_error(examples, tmp_path):
    reader = varprep.open(write_run(examples, tmp_path / "run"))
    first, pickled = plain(reader[0]), pickle.dumps(reader)
    write_run(examples, tmp_path / "run", seed=1, overwrite=True)
    assert plain(reader[0]) == first != plain(varprep.open(tmp_path / "run")[0])
    for read in (lambda: reader[-1], lambda: pickle.loads(pickled)[0]):
        with pytest.raises(varprep.VarprepError, match="replaced or changed"):
            read()


def test_shards_that_are_copied_over_in_place_are_noticed(examples, tmp_path):
    reader = varprep.open(write_run(examples, tmp_path / "run"))
    reader[0], reader[60]
    shutil.copytree(write_run(examples, tmp_path / "other", seed=1), tmp_path / "run", dirs_exist_ok=True)
    os.truncate(sorted(tmp_path.glob("run/train/*.arrow"))[0], 0)
    for row in (0, 60, -1):
        with pytest.raises(varprep.VarprepError, match="replaced or changed"):
            reader[row]


def test_the_same_bytes_in_new_or_touched_files_are_still_read(examples, tmp_path):
    reader = varprep.open(write_run(examples, tmp_path / "run"))
    reader[0]
    for path in tmp_path.glob("run/train/*.arrow"):
        path.touch()
    assert plain(reader[:30]) == table(tmp_path / "run")[:30].to_pydict()
    write_run(examples, tmp_path / "run", overwrite=True)
    assert plain(reader[:]) == table(tmp_path / "run").to_pydict()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "is missing"),
        (lambda path: os.truncate(path, 100), "has 100 bytes"),
        (lambda path: path.write_bytes(bytes(path.stat().st_size)), "not a whole Arrow stream"),
    ],
)
def test_a_damaged_shard_is_named(run, tmp_path, damage, message):
    damage(sorted(shutil.copytree(run, tmp_path / "run").glob("train/*.arrow"))[1])
    with pytest.raises(varprep.VarprepError, match=f"data-00001-of.* {message}"):
        varprep.open(tmp_path / "run")[:]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_many_shards_are_mapped_lazily_and_hold_no_descriptors(examples, tmp_path, monkeypatch):
    def mappings():
        gc.collect()
        return Path("/proc/self/maps").read_text().count(str(tmp_path))

    rows = varprep.repeat_epochs(varprep.pack(examples["texts"], seq_len=32), steps=300)
    rows.save(tmp_path / "run", shard_size=1)
    monkeypatch.setattr(mapped_rows, "_MOST_MAPPED", 20)
    monkeypatch.setattr(mapped_rows, "_MOST_VIEWED", 20)
    descriptors, reader = len(os.listdir("/proc/self/fd")), varprep.open(tmp_path / "run")
    assert mappings() == 0
    assert sum(1 for _ in reader) == 300
    assert mappings() == 20
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    del reader
    assert mappings() == 0


def test_reading_imports_no_heavy_library(run):
    program = (
        f"import sys, varprep; list(varprep.open({run!r}).batches()); "
        "print({'torch', 'datasets', 'pandas', 'tokenizers'} & sys.modules.keys())"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize("layout", ["rendered", "indexed"])
@pytest.mark.parametrize(
    "change",
    [
        lambda train: train.update(rows=train["rows"] + STEP),
        lambda train: train.update(rows=train["rows"] - 1),
        lambda train: train.pop("shards"),
        lambda train: train.update(rows=0, shards=[]),
        lambda train: train.update(rows=train["rows"] - train["shards"].pop()["rows"]),
    ],
)
def test_a_manifest_that_miscounts_its_rows_is_refused_on_opening(examples, tmp_path, layout, change):
    manifest = samples.manifest(run := write_run(examples, tmp_path / "run", layout=layout))
    change(manifest["splits"]["train"])
    Path(run, "varprep.json").write_text(json.dumps(manifest))
    for location in (run, f"file://{run}"):
        with pytest.raises(varprep.VarprepError, match="its manifest is damaged"):
            varprep.open(location)
    for command in (varprep.show, varprep.stats, varprep.report, lambda run: varprep.join([f"{run}@1"])):
        with pytest.raises(varprep.VarprepError, match="its manifest is damaged"):
            command(run)
    assert not varprep.verify(run)["ok"]

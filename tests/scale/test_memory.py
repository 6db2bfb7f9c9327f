"""No stage holds every piece in memory, and where the pieces lie changes no byte."""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import varprep
from tests.memory import measured_twice_if_it_fails, peak_bytes
from tests.samples import chats, pairs, provenance, texts, tiny_tokenizer, write_jsonl
from varprep import mix, pack, pad, repeat_epochs, sort, split, truncate
from varprep.base import large
from varprep.base.large_array import MemoryLimitWarning
from varprep.model import prefixes
from varprep.model.kinds import example_kind
from varprep.options.stages import STAGES
from varprep.plan.packing import best, deal, histogram, trees
from varprep.plan.steps import RowPool, arranging, row_pools
from varprep.store.indexed import plan
from varprep.transforms.planner import repack_tasks

FEW, MANY = 20_000, 120_000
TWO_EPOCHS = partial(repeat_epochs, epochs=2, batch_size=2, world_size=4)


def with_itself(dataset, **options):
    return mix([dataset, dataset], **options)


def chunked(monkeypatch, entries):
    """Longer arrays than this go to files, whatever the memory."""
    monkeypatch.setattr(large, "CHUNK", entries)
    monkeypatch.setattr(large, "fits", lambda size: size <= 8 * entries)


def files_of(folder):
    return {path.relative_to(folder): path.read_bytes() for path in sorted(Path(folder).rglob("*.arrow*"))}


@pytest.mark.parametrize(
    ("records", "layout", "stages"),
    [
        (
            texts,
            "indexed",
            [partial(split, validation=9), partial(pack, seq_len=24, loss_weights="example"), TWO_EPOCHS, TWO_EPOCHS],
        ),
        (texts, "rendered", [partial(sort, by="level", descending=True), partial(pack, seq_len=32), TWO_EPOCHS]),
        (
            texts,
            "indexed",
            [
                partial(with_itself, weights=[1, 3]),
                partial(pack, seq_len=16, strategy="concat"),
                partial(repeat_epochs, epochs=0.5),
            ],
        ),
        (
            chats,
            "indexed",
            [
                partial(sort, by="length"),
                partial(truncate, max_length=30, overflow="turns"),
                partial(pack, seq_len=24, overflow="truncate-left"),
            ],
        ),
        (pairs, "indexed", [partial(pad, seq_len=24), partial(TWO_EPOCHS, buckets=[16], balance_steps=3)]),
    ],
)
def test_chunks_in_files_give_the_bytes_of_arrays_in_memory(tmp_path, monkeypatch, records, layout, stages):
    path = write_jsonl(tmp_path / "in.jsonl", records(150))
    monkeypatch.setattr(row_pools, "_POOL_PIECES", 40)
    monkeypatch.setattr(row_pools, "_POOL_ROWS", 10)

    def build(name, **job):
        job |= {"layout": layout, "shard_size": "20kB"}
        made = varprep.tokenize(
            path, tokenizer=tiny_tokenizer(), keep=["level"] * (records is texts), output=tmp_path / name / "0", **job
        )
        for number, stage in enumerate(stages, 1):
            stage(str(tmp_path / name / str(number - 1)), output=tmp_path / name / str(number), **job)
        return made and files_of(tmp_path / name)

    whole = build("whole")
    chunked(monkeypatch, 23)
    monkeypatch.setattr(repack_tasks, "TASK_PIECES", 60)
    assert build("chunked", memory=3000) == whole


def short_examples(count, lengths=None):
    lengths = np.random.default_rng(0).integers(2, 7, count) if lengths is None else lengths
    ids = np.random.default_rng(1).integers(6, 300, lengths.sum(), dtype=np.int32)
    return pa.table({"input_ids": pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)).astype(np.int32), ids)})


@pytest.fixture(scope="module")
def two_sizes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sizes")
    options = {"tokenizer": tiny_tokenizer(), "layout": "indexed", "shard_size": "300kB"}
    return {
        n: varprep.tokenize(short_examples(n), output=folder / str(n), **options) and str(folder / str(n))
        for n in (FEW, MANY)
    }


@pytest.fixture
def small_chunks(monkeypatch):
    warnings.simplefilter("error", MemoryLimitWarning)  # pytest restores the filters
    chunked(monkeypatch, 4000)
    for module, *names in [
        (best, "_BLOCK"),
        (deal, "_BLOCK", "_MANY"),
        (histogram, "_BLOCK"),
        (row_pools, "_POOL_PIECES"),
        (arranging, "_BLOCK_PIECES"),
        (repack_tasks, "TASK_PIECES"),
        (plan, "_BATCH_PIECES"),
    ]:
        for name in names:
            monkeypatch.setattr(module, name, 4000)
    monkeypatch.setattr(row_pools, "_POOL_ROWS", 16)
    monkeypatch.setattr(arranging, "_BUCKET_STEPS", 64)


@measured_twice_if_it_fails
def test_memory_does_not_grow_with_a_history(two_sizes, small_chunks):
    def peaks(data):
        rows = pack(data, seq_len=64, workers=1)
        main, rest = repeat_epochs(rows, epochs=0.5, workers=1), []
        return [
            peak_bytes(lambda: mix([data], weights=[1], after=main, workers=1)),
            peak_bytes(lambda: rest.append(repeat_epochs(rows, epochs=1, after=main, workers=1))),
            peak_bytes(lambda: varprep.join([main, *rest], workers=1)),
        ]

    _, few, many = (peaks(two_sizes[count]) for count in (FEW, FEW, MANY))  # the first includes imports
    assert (np.subtract(many, few) < 4 * (MANY - FEW)).all()  # bytes: one column


@pytest.mark.parametrize(
    "stages",
    [
        [partial(pack, seq_len=64, loss_weights="example"), TWO_EPOCHS],
        [partial(pack, seq_len=64, strategy="concat"), partial(repeat_epochs, epochs=0.5)],
        [partial(sort, by="length"), partial(pack, seq_len=64)],
        [partial(pad, seq_len=4), partial(TWO_EPOCHS, buckets=[3])],
        [partial(with_itself, weights=[1, 2]), partial(split, validation=0.1), partial(truncate, max_length=4)],
    ],
)
@measured_twice_if_it_fails
def test_memory_does_not_grow_with_the_pieces(two_sizes, tmp_path, small_chunks, stages):
    def peak(count, name):
        def build():
            dataset = two_sizes[count]
            for stage in stages[:-1]:
                dataset = stage(dataset, workers=1)
            stages[-1](dataset, workers=1, layout="indexed", shard_size="2MB", output=tmp_path / name, overwrite=True)

        return peak_bytes(build)

    peak(FEW, "imports")
    # The narrowest column takes 4 bytes a piece. Python's small objects for each of these tiny chunks take about 2.
    assert peak(MANY, "many") - peak(FEW, "few") < 3 * (MANY - FEW)


@pytest.mark.parametrize("name", [name for name in STAGES if name != "tokenize"])
@measured_twice_if_it_fails
def test_memory_does_not_grow_in_any_registered_stage(two_sizes, tmp_path, small_chunks, name):
    test_set = write_jsonl(tmp_path / "test.jsonl", texts(20))
    required = {
        "filter": {"where": "length > 2"},
        "decontaminate": {"against": test_set},
        "split": {"validation": 0.1},
        "truncate": {"max_length": 4},
        "sort": {"by": "length"},
        "pack": {"seq_len": 64},
        "pad": {"seq_len": 8},
        "repeat-epochs": {"epochs": 2},
    }
    stage = partial(getattr(varprep, name.replace("-", "_")), workers=1, memory="64MB", **required.get(name, {}))

    def peak(count):
        data = pack(two_sizes[count], seq_len=64) if name == "repeat-epochs" else two_sizes[count]
        return peak_bytes(lambda: stage([data] if STAGES[name].TAKES_SEVERAL else data))

    peak(FEW)  # imports
    assert peak(MANY) - peak(FEW) < 4 * (MANY - FEW)  # bytes: one column


@measured_twice_if_it_fails
def test_memory_does_not_grow_with_shared_prefixes(small_chunks, monkeypatch):
    monkeypatch.setattr(trees, "_POOL_PIECES", 2000)
    monkeypatch.setattr(prefixes, "GATHER_TOKENS", 50_000)
    monkeypatch.setattr(example_kind, "GATHER_TOKENS", 50_000)

    def peak(count):
        ids = np.random.default_rng(0).integers(6, [8, 7, 7, 300, 300, 300], (count, 6))
        labels = np.where(np.arange(6) < 5, -100, ids)
        table = pa.table({"input_ids": list(ids), "labels": list(labels)})
        data, job = varprep.tokenize(table, tokenizer=tiny_tokenizer()), {"workers": 1, "memory": "64MB"}
        return peak_bytes(lambda: repeat_epochs(pack(data, seq_len=256, share_prefixes=True, **job), epochs=1, **job))

    peak(FEW // 2)  # imports
    # Python's small objects for each tiny chunk take up to 4 bytes an example, and any column would add 4 more.
    assert peak(5 * FEW) - peak(FEW) < 6 * 4 * FEW


def continued(data, home, **job):
    """A run of narrow rows, and all that may follow half of it."""
    job |= {"layout": "indexed", "shard_size": "300kB", "workers": 1}
    main = repeat_epochs(pack(split(data, validation=9), seq_len=4), epochs=1, output=home / "main", **job).path
    half = f"{main}@{varprep.open(main).steps // 2}"
    held = split(data, validation=20, after=half)
    rest = repeat_epochs(pack(held, seq_len=64), epochs=1.2, after=half, output=home / "rest", **job).path
    blend = mix([held], weights=[1], after=half, max_passes=9)
    repeat_epochs(pack(blend, seq_len=32), epochs=1, output=home / "blend", **job)
    varprep.join([half, rest], output=home / "joined", **job)


def test_a_history_in_files_gives_the_bytes_of_one_in_memory(tmp_path, monkeypatch):
    data = varprep.tokenize(short_examples(300, np.tile([3, 9, 30], 100)), tokenizer=tiny_tokenizer())
    continued(data, tmp_path / "out")
    whole = files_of(tmp_path / "out")
    chunked(monkeypatch, 23)
    continued(data, tmp_path / "out", overwrite=True)
    assert files_of(tmp_path / "out") == whole


def test_a_step_of_sorted_input_is_a_fair_sample_of_the_whole(tmp_path, monkeypatch):
    count = 20_000
    chunked(monkeypatch, 1000)
    monkeypatch.setattr(row_pools, "_POOL_PIECES", 1000)
    monkeypatch.setattr(row_pools, "_POOL_ROWS", 16)
    monkeypatch.setattr(repack_tasks, "TASK_PIECES", 2000)
    examples = varprep.tokenize(short_examples(count, np.repeat([2, 3, 4, 5], count // 4)), tokenizer=tiny_tokenizer())
    repeat_epochs(pack(examples, seq_len=64), epochs=2, batch_size=32, output=tmp_path / "run")
    stored = provenance(tmp_path / "run")
    step, place = stored["row"].to_numpy() // 32, stored["example"].to_numpy() / count
    assert step.max() > 60
    for number in range(step.max() + 1):
        # Kolmogorov's distance from an even spread over the input. Any stretch of half the input would be at 0.5.
        places = np.sort(place[step == number])
        assert np.abs(places - np.linspace(0, 1, len(places))).max() < 0.3
        assert len(np.unique((places * 20).astype(int))) == 20


def test_a_second_try_repacks_only_the_pools_that_the_first_left(tmp_path, monkeypatch):
    monkeypatch.setattr(row_pools, "_POOL_PIECES", 100)
    monkeypatch.setattr(row_pools, "_POOL_ROWS", 4)
    monkeypatch.setattr(repack_tasks, "TASK_PIECES", 1)
    rows = pack(varprep.tokenize(short_examples(1000), tokenizer=tiny_tokenizer()), seq_len=32)
    done, repacked, limit = [], RowPool.repacked, 7

    def counted(pool):
        if len(done) == limit:
            raise KeyboardInterrupt
        done.append(pool.number)
        return repacked(pool)

    TWO_EPOCHS(rows, output=tmp_path / "at once")
    monkeypatch.setattr(RowPool, "repacked", counted)
    with pytest.raises(KeyboardInterrupt):
        TWO_EPOCHS(rows, output=tmp_path / "resumed", workers=1)
    limit = None
    TWO_EPOCHS(rows, output=tmp_path / "resumed", workers=1)
    assert done == list(range(20))
    assert files_of(tmp_path / "resumed") == files_of(tmp_path / "at once")

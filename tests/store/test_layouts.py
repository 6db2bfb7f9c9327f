"""What holds for every layout: the same rows, the same commands, and the same bytes by any way there."""

import io
import json
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import varprep
from tests import samples
from varprep.options.job import JobOptions
from varprep.pipeline.dataset import store_of
from varprep.store.publish.output import read_only_resources

LAYOUTS = ["rendered", "indexed", "linked"]
RUN = {"epochs": 2, "batch_size": 2, "world_size": 2}


def weighted(count):
    return [chat | {"weight": 0.5 + index % 3} for index, chat in enumerate(samples.chats(count))]


def scored(count):
    ids = [samples.ids_of(record["text"]) for record in samples.texts(count)]
    return [{"input_ids": row, "top": [[token / 2, 1.5, -token] for token in row]} for row in ids]


# The records, the options of tokenize, and the stages that follow.
CASES = {
    "examples": (samples.texts, {"keep": ["level"]}, [("sort", {})]),
    "chat examples": (samples.chats, {}, [("truncate", {"max_length": 16, "overflow": "truncate-left"})]),
    "text run": (samples.texts, {}, [("split", {"validation": 9}), ("pack", {"seq_len": 24}), ("repeat_epochs", RUN)]),
    "chat run": (samples.chats, {}, [("pack", {"seq_len": 24, "target": "trl"}), ("repeat_epochs", RUN)]),
    "buckets": (samples.chats, {}, [("pad", {"seq_len": 64}), ("repeat_epochs", RUN | {"buckets": [16, 32]})]),
    "pairs": (samples.pairs, {}, [("split", {"validation": 9}), ("pad", {"seq_len": 24}), ("repeat_epochs", RUN)]),
    "withdrawn": (
        samples.chats,
        {},
        [("pad", {"seq_len": 64}), ("repeat_epochs", RUN), ("filter", {"where": "line <> 7"})],
    ),
    "packed pairs": (samples.long_answers, {}, [("pack", {"seq_len": 96, "align": 4, "source_ids": True})]),
    "kto": (
        samples.long_completions,
        {},
        [("split", {"validation": 7}), ("pad", {"seq_len": 32, "target": "trl"}), ("repeat_epochs", RUN)],
    ),
    "kto rows": (samples.unpaired, {}, [("pad", {"seq_len": 32, "target": "llama-factory"})]),
    "weighted examples": (weighted, {"weight_column": "weight"}, []),
    "weights": (weighted, {"weight_column": "weight"}, [("pack", {"seq_len": 48}), ("repeat_epochs", RUN)]),
    "each answer": (samples.chats, {"train_on": "each"}, [("split", {"validation": 9}), ("pack", {"seq_len": 48})]),
    "weights by example": (
        weighted,
        {"weight_column": "weight"},
        [("pack", {"seq_len": 48, "loss_weights": "example", "source_ids": True, "align": 8}), ("repeat_epochs", RUN)],
    ),
    "split text by example": (samples.texts, {}, [("pad", {"seq_len": 16, "loss_weights": "example"})]),
    "cut token columns": (
        scored,
        {"token_column": ["top"]},
        [("truncate", {"max_length": 9, "overflow": "truncate-left"})],
    ),
    "token columns": (scored, {"token_column": ["top"]}, [("pack", {"seq_len": 32})]),
    **{
        target: (samples.texts, {}, [("pack", {"seq_len": 32, "target": target})])
        for target in ("llama-factory", "torchtune", "easycontext", "nanotron")
    },
    "axolotl": (samples.texts, {}, [("pad", {"seq_len": 32, "target": "axolotl"})]),
}


def build(folder, records, reading, stages, **writing):
    """The result of the stages in each layout. The linked one points to `folder / "store"`."""
    source = samples.write_jsonl(folder / "records.jsonl", records)
    options = {"tokenizer": samples.tiny_tokenizer(), "layout": "indexed", **reading}
    dataset = varprep.tokenize(source, output=folder / "store", **options, **writing)
    for name, given_options in stages:
        dataset = getattr(varprep, name)(dataset, **given_options)
    return dataset, {layout: dataset.save(folder / layout, layout=layout, **writing).path for layout in LAYOUTS}


def plain(columns):
    return {name: [np.asarray(row).tolist() for row in values] for name, values in columns.items()}


def stored_bytes(folder):
    paths = (path for path in sorted(Path(folder).rglob("*")) if path.suffix in (".arrow", ".arrows", ".checksums"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    make, reading, stages = CASES[request.param]
    return build(tmp_path_factory.mktemp("case"), make(121), reading, stages, shard_size=2000)


def test_every_layout_gives_the_rows_that_pyarrow_finds_in_the_rendered_one(case):
    unsaved, folders = case
    for split in samples.manifest(folders["rendered"])["splits"]:
        stored = samples.table(folders["rendered"], split)
        expected = {name: stored[name].to_pylist() for name in stored.column_names if stored[name].type != pa.null()}
        for dataset in (unsaved, *folders.values()):
            reader = pickle.loads(pickle.dumps(varprep.open(dataset, split)))
            assert plain(reader[:]) == expected
            assert plain(reader[::-3]) == {name: rows[::-3] for name, rows in expected.items()}
            for index, row in [*enumerate(reader), (-1, reader[-1])]:
                assert plain({name: [value] for name, value in row.items()}) == {
                    name: [rows[index]] for name, rows in expected.items()
                }


def test_every_store_gives_the_plan_and_the_tokens_of_any_rows(case, tmp_path, monkeypatch):
    unsaved, folders = case
    with (tmp_path / "pipe").open("wb") as stream, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", io.TextIOWrapper(stream))
        unsaved.save("-", layout="indexed")
    provenance = sorted(Path(folders["rendered"]).glob(".provenance/train/*"))
    entries = pa.concat_tables(pa.ipc.open_stream(path).read_all() for path in provenance).to_pylist()
    entries, count = [entry for entry in entries if entry["length"]], len(unsaved)
    span, chosen, tokens = range(3, count - 2), np.array([0, 1, 6, count // 2, count - 1]), []
    for dataset in (unsaved, tmp_path / "pipe", *folders.values(), f"file://{folders['rendered']}"):
        with read_only_resources(JobOptions()) as resources:
            store = store_of(dataset, resources)
            parts = list(store.plan("train", span, ["hash"]))
            found = [pair for part in parts for pair in zip(part.entry_rows, part.pieces.hash, strict=True)]
            assert found == [(entry["row"], entry["hash"]) for entry in entries if entry["row"] in span]
            numbers, batches = zip(*store.tokens("train", chosen), strict=True)
            assert np.concatenate(numbers).tolist() == chosen.tolist()
            lengths = np.concatenate([batch.pieces.length for batch in batches]).tolist()
            assert lengths == [entry["length"] for entry in entries if entry["row"] in chosen]
            tokens.append(np.concatenate([batch.ids for batch in batches]).tolist())
    assert all(each == tokens[0] for each in tokens)
    assert plain(varprep.open(tmp_path / "pipe")[:]) == plain(varprep.open(folders["rendered"])[:])


def test_every_layout_gives_the_same_micro_batches(case):
    unsaved, folders = case
    rank = 1 if varprep.open(unsaved).steps else 0
    expected = list(map(plain, varprep.open(folders["rendered"]).batches(rank, 1)))
    assert expected
    for dataset in (unsaved, *map(varprep.open, folders.values())):
        assert list(map(plain, dataset.batches(rank, 1))) == expected


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_verifies_against_its_source(case, layout):
    result = varprep.verify(case[1][layout], source="all", workers=1)
    assert result["ok"], result["problems"]


def test_every_layout_is_shown_and_counted_alike(case):
    shown = [varprep.show(folder) for folder in case[1].values()]
    assert shown[0] == shown[1] == shown[2]
    counted = [varprep.stats(folder)["splits"]["train"] for folder in case[1].values()]
    for key in ("rows", "tokens", "trained_tokens", "padding", "ledger"):
        assert counted[0][key] == counted[1][key] == counted[2][key]


@pytest.mark.parametrize(
    ("source", "layout"),
    [("indexed", "rendered"), ("linked", "rendered"), ("rendered", "indexed"), ("linked", "indexed"), ("linked",) * 2],
)
def test_converting_gives_the_bytes_of_writing_directly(case, source, layout, tmp_path):
    converted = varprep.convert(case[1][source], layout=layout, output=tmp_path / "out", shard_size=2000)
    assert stored_bytes(converted) == stored_bytes(case[1][layout])


@settings(max_examples=25)
@given(st.sampled_from(["texts", "chats", "pairs"]), st.integers(0, 99), st.integers(10, 40), st.data())
def test_any_pipeline_gives_the_same_rows_in_every_layout(kind, seed, width, data):
    rules = st.sampled_from(["truncate", "truncate-left"] if kind == "texts" else ["truncate-prompt", "truncate-left"])
    stages = [
        ("truncate", {"max_length": width + data.draw(st.integers(0, 9)), "overflow": data.draw(rules)}),
        ("pad" if kind == "pairs" else "pack", {"seq_len": width - 2 * (kind == "texts")}),
        ("repeat_epochs", {"epochs": data.draw(st.sampled_from([0.5, 1, 2.5])), "batch_size": 2, "seed": seed}),
    ]
    with tempfile.TemporaryDirectory() as folder:
        records = getattr(samples, kind)(40, seed=seed)
        folders = build(Path(folder), records, {}, stages, shard_size=data.draw(st.integers(300, 9000)), workers=1)[1]
        rendered, indexed, linked = (plain(varprep.open(path)[:]) for path in folders.values())
    assert rendered == indexed == linked


def test_each_token_is_stored_once_however_often_it_is_trained(tmp_path):
    records = samples.texts(50)
    examples = varprep.tokenize(records, tokenizer=samples.tiny_tokenizer())
    rows = varprep.pack(varprep.mix([examples], weights=[1], tokens=4000), seq_len=16, strategy="concat")
    run = varprep.repeat_epochs(rows, epochs=3, batch_size=1, layout="indexed", output=tmp_path / "run")
    (path,) = Path(run).glob("tokens/*.arrows")
    stored = pa.ipc.open_stream(path).read_all()
    assert stored.schema == pa.schema({"ids": pa.uint16()})
    assert stored["ids"].to_pylist() == [token for record in records for token in samples.ids_of(record["text"])]


@pytest.mark.parametrize("layout", ["indexed", "linked"])
def test_a_run_of_under_one_epoch_can_be_planned_again(tmp_path, layout, shell):
    rows, _ = build(tmp_path, samples.texts(90), {}, [("pack", {"seq_len": 32})])
    varprep.repeat_epochs(rows, epochs=0.3, batch_size=2, layout=layout, output=tmp_path / "short")
    assert varprep.verify(tmp_path / "short")["ok"]
    direct = varprep.repeat_epochs(rows, **RUN, output=tmp_path / "direct")
    assert stored_bytes(varprep.repeat_epochs(tmp_path / "short", **RUN, output=tmp_path / "a")) == stored_bytes(direct)
    shell(
        f"varprep repeat-epochs short --epochs 0.2 --batch-size 1 --layout {layout}"
        " | varprep repeat-epochs --epochs 2 --batch-size 2 --world-size 2 -o b"
    )
    assert stored_bytes(tmp_path / "b") == stored_bytes(direct)


def test_a_pipe_links_to_the_stores_that_it_began_with(tmp_path, shell):
    for name, records in ("web", samples.texts(60)), ("chat", samples.chats(60)):
        varprep.tokenize(records, tokenizer=samples.tiny_tokenizer(), layout="indexed", output=tmp_path / "all" / name)
    shell("cd all; varprep mix web chat --layout linked -o blend")
    pipeline = "cd all; varprep pack blend --seq-len 64 | varprep repeat-epochs --epochs 2 --batch-size 2"
    assert "its tokens stay in ../chat, ../web" in shell(f"{pipeline} --layout linked -o run").stderr
    shell(f"{pipeline} -o ../rendered; rm -r blend; cd ..; mv all moved")
    assert not (tmp_path / "moved/run/tokens").exists()
    assert plain(varprep.open(tmp_path / "moved/run")[:]) == plain(varprep.open(tmp_path / "rendered")[:])


def test_a_recipe_takes_a_layout_and_is_built_again_for_another(tmp_path, shell):
    samples.write_jsonl(tmp_path / "a.jsonl", samples.texts(40))
    recipe = {
        "tokenizer": samples.tiny_tokenizer(),
        "inputs": ["a.jsonl"],
        "stages": [{"pack": {"seq-len": 32}}],
        "output": "out",
    }
    (tmp_path / "r.yaml").write_text(json.dumps(recipe | {"layout": "indexed"}))
    shell("varprep run r.yaml")
    assert samples.manifest(tmp_path / "out")["layout"] == "indexed"
    assert "up to date" in shell("varprep run r.yaml").stderr
    assert "other inputs or options" in shell("varprep run r.yaml --layout rendered", status=1).stderr
    assert "Use `layout: indexed`" in shell("varprep run r.yaml --layout linked", status=2).stderr


@pytest.fixture
def linked(tmp_path):
    return Path(build(tmp_path, samples.chats(400), {}, CASES["chat run"][2])[1]["linked"])


def test_linking_needs_an_indexed_input(linked):
    with pytest.raises(varprep.UsageError, match="--layout indexed first"):
        varprep.convert(linked.parent / "rendered", layout="linked", output=linked.parent / "out")
    with pytest.raises(varprep.UsageError, match="holds an input"):
        varprep.convert(linked, layout="indexed", output=linked.parent / "store", overwrite=True)


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    with path.open("r+b") as stream:
        stream.write(data)


def replace_store(store):
    records = samples.chats(400, seed=1)
    varprep.tokenize(records, tokenizer=samples.tiny_tokenizer(), layout="indexed", output=store, overwrite=True)


def token_file(store):
    return next(store.glob("tokens/*.arrows"))


DAMAGE = {
    "an id": (lambda store: flip(token_file(store), 5000), "does not match its checksum"),
    "the mask": (lambda store: flip(token_file(store), -100), "does not match its checksum"),
    "a checksum": (lambda store: flip(next(store.glob("tokens/*.checksums")), 9), "does not match its checksum"),
    "cut": (lambda store: token_file(store).write_bytes(b"x" * 99), "has 99 bytes"),
    "no file": (lambda store: token_file(store).unlink(), "is missing"),
    "no store": (shutil.rmtree, "which is missing"),
    "replaced": (replace_store, "now holds other tokens"),
}


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_store_gives_an_error_that_names_it(linked, damage, is_large, monkeypatch):
    if is_large:  # too large to be read whole, so blocks are checked as they are read
        monkeypatch.setattr("varprep.store.shared_files._CHECKED_AT_ONCE", 0)
        monkeypatch.setattr("varprep.base.machine.memory", lambda: 1000)
    harm, message = DAMAGE[damage]
    harm(linked.parent / "store")
    with pytest.raises(varprep.VarprepError, match=f"store.*{message}"):
        list(varprep.open(linked))
    with pytest.raises(varprep.VarprepError, match=f"store.*{message}"):
        varprep.convert(linked, output=linked.parent / "out", memory="1GB")
    result = varprep.verify(linked)
    assert not result["ok"] and message in str(result["problems"])


def test_a_write_into_an_open_store_is_noticed(linked):
    reader = varprep.open(linked)
    reader[:]
    flip(token_file(linked.parent / "store"), 5000)
    with pytest.raises(varprep.VarprepError, match="does not match its checksum"):
        reader[:]


@pytest.mark.parametrize(("column", "value"), [("start", 10**6), ("token_file", 1), ("token_file", -1)])
def test_a_plan_that_points_outside_its_tokens_is_refused(linked, column, value):
    import xxhash

    (path,), manifest = linked.glob("plan/*.arrows"), samples.manifest(linked)
    plan = pa.ipc.open_stream(path.read_bytes()).read_all()
    values = pa.array([value, *plan[column].to_pylist()[1:]], plan[column].type)
    with pa.ipc.new_stream(path, plan.schema) as writer:
        writer.write_table(plan.set_column(plan.column_names.index(column), column, values))
    entry = {"size": path.stat().st_size, "checksum": xxhash.xxh3_128_hexdigest(path.read_bytes())}
    manifest["splits"]["train"]["shards"][0]["data"] |= entry
    (linked / "varprep.json").write_text(json.dumps(manifest))
    with pytest.raises(varprep.VarprepError, match="points outside its token files"):
        varprep.open(linked)[0]
    assert "points outside" in str(varprep.verify(linked)["problems"])


def test_token_files_in_another_order_are_refused(tmp_path):
    folder = Path(build(tmp_path, samples.texts(200), {}, [], shard_size=2000)[1]["indexed"])
    manifest = samples.manifest(folder)
    manifest["token_files"].reverse()
    (folder / "varprep.json").write_text(json.dumps(manifest))
    with pytest.raises(varprep.VarprepError, match="made for other token files"):
        varprep.open(folder)[0]


def test_datasets_opens_neither_layout_but_is_given_their_rows(linked, tmp_path):
    import datasets

    for folder in linked, linked.parent / "indexed", linked.parent / "store":
        with pytest.raises(FileNotFoundError, match="use-varprep"):
            datasets.load_dataset(str(folder), cache_dir=tmp_path / "cache")
        with pytest.raises(FileNotFoundError):
            datasets.load_from_disk(folder)
        assert "varprep convert" in (folder / "README.md").read_text()
    expected = datasets.load_from_disk(linked.parent / "rendered")["train"][:]
    for layout in LAYOUTS:
        dataset = varprep.convert(linked, layout=layout, output=tmp_path / f"as-{layout}")
        assert dataset.to_datasets()[:] == expected


def test_an_unsaved_dataset_reads_like_a_table():
    records = samples.texts(20)
    examples = varprep.tokenize(records, tokenizer=samples.tiny_tokenizer())
    assert len(examples) == 20 and examples[3]["input_ids"].tolist() == samples.ids_of(records[3]["text"])
    assert examples.to_datasets()[3]["input_ids"] == samples.ids_of(records[3]["text"])
    assert "not saved (train: 20 examples" in repr(examples)
    assert "rows of 64 tokens" in repr(varprep.pack(examples, seq_len=64))


@pytest.mark.parametrize("layout", ["indexed", "linked"])
def test_the_documented_format_is_enough_to_read_it_with_pyarrow(tmp_path, layout):
    stages = [("truncate", {"max_length": 20, "overflow": "truncate-prompt"})]
    folders = build(tmp_path, samples.pairs(50), {}, stages, shard_size=500)[1]
    (code,) = (code for _, code in samples.snippets("docs/format.md") if "token_files" in code)
    found = {}
    exec(code.replace('"indexed"', repr(folders[layout])), found)
    expected = [
        [*row["prompt_ids"], *row["chosen_ids"], *row["rejected_ids"]] for row in varprep.open(folders["rendered"])
    ]
    assert list(found["rows"].values()) == expected

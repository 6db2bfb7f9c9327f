import json
from pathlib import Path

import pytest

import varprep
from tests.memory import measured_twice_if_it_fails, peak_bytes
from tests.samples import manifest, texts, tiny_tokenizer, write_jsonl
from varprep.recipes import estimate, sampling

LAYOUTS = ["rendered", "indexed", "linked"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Two sources, as files and as sorted datasets of many shards in each layout."""
    folder = tmp_path_factory.mktemp("inputs")
    for name, count in {"web": 6000, "code": 1500}.items():
        write_jsonl(folder / f"{name}.jsonl", texts(count, seed=count))
        examples = varprep.sort(varprep.tokenize(folder / f"{name}.jsonl", tokenizer=tiny_tokenizer(), workers=1))
        for layout in LAYOUTS:
            given = folder / f"{name}-indexed" if layout == "linked" else examples
            varprep.convert(given, output=folder / f"{name}-{layout}", layout=layout, shard_size="60KB", workers=1)
    return folder


@pytest.fixture(autouse=True)
def small_samples(monkeypatch, tmp_path):
    monkeypatch.setenv("VARPREP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sampling, "SAMPLE_TOKENS", 20_000)
    monkeypatch.setattr(estimate, "MOST_EXAMPLES", 2000)


def recipe(folder, inputs, stages, **more):
    values = {"inputs": inputs, "stages": stages, "output": str(folder / "out"), "workers": 1, **more}
    (folder / "recipe.yaml").write_text(json.dumps(values))
    return folder / "recipe.yaml"


def blend(folder, inputs, kind, mix, run, **more):
    entries = [
        {"name": name, "weight": weight}
        | ({"dataset": str(inputs / f"{name}-{kind}")} if kind in LAYOUTS else {"path": str(inputs / f"{name}.jsonl")})
        for name, weight in (("web", 2), ("code", 1))
    ]
    stages = [{"mix": mix}, {"pack": {"seq-len": 128, "strategy": "best"}}, {"repeat-epochs": run | {"batch-size": 4}}]
    return recipe(folder, entries, stages, **more, **({} if kind in LAYOUTS else {"tokenizer": str(tiny_tokenizer())}))


def assert_close(path):
    figures, out = varprep.run(path, dry_run=True), varprep.run(path)
    real = manifest(out)
    assert not figures["exact"]
    for key in ("tokens", "rows"):
        assert figures[key] == pytest.approx(real["splits"]["train"][key], rel=0.03)
    assert figures["steps"] == pytest.approx(real["run"]["steps"], rel=0.03)
    passes = {Path(source["name"]).name: source["passes"] for source in figures["sources"]}
    assert passes == pytest.approx({source["name"]: source["epochs"] for source in real["sources"]}, rel=0.05)
    # The plan of a small dataset, with its small numbers, compresses up to three times as well as that of a large one.
    least, most = (0.85, 1.15) if real["layout"] == "rendered" else (1, 3)
    assert least < figures["bytes"] / sum(file.stat().st_size for file in Path(out).rglob("*.*")) < most


@pytest.mark.parametrize(
    ("layout", "mix", "run"),
    [
        ("rendered", {}, {"epochs": 1.5}),
        ("indexed", {"tokens": "200K", "by": "examples"}, {"steps": 900}),
        ("indexed", {"tokens": "2M"}, {"epochs": 1}),
        ("linked", {"tokens": "1M"}, {"tokens": "600K"}),
    ],
)
def test_a_sample_of_stored_datasets_foretells_the_run(inputs, tmp_path, layout, mix, run):
    assert_close(blend(tmp_path, inputs, layout, mix, run, layout=layout))


@pytest.mark.parametrize("stages", [[], [{"repeat-epochs": {"epochs": 3, "batch-size": 2}}]])
def test_a_stored_run_is_sampled_too(inputs, tmp_path, stages):
    rows = varprep.pack(inputs / "web-indexed", seq_len=128)
    varprep.repeat_epochs(rows, epochs=2, output=tmp_path / "run", layout="linked", workers=1)
    assert_close(recipe(tmp_path, [{"dataset": str(tmp_path / "run")}], stages))


@pytest.mark.parametrize(
    ("kind", "where"), [("files", "blend"), ("rendered", "tokens"), ("indexed", "steps"), ("linked", "epochs")]
)
@measured_twice_if_it_fails
def test_a_trillion_tokens_take_no_more_memory_than_a_billion(inputs, tmp_path, kind, where):
    def dry_run(tokens):
        lengths = {"tokens": tokens, "steps": tokens // 512, "epochs": tokens // 10**6}
        mix, run = (
            ({"tokens": tokens}, {"epochs": 1}) if where == "blend" else ({"tokens": "1M"}, {where: lengths[where]})
        )
        figures = varprep.run(blend(tmp_path, inputs, kind, mix, run), dry_run=True)
        assert figures["tokens"] == pytest.approx(tokens, rel=0.02)
        web, code = (manifest(inputs / f"{name}-indexed")["splits"]["train"]["tokens"] for name in ("web", "code"))
        assert [s["passes"] for s in figures["sources"]] == pytest.approx([tokens / 1.5 / web, tokens / 3 / code], 0.02)

    billion = peak_bytes(lambda: dry_run(10**9))
    assert peak_bytes(lambda: dry_run(10**12)) < 1.05 * billion


def test_all_the_parts_of_a_dataset_are_sampled(tmp_path):
    for part, length in enumerate((3, 40, 9)):
        write_jsonl(tmp_path / f"{part}.jsonl", [{"input_ids": [5] * length}] * (1500 if length == 40 else 3000))
    for part in range(3):
        files, output = tmp_path / "*.jsonl", tmp_path / f"parts/{part}"
        varprep.tokenize(files, tokenizer=tiny_tokenizer(), part=f"{part}/3", layout="indexed", output=output)
    stages = [{"pad": {"seq-len": 64}}, {"repeat-epochs": {"epochs": 1}}]
    assert_close(recipe(tmp_path, [{"dataset": str(tmp_path / "parts/*")}], stages))


def phased(folder, inputs, tokens, **more):
    entries = [{"name": name, "dataset": str(inputs / f"{name}-indexed")} for name in ("web", "code")]
    phases = [
        {"name": "main", "weights": {"web": 1}, "seq-len": 128, "tokens": tokens * 3 // 4, "batch-size": 4},
        {"name": "anneal", "weights": {"web": 1, "code": 1}, "seq-len": 256, "steps": tokens // 1024},
    ]
    return recipe(folder, entries, [], phases=phases, **more)


def test_the_phases_of_an_indexed_run_share_their_tokens(inputs, tmp_path):
    assert_close(phased(tmp_path, inputs, 500_000, layout="indexed"))


@measured_twice_if_it_fails
def test_phases_of_a_trillion_tokens_take_no_more_memory_than_those_of_a_billion(inputs, tmp_path):
    def dry_run(tokens):
        assert varprep.run(phased(tmp_path, inputs, tokens), dry_run=True)["tokens"] == pytest.approx(tokens, 0.02)

    billion = peak_bytes(lambda: dry_run(10**9))
    assert peak_bytes(lambda: dry_run(10**12)) < 1.05 * billion


@pytest.mark.parametrize(
    ("mix", "run", "cause"),
    [({"tokens": "1B", "max-passes": 4}, {"epochs": 1}, "max-passes is 4"), ({}, {"epochs": 1e5}, "10,000 epochs")],
)
def test_it_warns_of_what_the_run_would_refuse(inputs, tmp_path, caplog, mix, run, cause):
    varprep.run(blend(tmp_path, inputs, "linked", mix, run), dry_run=True)
    assert "will be refused" in caplog.text and cause in caplog.text


def test_the_text_gives_each_sources_passes(inputs, tmp_path, shell):
    path = blend(tmp_path, inputs, "linked", {}, {"epochs": 1})
    assert "web: 1 pass\n" in shell(f"varprep run {path} --dry-run").stdout

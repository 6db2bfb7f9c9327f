import json
from pathlib import Path

import pytest

import varprep
from tests.samples import ids_of, manifest, provenance, shard_bytes, table, tiny_tokenizer, write_jsonl

SAMPLES = Path(__file__).parents[2] / "sample_configs"
SOURCE = """import pathlib
pathlib.Path(__file__).with_name("ran").touch()

def words(record):
    print("seen")
    texts = record.pop("lines")
    return [{"text": text} for text in texts] if texts else None
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "shape.py").write_text(SOURCE)
    write_jsonl(tmp_path / "in.jsonl", [{"lines": lines} for lines in (["w1", "w2"], [], ["w3"], [""])])
    return tmp_path


def test_a_map_keeps_lines_and_is_counted_and_cannot_write_into_the_pipe(project, shell):
    shell(f"varprep tokenize in.jsonl --map shape.py:words --tokenizer {tiny_tokenizer()} | varprep sort -o out")
    assert sorted(provenance(project / "out")["line"].to_pylist()) == [1, 1, 3]
    ledger = manifest(project / "out")["splits"]["train"]["ledger"]
    assert (ledger["records"], ledger["extra_examples"]) == (4, 1)
    assert ledger["skipped"] == {"empty": 1, "left out by --map": 1}
    shell("varprep verify out --max-dropped 0")


def test_only_a_user_who_names_the_map_has_it_run(project, shell):
    shell(f"varprep tokenize in.jsonl --map {project}/shape.py:words --tokenizer {tiny_tokenizer()} -o out")
    assert str(project) not in (project / "out/varprep.json").read_text()
    (project / "ran").unlink()
    shell("varprep stats out && varprep show out && varprep verify out")
    done = shell("varprep verify out --source all", status=2)
    assert "name it with --map" in done.stdout + done.stderr and not (project / "ran").exists()
    shell("varprep verify out --source all --map shape.py:words")
    (project / "shape.py").write_text(SOURCE.replace('"text": text', '"text": "w9"'))
    shell("varprep verify out --source all --map shape.py:words", status=1)


def test_an_exception_names_the_records_line_and_the_functions(project):
    source = write_jsonl(project / "in.jsonl", [{"lines": ["w1"]}, {"other": 1}, {"lines": ["w2", 5]}])
    options = {"tokenizer": tiny_tokenizer(), "map": f"{project}/shape.py:words"}
    with pytest.raises(varprep.VarprepError, match=r"in\.jsonl line 2: shape\.py line 6 raised KeyError: 'lines'"):
        varprep.tokenize(source, **options)
    out = varprep.tokenize(source, on_bad_record="skip", output=project / "out", **options)
    assert table(out)["input_ids"].to_pylist() == [ids_of("w1")]
    assert manifest(out)["splits"]["train"]["ledger"]["skipped"] == {"--map failed": 1, "wrong type": 1}


@pytest.mark.parametrize(
    ("source", "name", "cause"),
    [
        ("", "other.py:f", "No such file"),
        ("", "shape.py", "FILE.py:FUNCTION"),
        ("f = 1", "shape.py:f", "has no function 'f'"),
        ("\ndef f(:", "shape.py:f", "line 2 raised SyntaxError"),
        ("def f(record): return 'text'", "shape.py:f", "a value of the type str"),
        ("def f(record): pass", "shape.py:f", "left out every record"),
        ("def f(record): raise SystemExit(3)", "shape.py:f", "line 1 raised SystemExit"),
    ],
)
def test_a_map_that_cannot_work_says_why(project, source, name, cause):
    (project / "shape.py").write_text(source)
    with pytest.raises(varprep.VarprepError, match=cause):
        varprep.tokenize(project / "in.jsonl", tokenizer=tiny_tokenizer(), map=f"{project}/{name}")


def test_a_function_runs_in_the_workers_and_may_leave_out_the_first_blocks(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"n": number, "pad": "x" * 300} for number in range(9000)])

    def late(record):
        return {"text": f"w{record['n'] % 300}"} if record["n"] >= 8000 else None

    out = varprep.tokenize(source, tokenizer=tiny_tokenizer(), map=late, workers=2, output=tmp_path / "out")
    assert provenance(out)["line"].to_pylist() == list(range(8001, 9001))
    assert varprep.verify(out, source="all", map=late)["ok"] and not varprep.verify(out, source="all")["ok"]


def test_parts_join_only_if_they_had_the_same_map(project):
    sources = [project / "in.jsonl", write_jsonl(project / "more.jsonl", [{"lines": ["w4", "w5"]}] * 3)]
    options = {"tokenizer": tiny_tokenizer(), "map": f"{project}/shape.py:words", "overwrite": True}
    parts = [varprep.tokenize(sources, part=(n, 2), output=project / f"part{n}", **options) for n in range(2)]
    varprep.join(parts, output=project / "joined")
    varprep.tokenize(sources, output=project / "whole", **options)
    assert shard_bytes(project / "joined") == shard_bytes(project / "whole")
    (project / "shape.py").write_text(SOURCE + "\n")
    with pytest.raises(varprep.VarprepError):
        varprep.join([parts[0], varprep.tokenize(sources, part=(1, 2), output=project / "other", **options)])


def test_a_recipe_finds_its_map_and_notices_a_change_to_it(project, shell):
    recipe = {"inputs": "in.jsonl", "tokenizer": tiny_tokenizer(), "map": "shape.py:words", "output": "out"}
    (project / "recipe.yaml").write_text(json.dumps(recipe))
    run = f"cd / && varprep run {project}/recipe.yaml"
    shell(run)
    (project / "ran").unlink()
    assert "up to date" in shell(run).stderr and not (project / "ran").exists()
    (project / "shape.py").write_text(SOURCE.replace('"text": text', '"text": "w9"'))
    shell(f"{run} --overwrite")
    assert table(project / "out")["input_ids"].to_pylist() == [ids_of("w9")] * 4


def node(role, text, *replies, **more):
    return {"role": role, "text": text, "replies": list(replies), **more}


def test_the_samples_read_oasst_trees_and_helpsteer3(tmp_path):
    def ids(records, name=None):
        out = varprep.tokenize(records, tokenizer=tiny_tokenizer(), map=name and f"{SAMPLES}/{name}")
        return table(varprep.convert(out, output=tmp_path / "out", overwrite=True)).to_pylist()

    answers = [node("assistant", "w2", rank=1), node("assistant", "w3", node("prompter", "w5"), rank=0)]
    trees = [{"prompt": node("prompter", "w1", node("assistant", "w4", rank=0, deleted=True), *answers)}]
    asked = [{"role": "user", "content": "w1"}]
    pair = ids([{"prompt": asked, "chosen": "w3", "rejected": "w2"}])
    assert ids(trees, "oasst.py:best_path") == ids([{"messages": [*asked, {"role": "assistant", "content": "w3"}]}])
    assert ids(trees, "oasst.py:best_and_worst") == pair
    judged = [{"context": asked, "response1": "w2", "response2": "w3", "overall_preference": n} for n in (2, 0)]
    assert ids(judged, "helpsteer3.py:pair") == pair

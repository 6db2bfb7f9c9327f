import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import varprep
from tests.samples import TEMPLATE, chats, manifest, shard_bytes, table, texts, tiny_tokenizer, write_jsonl
from varprep.options.run import RunOptions
from varprep.recipes import composing as recipes_build
from varprep.recipes import estimate, recipe, sampling
from varprep.stages.tokenize.blocks import BlockEncoder

RECIPE = """\
inputs: data/*.jsonl
tokenizer: tokenizer
chat-template: template.jinja
stages:
  - split: {validation: 5}
  - pack:
      seq-len: 64
  - repeat-epochs: {epochs: 2, batch_size: 2}
output: out
overwrite: true
workers: 1
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder with a recipe and its files, which is not the current one."""
    monkeypatch.setenv("VARPREP_CACHE", str(tmp_path / "cache"))
    folder = tmp_path / "project"
    (folder / "data").mkdir(parents=True)
    write_jsonl(folder / "data/a.jsonl", chats(60))
    write_jsonl(folder / "data/b.jsonl", chats(60, seed=1))
    shutil.copytree(tiny_tokenizer(), folder / "tokenizer")
    (folder / "template.jinja").write_text(TEMPLATE)
    (folder / "recipe.yaml").write_text(RECIPE)
    return folder


@pytest.fixture
def run(project, monkeypatch, caplog):
    """Runs the recipe. Gives the number of blocks that were tokenized, or None if it was up to date."""
    encoded, encode = [], BlockEncoder._encode
    monkeypatch.setattr(BlockEncoder, "_encode", lambda *arguments: encoded.append(1) or encode(*arguments))

    def run(**options):
        encoded.clear()
        caplog.clear()
        with caplog.at_level(logging.INFO, "varprep"):
            varprep.run(project / "recipe.yaml", **options)
        return None if "up to date" in caplog.text else len(encoded)

    return run


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def test_a_recipe_gives_the_bytes_of_its_pipeline(project, shell):
    shell(
        "varprep run project/recipe.yaml && cd project && varprep tokenize data/*.jsonl --tokenizer tokenizer"
        " | varprep split --validation 5 | varprep pack --seq-len 64"
        " | varprep repeat-epochs --epochs 2 --batch-size 2 -o piped"
    )
    assert shard_bytes(project / "out") == shard_bytes(project / "piped")


def test_weighted_inputs_give_the_bytes_of_mix(project, run):
    write_jsonl(project / "text.jsonl", texts(50))
    held = varprep.tokenize(project / "data/b.jsonl", tokenizer=tiny_tokenizer(), output=project / "held")
    (project / "recipe.yaml").write_text(
        "tokenizer: tokenizer\noutput: out\nstages: [mix: {by: examples, seed: 3}, pad: {max-length: 64}]\ninputs:\n"
        "- {path: text.jsonl, weight: 2, stages: [sort]}\n"
        "- {path: [data/a.jsonl], weight: 1, train-on: last}\n"
        "- {dataset: held, weight: 1}\n"
    )
    run()
    text = varprep.sort(varprep.tokenize(project / "text.jsonl", tokenizer=tiny_tokenizer()))
    last = varprep.tokenize(project / "data/a.jsonl", tokenizer=tiny_tokenizer(), train_on="last")
    blend = varprep.mix([text, last, held], weights=[2, 1, 1], by="examples", seed=3)
    assert shard_bytes(project / "out") == shard_bytes(varprep.pad(blend, seq_len=64, output=project / "by-hand"))


def test_an_unchanged_recipe_does_no_work_even_when_touched_or_moved(project, run, shell):
    assert run() == 2
    stamps = [path.stat().st_mtime_ns for path in (project / "out").rglob("*")]
    (project / "data/a.jsonl").touch()
    assert run(workers=2) is None
    assert stamps == [path.stat().st_mtime_ns for path in (project / "out").rglob("*")]
    project.rename(project.with_name("moved"))
    done = shell(f"{sys.executable} -X importtime -m varprep run moved/recipe.yaml")
    assert "moved/out is up to date" in done.stderr
    assert "numpy" not in done.stderr


@pytest.mark.parametrize("override", ["pack.seq-len=48", "stages.2.epochs=3", "steps=7", "shard-size=9kB"])
def test_a_later_change_reuses_the_tokenized_examples(project, run, override):
    run()
    before = shard_bytes(project / "out")
    assert run(set=[override]) == 0
    assert run(set=[override], no_cache=True, output=project / "fresh") == 2
    assert before != shard_bytes(project / "out") == shard_bytes(project / "fresh")


@pytest.mark.parametrize(
    ("file", "old", "new", "blocks"),
    [
        ("data/a.jsonl", "w1", "w2", 1),
        ("tokenizer/tokenizer.json", '"w0": 6, "w1": 7', '"w0": 7, "w1": 6', 2),
        ("template.jinja", "<s>", "<s><s>", 2),
        ("recipe.yaml", "workers: 1", "workers: 1\ntrain-on: last", 2),
        ("recipe.yaml", "workers: 1", "workers: 1\nlimit: 100", 1),
    ],
)
def test_no_change_is_served_a_stale_result(project, run, file, old, new, blocks):
    run()
    before = shard_bytes(project / "out")
    subprocess.run(["cp", "-p", project / file, project / "times"], check=True)
    edit(project / file, old, new)
    subprocess.run(["touch", "-r", project / "times", project / file], check=True)
    assert run() == blocks
    run(no_cache=True, output=project / "fresh")
    assert before != shard_bytes(project / "out") == shard_bytes(project / "fresh")


def test_damage_to_the_output_or_the_cache_is_mended(project, run, tmp_path):
    run()
    before = shard_bytes(project / "out")
    for path in (next((project / "out/train").glob("*.arrow")), next((tmp_path / "cache").rglob("*.ids"))):
        path.write_bytes(path.read_bytes()[::-1])
    assert run() == 1
    assert shard_bytes(project / "out") == before


@pytest.mark.parametrize("flag", ["overwrite", "no_cache"])
def test_a_flag_that_asks_to_build_again_finds_damage_that_left_no_trace(project, run, flag):
    run()
    before, path = shard_bytes(project / "out"), next((project / "out/train").glob("*.arrow"))
    assert run(**{flag: True}) is None
    path.write_bytes(path.read_bytes()[::-1])
    os.utime(path, (0, 0))
    assert run(**{flag: True}) is not None
    assert shard_bytes(project / "out") == before


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"x": "w1", "y": "w2"}], "^second: can't tell what to tokenize"),
        ([*chats(3), {"messages": 5}], r"^second: .*other\.jsonl line 4: "),
    ],
)
def test_a_bad_later_input_is_named_before_anything_is_tokenized(project, run, tmp_path, records, message):
    write_jsonl(project / "other.jsonl", records)
    edit(project / "recipe.yaml", "data/*.jsonl", "[{path: data}, {name: second, path: other.jsonl}]")
    with pytest.raises(varprep.VarprepError, match=message):
        run()
    assert not list((tmp_path / "cache").rglob("*.ids"))


def test_a_warning_names_its_input(project, run, caplog):
    blank = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": ""}]
    write_jsonl(project / "other.jsonl", [{"messages": [*chat["messages"], *blank]} for chat in chats(3)])
    edit(project / "recipe.yaml", "data/*.jsonl", "[{path: data}, {name: second, path: other.jsonl}]")
    run()
    assert any(line.startswith("second: blank answers in 3 records") for line in caplog.messages)


def test_an_outdated_output_is_replaced_only_when_asked(project, run):
    edit(project / "recipe.yaml", "overwrite: true\n", "")
    run()
    with pytest.raises(varprep.VarprepError, match=r"other inputs or options.*--overwrite"):
        run(set={"epochs": 3})
    run(set={"epochs": 3}, overwrite=True)
    assert manifest(project / "out")["run"]["epochs"] == 3


def test_the_cache_is_shown_and_cleared_and_nothing_beside_it(run, shell, tmp_path):
    run()
    (tmp_path / "cache/mine.txt").touch()
    assert f"{tmp_path}/cache: 2 tokenized blocks" in shell("varprep cache").stdout
    shell("varprep cache --clear")
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["mine.txt"]
    assert run(set=["epochs=3"]) == 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seq-len", "seq-lem", "line 7: pack has no key seq-lem. Did you mean seq-len?"),
        ("- pack", "- pakc", "line 6: pakc is not a stage that can stand here. Did you mean pack?"),
        ("tokenizer:", "tokeniser:", "line 2: a recipe has no key tokeniser. Did you mean tokenizer?"),
        ("workers: 1", "seq-len: 1", "line 11: a recipe has no key seq-len. It is an option of"),
        ("64", "lots", "line 7: seq-len takes a whole number"),
        ("workers: 1", "output: other", "line 11: output is given twice"),
        ("epochs: 2, ", "", "line 8: give the run's length"),
        ("      seq-len", "    seq-len", "line 6: a stage is one name with its options indented"),
        ("{validation: 5}", "{validation: 5", "not valid YAML"),
        ("split: {validation: 5}", "repeat-epochs: {epochs: 1}", "line 5: repeat-epochs takes rows. Put it after"),
        ("repeat-epochs: {epochs: 2, batch_size: 2}", "sort", "line 8: sort takes examples. Put it before"),
        ("split: {validation: 5}", "sort: {by: lenght}", "line 5: no column lenght is kept"),
        ("data/*.jsonl", "[{path: data, weight: banana}]", "line 1: weight takes a number"),
        ("data/*.jsonl", "[{dataset: data}]", "line 2: tokenizer has no effect"),
        ("output: out", "", "names no folder to write"),
        ("workers: 1", "workers: &a [*a]", "without end"),
    ],
)
def test_a_mistake_gets_its_line_and_a_remedy(project, run, old, new, message):
    edit(project / "recipe.yaml", old, new)
    with pytest.raises(varprep.UsageError) as raised:
        run()
    assert "recipe.yaml" in str(raised.value)
    assert message in str(raised.value)


def test_validation_input_at_the_top_is_read_once_whatever_comes_first(project, run):
    varprep.tokenize(project / "data/b.jsonl", tokenizer=tiny_tokenizer(), output=project / "held")
    write_jsonl(project / "valid.jsonl", chats(7, seed=5))
    write_jsonl(project / "qa.jsonl", [{"q": "w1", "a": " w2"}])
    (project / "recipe.yaml").write_text(
        "tokenizer: tokenizer\noutput: out\nvalidation-input: valid.jsonl\nmessages-column: messages\ninputs:\n"
        "- dataset: held\n- {path: data/a.jsonl, stages: [truncate: {max-length: 9}]}\n"
        "- {path: qa.jsonl, completion-column: a}\n"
    )
    run(set=["inputs.2.prompt-format=[{q}]", "inputs.1.stages.0.max-length=99"])
    assert (len(table(project / "out")), len(table(project / "out", "validation"))) == (121, 7)


def test_values_mean_what_they_would_as_flags(project, run):
    edit(project / "recipe.yaml", "workers: 1", "system: no\ntemplate-arg: {enable_thinking: false}")
    run(set=["inputs.0.weight=1", "template-arg.style=brief"])
    options = manifest(project / "out")["sources"][0]["options"]
    assert (options["system"], options["template_arg"]) == ("no", {"enable_thinking": False, "style": "brief"})


def test_a_file_in_the_current_folder_does_not_stand_in_for_one_beside_the_recipe(project, run, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (project / "template.jinja").rename(tmp_path / "template.jinja")
    with pytest.raises(varprep.VarprepError, match=r"project/template\.jinja"):
        run()


@pytest.mark.parametrize(("sample", "model", "tolerance"), [(10**9, 10**6, 0), (0, 10**6, 0.03), (0, 3000, 0.05)])
def test_a_dry_run_writes_nothing_and_comes_close(project, monkeypatch, tmp_path, sample, model, tolerance):
    monkeypatch.setattr(sampling, "SAMPLE_BYTES", sample)
    monkeypatch.setattr(estimate, "MOST_EXAMPLES", model)
    for number in range(30):
        write_jsonl(project / f"data/{number}.jsonl", chats(300, seed=number))
    figures = varprep.run(project / "recipe.yaml", dry_run=True)
    assert figures["exact"] == (tolerance == 0)
    assert not (project / "out").exists()
    assert not (tmp_path / "cache").exists()
    out = varprep.run(project / "recipe.yaml")
    assert figures["rows"] == pytest.approx(len(table(out)), rel=tolerance)
    assert figures["steps"] == pytest.approx(manifest(out)["run"]["steps"], rel=tolerance)
    assert figures["bytes"] == pytest.approx(sum(path.stat().st_size for path in Path(out).rglob("*.*")), rel=0.1)


SAMPLES = Path(__file__).parents[2] / "sample_configs"


@pytest.mark.parametrize(
    "name", ["pretrain", "chat", "curriculum-dpo", "long-context", "mixture", "phases", "length-curriculum"]
)
def test_the_sample_recipes_build_datasets_that_verify(shell, name):
    shell(f"varprep run {SAMPLES}/{name}.yaml -o out && varprep verify out --source")


@pytest.mark.parametrize("name", ["pretrain.sh", "sorted-buckets.sh"])
def test_the_sample_pipelines_run(shell, tmp_path, name):
    shell(f"{SAMPLES}/{name} out")
    assert manifest(tmp_path / "out")["run"]["steps"] > 1


def test_the_sample_workflows_commands_run(shell, tmp_path):
    import yaml

    recipe = yaml.safe_load((SAMPLES / "pretrain.yaml").read_text())
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe | {"inputs": str(SAMPLES / recipe["inputs"])}))
    steps = yaml.safe_load((SAMPLES / "github-workflow.yml").read_text())["jobs"]["build"]["steps"]
    shell(" && ".join(step["run"] for step in steps if step.get("run", "").startswith("varprep")))
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize(("file", "old", "new"), [("data/b.jsonl", "w1", "w2"), ("template.jinja", "<s>", "<s><s>")])
def test_a_change_during_a_run_that_is_undone_later_is_not_up_to_date(project, run, monkeypatch, file, old, new):
    run(output=project / "right")
    original, build = (project / file).read_text(), recipes_build.build_inputs
    with monkeypatch.context() as patch:
        patch.setattr(recipes_build, "build_inputs", lambda *given: edit(project / file, old, new) or build(*given))
        run()
    assert shard_bytes(project / "out") != shard_bytes(project / "right")
    (project / file).write_text(original)
    run()
    assert shard_bytes(project / "out") == shard_bytes(project / "right")


@pytest.mark.parametrize("written", ["{a_b: '[x', c: 1}", "['a_b=[x', c=1]", "{<<: {a_b: '[x', c: 2}, c: 1}"])
@pytest.mark.parametrize("owner", ["", "inputs.0."])
@pytest.mark.parametrize(("typed", "value"), [("0", 0), ("False", False), ("[draft", "[draft"), ('"true"', "true")])
def test_set_gives_a_template_what_the_flag_would_and_keeps_its_other_arguments(project, written, owner, typed, value):
    edit(project / "recipe.yaml", "workers: 1", f"template-arg: {written}")
    options = RunOptions(set=[f"{owner}template-arg.enable_thinking={typed}"])
    (entry,) = recipe.load(str(project / "recipe.yaml"), options).inputs
    assert repr(entry.tokenize.template_arg) == repr({"a_b": "[x", "c": 1, "enable_thinking": value})

"""No output holds an absolute path or the text of a `--where`."""

import json
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import varprep
from tests import samples
from varprep.model.privacy import masked_sql

OLD = Path(__file__).parent.parent / "released/fixtures"
PEOPLE = [record | {"email": f"u{number}@x.org"} for number, record in enumerate(samples.texts(200, 12))]


def files_with(text, folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def problems(dataset, **options):
    return [problem["message"] for problem in varprep.verify(dataset, source="all", **options)["problems"]]


@pytest.fixture
def home(tmp_path):
    """A folder with a telling name, which holds records, a test set and a tokenizer that says where it was saved."""
    home = tmp_path / "alice"
    tokenizer = Path(shutil.copytree(samples.tiny_tokenizer(), home / "tok"))
    settings = json.loads((tokenizer / "tokenizer_config.json").read_text())
    settings |= {"name_or_path": str(home / "model"), "vocab_file": str(home / "vocab.json"), "image_token": "/img"}
    (tokenizer / "tokenizer_config.json").write_text(json.dumps(settings))
    (tokenizer / "config.json").write_text(json.dumps({"text_config": {"_name_or_path": str(home)}}))
    with open(samples.write_jsonl(home / "in.jsonl", PEOPLE), "a") as file:
        file.write("{broken\n")
    samples.write_jsonl(home / "test.jsonl", [max(PEOPLE, key=lambda record: len(record["text"]))])
    samples.write_jsonl(home / "held.jsonl", samples.texts(9, seed=1))
    return home


def test_no_output_of_any_stage_holds_a_path_or_a_literal(shell, tmp_path, home):
    out = tmp_path / "out"
    out.mkdir()
    tokenize = f"varprep tokenize {home}/in.jsonl --tokenizer {home}/tok --keep email --on-bad-record skip"
    shell(
        f"""set -eo pipefail
        {tokenize} --validation-input file://{home}/held.jsonl --layout indexed -o {out}/store
        {tokenize} > {out}/data-of-a-pipe.arrow
        varprep filter {out}/store --where "email is distinct from 'u3@x.org'" --rejects {out}/filtered.jsonl |
            varprep decontaminate --against {home}/test.jsonl --rejects {out}/found.jsonl -o {out}/clean"""
    )
    rows = varprep.pack(out / "clean", seq_len=32, target="nanotron")
    varprep.repeat_epochs(rows, steps=4, output=out / "first")
    varprep.repeat_epochs(rows, steps=4, after=f"{out}/first@2", output=out / "second")
    varprep.join([f"{out}/first@2", out / "second"], output=out / "joined")
    varprep.mix([out / "store", out / "clean"], output=out / "mixed")
    varprep.pack(out / "store", seq_len=32, layout="linked", output=out / "linked")
    varprep.report(out / "joined", output=out / "report.html")
    for to in ("nanotron", "parquet", "megatron", "mds"):
        varprep.export(out / "joined", to=to, output=out / to)
    assert files_with(tmp_path.name, out) == files_with("alice", out) == []
    assert set(files_with("u3@x.org", out)) <= {path.name for path in out.glob("**/data-*.arrow")}
    assert "email is distinct from" in (out / "clean/README.md").read_text()
    assert json.loads((out / "clean/.tokenizer/tokenizer_config.json").read_text())["image_token"] == "/img"
    assert json.loads((out / "clean/.provenance/skipped.jsonl").read_text())["file"] == "in.jsonl"
    assert problems(out / "clean") == problems(shutil.move(out / "mixed", tmp_path / "moved")) == []


def test_a_dataset_of_an_older_format_loses_its_paths_and_still_finds_its_inputs(tmp_path):
    inputs = shutil.copytree(OLD / "v1/inputs/formats", tmp_path / "alice")
    old, out = shutil.copytree(OLD / "v1/formats", tmp_path / "old"), tmp_path / "out"
    manifest = (old / "varprep.json").read_text().replace('"/data/', f'"{inputs}/')
    manifest = json.loads(re.sub(r'"(name|tokenizer)": "(\w+\.[\w.]+|tokenizer)"', rf'"\1": "{inputs}/\2"', manifest))
    manifest["stages"].append({"name": "filter", "options": {"where": "file != 'u3@x.org'", "rejects": f"{inputs}/r"}})
    (old / "varprep.json").write_text(json.dumps(manifest))
    varprep.convert(old, layout="indexed", output=out / "converted")
    varprep.truncate(old, max_length=99, output=out / "cut")
    varprep.export(old, to="parquet", output=out / "exported")
    varprep.report(old, output=out / "report.html")
    assert files_with("alice", out) == files_with("u3@x.org", out) == []
    assert problems(out / "converted") == problems(out / "cut") == []


def test_inputs_keep_names_that_tell_them_apart(tmp_path, monkeypatch):
    for name in ("a/in.jsonl", "b/in.jsonl", "corpus/python/x.jsonl", "shards/en/0.jsonl", "here/y.jsonl"):
        (tmp_path / name).parent.mkdir(parents=True)
        samples.write_jsonl(tmp_path / name, samples.texts(3, seed=name))
    monkeypatch.chdir(tmp_path / "a")
    inputs = [*(tmp_path / name for name in ("a/in.jsonl", "b/in.jsonl", "corpus", "shards/*/0.jsonl")), "../here"]
    dataset = varprep.tokenize(inputs, tokenizer=samples.tiny_tokenizer(), output=tmp_path / "out")
    names = [entry["name"] for entry in samples.manifest(dataset)["inputs"]]
    assert names == ["a/in.jsonl", "b/in.jsonl", "corpus/python/x.jsonl", "en/0.jsonl", "../here/y.jsonl"]
    monkeypatch.chdir("/")
    assert problems(dataset) == []
    with pytest.raises(varprep.UsageError, match=r"no absolute path.*'a/in\.jsonl'"):
        varprep.filter(dataset, where=f"file != '{tmp_path}/b/in.jsonl'")


def test_another_user_finds_inputs_above_the_dataset_and_is_asked_for_others(tmp_path, home, monkeypatch):
    options = {"tokenizer": home / "tok", "on_bad_record": "skip"}
    near, far = (varprep.tokenize(home / "in.jsonl", output=at / "sets/out", **options) for at in (home, tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other-state"))
    assert problems(near) == problems(far, input=home) == []
    assert problems(far) == ["in.jsonl: it was not found on this machine. Pass --input with its new place."]


@given(
    st.text("'\"\\$-/*e \n", max_size=6),
    st.sampled_from(["'%s'", "E'%s'", "$$%s$$", "$q$%s$q$", "1 -- %s", "/* /* */ ' */ '%s'", "\"it's\" || '%s'"]),
)
def test_no_way_of_quoting_keeps_a_text(noise, frame):
    text = f"{noise}SECRET{noise}".replace("'", "''")
    masked = masked_sql(f"score > 3 and name != {frame % text} and city = 'SECRET'")
    assert masked.startswith("score > 3 and name != ") and "SECRET" not in masked and masked_sql(masked) == masked


def test_a_name_in_the_card_stays_text(tmp_path):
    tokenizer = shutil.copytree(samples.tiny_tokenizer(), tmp_path / "t`\n\n# Heading\n<img src=x>`")
    records = samples.write_jsonl(tmp_path / "in.jsonl", samples.texts(9))
    dataset = varprep.tokenize(records, tokenizer=tokenizer, output=tmp_path / "out")
    varprep.export(dataset, to="parquet", output=tmp_path / "exported")
    for folder in ("out", "exported"):
        lines = [line for line in (tmp_path / folder / "README.md").read_text().splitlines() if "<img" in line]
        prose = [line for line in lines if not line.startswith("    ")]
        assert prose == [r"The tokenizer is `` t`\n\n# Heading\n<img src=x>` ``."]

import json
import shutil

import pytest

from tests.samples import texts, tiny_tokenizer, write_jsonl
from tests.scale.trial import run


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    """Inputs that every test may read: `text.jsonl` of six blocks, its `examples`, and a small dataset, `old`."""
    folder = tmp_path_factory.mktemp("shelf")
    shutil.copytree(tiny_tokenizer(), folder / "tokenizer")
    records = [record | {"note": "-" * 800} for record in texts(1200, most=120)]
    write_jsonl(folder / "text.jsonl", records)
    run("tokenize text.jsonl --tokenizer tokenizer -o examples", folder)
    run("tokenize text.jsonl --tokenizer tokenizer --limit 300 --shard-size 30KB -o old", folder)
    recipe = {
        "inputs": "text.jsonl",
        "tokenizer": "tokenizer",
        "stages": [{"split": {"validation": 40}}, {"pack": {"seq-len": 128}}, {"repeat-epochs": {"epochs": 2}}],
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder


@pytest.fixture(scope="session")
def commands(shelf):
    """Commands that lack only an output. Each has several tasks of every kind, and the last two spill."""
    return {
        "tokenize": f"tokenize {shelf}/text.jsonl --tokenizer {shelf}/tokenizer --workers 2 --shard-size 80KB",
        "pack": f"pack {shelf}/examples --seq-len 128 --workers 2 --shard-size 250KB --memory 140KB",
        "run": f"run {shelf}/recipe.yaml --workers 2 --shard-size 500KB --memory 140KB",
    }


@pytest.fixture(scope="session")
def clean(commands, tmp_path_factory):
    """For each command, the trial and the output of a run that nothing disturbed."""
    folders = {name: tmp_path_factory.mktemp(name) for name in commands}
    return {name: (run(f"{commands[name]} -o out", folder), folder / "out") for name, folder in folders.items()}

"""Two indexed epochs of very short examples, with `--memory 512MB`.

The section `memory` makes them with `run` and verifies them. `memory_commands` makes them a command at a time.
"""

import json
import re

import numpy as np
from measure import clear, times_header

MILLIONS = (10, 17, 100)
MOST_MB = 800
STAGES = [{"pack": {"seq-len": 2048}}, {"repeat-epochs": {"epochs": 2, "batch-size": 2, "world-size": 8}}]
COMMANDS = {
    "tokenize": "tokenize tiny.jsonl --tokenizer gpt2 --layout indexed -o examples",
    "pack": "pack examples --seq-len 2048 --layout linked -o rows",
    "repeat-epochs": "repeat-epochs rows --epochs 2 --batch-size 2 --world-size 8 --layout linked -o out",
}


def write_examples(path, tokenizer, millions):
    """Texts of one to four words, each one token. With the end token, an example has 3.5 tokens on average."""
    vocabulary = json.loads((tokenizer / "tokenizer.json").read_text())["model"]["vocab"]
    words = "".join(sorted(f" {token[1:]}" for token in vocabulary if re.fullmatch("Ġ[a-z]{4}", token)))
    words, rng = np.frombuffer(words.encode(), np.uint8).reshape(-1, 5), np.random.default_rng(0)
    lines = np.tile(np.frombuffer(b'{"text":"' + b" " * 20 + b'"}\n', np.uint8), (10**6, 1))
    kept = np.array([[not 9 + 5 * count <= place < 29 for place in range(32)] for count in range(1, 5)])
    with open(path, "wb") as file:
        for _ in range(millions):
            lines[:, 9:29] = words[rng.integers(len(words), size=(10**6, 4))].reshape(-1, 20)
            file.write(lines[kept[rng.integers(4, size=10**6)]])


def _measure(bench, commands):
    times_header()
    for millions in MILLIONS:
        clear(*(bench.work / folder for folder in ("out", "cache", "examples", "rows")))
        write_examples(bench.work / "tiny.jsonl", bench.work / "gpt2", millions)
        for name, command in commands.items():
            label = f"{millions} million: {name}"
            bench.time({label: f"varprep {command} --memory 512MB"}, fresh=False)
            bench.compare(f"{label}, largest process in MB", bench.results[label].largest_mb, most=MOST_MB)
    clear(bench.work / "tiny.jsonl")
    few, many = (sum(bench.seconds(f"{n} million: {name}") for name in commands) for n in (10, 100))
    bench.compare(f"{' + '.join(commands)}: 100 ÷ 10 million", many / few, most=12)


def memory(bench):
    recipe = {"inputs": "tiny.jsonl", "tokenizer": "gpt2", "stages": STAGES, "layout": "indexed", "output": "out"}
    (bench.work / "tiny.yaml").write_text(json.dumps(recipe))
    _measure(bench, {"run": "run tiny.yaml", "verify": "verify out"})


def memory_commands(bench):
    _measure(bench, COMMANDS)

"""The sections on memory: two epochs of very short examples, with `--memory 512MB`."""

import json
import re

import numpy as np
from measure import clear, times_header

COMMANDS = {
    "tokenize": "tokenize tiny.jsonl --tokenizer gpt2 --layout indexed -o examples",
    "pack": "pack examples --seq-len 2048 --layout linked -o rows",
    "repeat-epochs": "repeat-epochs rows --epochs 2 --batch-size 2 --world-size 8 --layout linked -o out",
    "verify": "verify out",
}


def write_examples(path, tokenizer, parts, count):
    """`parts` times `count` texts of one to four words, each one token. With the end token, they average 3.5."""
    vocabulary = json.loads((tokenizer / "tokenizer.json").read_text())["model"]["vocab"]
    words = "".join(sorted(f" {token[1:]}" for token in vocabulary if re.fullmatch("Ġ[a-z]{4}", token)))
    words, rng = np.frombuffer(words.encode(), np.uint8).reshape(-1, 5), np.random.default_rng(0)
    lines = np.tile(np.frombuffer(b'{"text":"' + b" " * 20 + b'"}\n', np.uint8), (count, 1))
    kept = np.array([[not 9 + 5 * count <= place < 29 for place in range(32)] for count in range(1, 5)])
    with open(path, "wb") as file:
        for _ in range(parts):
            lines[:, 9:29] = words[rng.integers(len(words), size=(count, 4))].reshape(-1, 20)
            file.write(lines[kept[rng.integers(4, size=count)]])


def _measure(bench, few, many):
    times_header()
    for millions in (few, many):
        bench.clean_up()
        write_examples(bench.work / "tiny.jsonl", bench.work / "gpt2", millions, bench.sized(10**6))
        commands = {f"{millions} million: {name}": f"varprep {line}" for name, line in COMMANDS.items()}
        bench.time({name: f"{command} --memory 512MB" for name, command in commands.items()}, fresh=False)
    clear(bench.work / "tiny.jsonl")
    largest = max(each.largest_mb for each in bench.results.values())
    bench.figure("memory", f"up to {many} million examples, in 512MB", round(largest), most=800)
    small, large = (sum(bench.seconds(f"{millions} million: {name}") for name in COMMANDS) for millions in (few, many))
    bench.ratio("growth", f"{many} ÷ {few} million examples", large, small, " s", most=12)


def memory(bench):
    _measure(bench, 1, 10)


def memory_100m(bench):
    _measure(bench, 10, 100)

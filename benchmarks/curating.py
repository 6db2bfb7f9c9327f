"""The section `curating` of run.py: filter, dedup and decontaminate on an indexed corpus, beside datatrove."""

import contextlib
import json
import os
import random
from pathlib import Path

from measure import clear, times_header

PEER = Path(__file__).resolve().parent / "peers/datatrove_curating.py"
TEXT, LARGE = "mixed-100mb.jsonl", "mixed-1gb.jsonl"
PLANTED, DECOYS, PASSAGE_WORDS = 200, 1800, 40
STAGES = {
    "filter": "filter {} --where 'length > 64'",
    "dedup": "dedup {}",
    "dedup --near": "dedup {} --near 0.8",
    "decontaminate": "decontaminate {} --against test.jsonl",
}


def curating(bench, text=TEXT, large=LARGE):
    times_header()
    _write_test_set(bench.work / text, bench.work / "test.jsonl")
    _deal(bench.work / text, bench.work / "dealt")
    tokenize = "varprep tokenize {} --tokenizer gpt2 --layout indexed -o {}"
    commands = {name: f"varprep {stage.format('examples')} --layout linked -o out" for name, stage in STAGES.items()}
    bench.once(tokenize.format(text, "examples"))
    bench.time({"tokenize, indexed": tokenize.format(text, "out"), **commands}, 7)
    for name in ("filter", "dedup"):
        bench.ratio(name, "tokenize, indexed", most=0.5)

    peer = f"{bench.peers}/python {PEER}"
    for name, job in {"dedup --near": "near dealt out", "decontaminate": "decontaminate dealt out test.jsonl"}.items():
        bench.time({f"datatrove: {name}": f"{peer} {job}"})
        theirs = {int(entry["id"]) for path in (bench.work / "out/removed").glob("*") for entry in _entries(path)}
        bench.once(f"{commands[name]} --rejects rejects.jsonl")
        ours = {entry["line"] for entry in _entries(bench.work / "rejects.jsonl")}
        bench.ratio(f"datatrove: {name}", name, least=10)
        for who, lines in {"varprep": ours, "datatrove": theirs, "both": ours & theirs}.items():
            bench.compare(f"{name}: documents that {who} removed", len(lines))

    clear(bench.work / "examples", bench.work / "dealt")
    bench.once(tokenize.format(large, "examples"))
    bench.time({f"1 GB: {name}": command for name, command in commands.items()}, 3)
    for name in commands:
        bench.ratio(f"1 GB: {name}", name, most=12)


def _entries(path):
    with path.open("rb") as file:
        yield from map(json.loads, file)


def _write_test_set(corpus, target):
    """Passages of the corpus. Most have their words shuffled, and so are in no document."""
    rng, documents = random.Random(0), [entry["text"] for entry in _entries(corpus)]
    long_enough = [text for text in documents if len(text.split()) >= PASSAGE_WORDS]
    with target.open("w") as file:
        for number, words in enumerate(map(str.split, rng.choices(long_enough, k=PLANTED + DECOYS))):
            start = rng.randint(0, len(words) - PASSAGE_WORDS)
            passage = words[start : start + PASSAGE_WORDS]
            if number >= PLANTED:
                rng.shuffle(passage)
            file.write(json.dumps({"text": " ".join(passage)}) + "\n")


def _deal(corpus, folder):
    """datatrove gives each core whole files. A document's id is its line in the corpus."""
    clear(folder)
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context((folder / f"{n}.jsonl").open("w")) for n in range(len(os.sched_getaffinity(0)))]
        for line, entry in enumerate(_entries(corpus), 1):
            files[line % len(files)].write(json.dumps(entry | {"id": str(line)}, ensure_ascii=False) + "\n")

"""Two sections of run.py, both beside datatrove: how fast curating is, and whether it removes the right examples."""

import contextlib
import json
import os
import random
from pathlib import Path

import planted
from measure import clear, header, row, times_header

PEER = Path(__file__).resolve().parent / "peers/datatrove_curating.py"
TEXT, LARGE = "mixed-100mb.jsonl", "mixed-1gb.jsonl"
PLANTED, DECOYS, PASSAGE_WORDS = 200, 1800, 40
TEST_SEEDS = 20, 21, 22
STAGES = {
    "filter": "filter {} --where 'length > 64'",
    "dedup": "dedup {}",
    "dedup --near": "dedup {} --near 0.8",
    "decontaminate": "decontaminate {} --against test.jsonl",
}
PEER_JOBS = {"dedup --near": "near dealt out {}", "decontaminate": "decontaminate dealt out {} test.jsonl"}


def curating(bench, text=TEXT, large=LARGE):
    times_header()
    _write_test_set(bench.work / text, bench.work / "test.jsonl")
    _deal((entry["text"] for entry in _entries(bench.work / text)), bench.work / "dealt")
    tokenize = "varprep tokenize {} --tokenizer gpt2 --layout indexed -o {}"
    commands = {name: f"varprep {stage.format('examples')} --layout linked -o out" for name, stage in STAGES.items()}
    bench.once(tokenize.format(text, "examples"))
    bench.time({"tokenize, indexed": tokenize.format(text, "out"), **commands}, 7)
    for name in ("filter", "dedup"):
        bench.ratio(name, "tokenize, indexed", most=0.5)

    peer = f"{bench.peers}/python {PEER}"
    for name, job in PEER_JOBS.items():
        bench.time({f"datatrove: {name}": f"{peer} {job.format('en')}"})
        bench.ratio(f"datatrove: {name}", name, least=20)

    clear(bench.work / "examples", bench.work / "dealt")
    bench.once(tokenize.format(large, "examples"))
    bench.time({f"1 GB: {name}": command for name, command in commands.items()}, 3)
    for name in commands:
        bench.ratio(f"1 GB: {name}", name, most=12)
    for name in PEER_JOBS:
        bench.time({f"1 GB in 512MB: {name}": f"{commands[name]} --memory 512MB"})
        bench.compare(f"1 GB in 512MB: {name}, MB", bench.results[f"1 GB in 512MB: {name}"].total_mb, most=1000)


def planted_sets(bench):
    data = Path(os.environ.get("VARPREP_TEST_DATA", ""))
    if not (data / "gsm8k_train.jsonl").exists():
        print("Left out: VARPREP_TEST_DATA names no folder with the public datasets.")
        return
    kinds = planted.kinds(data, bench.work / TEXT)
    header("set", "pairs above 0.9", "tool", "found", "in clusters up to 10", "removed", "wrongly", "precision")
    for name, kind in kinds.items():
        records, items, clusters = planted.with_copies(kind)
        for tool, removed in _removed(bench, "dedup --near", records, name).items():
            score = planted.score_copies(items, clusters, removed)
            found = (f"{share:.2%}" for share in (score.found, score.found_in_small))
            row(name, f"{score.wanted:,}", tool, *found, *_removals(score))
            if tool == "varprep":
                bench.compare(f"{name}: pairs found, %", 100 * min(score.found, score.found_in_small), least=98)
                bench.compare(f"{name}: removed with no match above 0.5", score.wrong, most=0)
    print()
    header("set", "planted items", "clean examples", "tool", "found", "removed", "wrongly", "precision")
    for name, kind in kinds.items():
        planted_in, removals = [], {}
        for seed in TEST_SEEDS:  # one set has too few clean examples to show a share of 0.1%
            records, tests, numbers = planted.with_test_items(kind, seed)
            _write(tests, bench.work / "test.jsonl")
            for tool, removed in _removed(bench, "decontaminate", records, name).items():
                removals.setdefault(tool, set()).update(place + len(planted_in) for place in removed)
            planted_in += [None if number is None else (seed, number) for number in numbers]
        clean = planted_in.count(None)
        for tool, removed in removals.items():
            score = planted.score_test_items(planted_in, removed)
            row(name, f"{score.wanted:,}", f"{clean:,}", tool, f"{score.found:.2%}", *_removals(score))
            if tool == "varprep":
                bench.compare(f"{name}: test items found, %", 100 * score.found, least=99)
                bench.compare(f"{name}: clean examples removed, %", 100 * score.wrong / clean, most=0.1)
    clear(*(bench.work / name for name in ("dealt", "planted.jsonl", "test.jsonl", "rejects.jsonl")))


def _removals(score):
    return f"{score.removed:,}", f"{score.wrong:,}", f"{1 - score.wrong / max(score.removed, 1):.2%}"


def _removed(bench, stage, records, kind):
    """The places of the records that each tool removes. datatrove is given only what the messages say."""
    _write(records, bench.work / "planted.jsonl")
    (template,) = bench.peers.parent.glob("lib/*/site-packages/trl/chat_templates/qwen3.jinja")
    tokenize = f"varprep tokenize planted.jsonl --tokenizer smollm --chat-template {template}"
    bench.once(f"{tokenize} | varprep {STAGES[stage].format('-')} --rejects rejects.jsonl -o out")
    ours = {entry["line"] - 1 for entry in _entries(bench.work / "rejects.jsonl")}
    _deal(map(planted.said_in, records), bench.work / "dealt")
    bench.once(f"{bench.peers}/python {PEER} {PEER_JOBS[stage].format('cmn_Hani' if kind == 'Chinese' else 'en')}")
    theirs = {int(entry["id"]) for path in (bench.work / "out/removed").glob("*") for entry in _entries(path)}
    return {"varprep": ours, "datatrove": theirs}


def _write(records, path):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))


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


def _deal(texts, folder):
    """datatrove gives each core whole files. A document's id is its place."""
    clear(folder)
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context((folder / f"{n}.jsonl").open("w")) for n in range(len(os.sched_getaffinity(0)))]
        for place, text in enumerate(texts):
            files[place % len(files)].write(json.dumps({"text": text, "id": str(place)}, ensure_ascii=False) + "\n")

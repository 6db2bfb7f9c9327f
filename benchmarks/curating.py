"""The sections on curating, beside datatrove: how fast it is, and whether it removes the right examples."""

import contextlib
import itertools
import json
import os
import random
from pathlib import Path

import planted
from make_corpus import LARGE, TEXT
from measure import clear, header, row, times_header

PEER = Path(__file__).resolve().parent / "peers/datatrove_curating.py"
PEER_DIVISOR = 5
PLANTED, DECOYS, PASSAGE_WORDS = 200, 1800, 40
COPY_SEED, TEST_SEEDS = 1, (30, 31, 32)
STAGES = {
    "filter": "filter {} --where 'length > 64'",
    "dedup": "dedup {}",
    "dedup --near": "dedup {} --near 0.8",
    "decontaminate": "decontaminate {} --against test.jsonl",
}
PEER_JOBS = {"dedup --near": "near dealt out {}", "decontaminate": "decontaminate dealt out {} test.jsonl"}


def curating(bench):
    times_header()
    _write_test_set(bench.work / TEXT, bench.work / "test.jsonl")
    tokenize = "varprep tokenize {} --tokenizer gpt2 --layout indexed --overwrite -o examples"
    commands = {name: f"varprep {stage.format('examples')} --layout linked -o out" for name, stage in STAGES.items()}
    bench.once(tokenize.format(TEXT))
    bench.time(commands, 3)

    texts = [entry["text"] for entry in _entries(bench.work / TEXT)]
    for name, job in PEER_JOBS.items():
        seconds = []
        for sample in (texts[:10], texts[::PEER_DIVISOR]):
            _deal(sample, bench.work / "dealt")
            seconds.append(bench.once(f"{bench.peers}/python {PEER} {job.format('en')}").seconds)
        start_up, on_sample = seconds
        scaled = start_up + (on_sample - start_up) * sum(map(len, texts)) / sum(map(len, texts[::PEER_DIVISOR]))
        row(f"datatrove: {name}", f"{scaled:.0f} s", "", "")
        bench.ratio("speed", f"100 MB: datatrove ÷ `{name}`", scaled, bench.seconds(name), " s", least=20)

    bench.once(tokenize.format(LARGE))
    for name in PEER_JOBS:
        limited = f"1 GB in 512MB: {name}"
        bench.time({limited: f"{commands[name]} --memory 512MB"})
        bench.time_ratio("growth", "curating: 1 GB in 512MB ÷ 100 MB", limited, name, most=12)
        total = round(bench.results[limited].total_mb)
        bench.figure("memory", "curating 1 GB in 512MB, all processes together", total, most=1000)
    clear(bench.work / "dealt", bench.work / "test.jsonl")


def accuracy(bench):
    if not (scores := _scores(bench, _removed_by_varprep)):
        return
    _, copies, test_items, clean = zip(*scores, strict=True)
    found = min(min(each.found, each.found_in_small) for each in copies)
    removed = max(each.wrong / count for each, count in zip(test_items, clean, strict=True))
    bench.figure("accuracy", "near copies found, %", 100 * found, least=98)
    bench.figure("accuracy", "removed with no match above 0.5", max(each.wrong for each in copies), most=0)
    bench.figure("accuracy", "test items found, %", 100 * min(each.found for each in test_items), least=99)
    bench.figure("accuracy", "clean examples removed, %", 100 * removed, most=0.1)


def datatrove_accuracy(bench):
    _scores(bench, _removed_by_datatrove)


def _scores(bench, removed_by):
    """Prints a tool's table. Gives each set's name, its two scores and the number of its clean examples."""
    if bench.data is None:
        print("Left out: VARPREP_TEST_DATA is not set.")
        return []
    header("set", "near copies found", "precision", "test items found", "precision")
    scores, kinds = [], planted.kinds(bench.data, bench.work / TEXT)
    for name, kind in itertools.islice(kinds.items(), bench.sized(len(kinds))):
        records, items, clusters = planted.with_copies(kind, COPY_SEED)
        copies = planted.score_copies(items, clusters, removed_by(bench, "dedup --near", records, name))
        planted_in, removed = [], set()
        for seed in TEST_SEEDS:  # one set has too few clean examples to show a share of 0.1%
            records, tests, numbers = planted.with_test_items(kind, seed)
            _write(tests, bench.work / "test.jsonl")
            removed.update(place + len(planted_in) for place in removed_by(bench, "decontaminate", records, name))
            planted_in += [None if number is None else (seed, number) for number in numbers]
        test_items = planted.score_test_items(planted_in, removed)
        bench.table_row("found", name, *_recall_and_precision(copies), *_recall_and_precision(test_items))
        scores.append((name, copies, test_items, planted_in.count(None)))
    clear(*(bench.work / name for name in ("dealt", "planted.jsonl", "test.jsonl", "rejects.jsonl")))
    return scores


def _recall_and_precision(score):
    return f"{score.found:.2%}", f"{1 - score.wrong / max(score.removed, 1):.2%}"


def _removed_by_varprep(bench, stage, records, kind):
    """The places of the records that it removes."""
    _write(records, bench.work / "planted.jsonl")
    tokenize = f"varprep tokenize planted.jsonl --tokenizer smollm --chat-template {bench.qwen3}"
    bench.once(f"{tokenize} | varprep {STAGES[stage].format('-')} --rejects rejects.jsonl -o out")
    return {entry["line"] - 1 for entry in _entries(bench.work / "rejects.jsonl")}


def _removed_by_datatrove(bench, stage, records, kind):
    """It is given only what the messages say."""
    _deal(map(planted.said_in, records), bench.work / "dealt")
    bench.once(f"{bench.peers}/python {PEER} {PEER_JOBS[stage].format('cmn_Hani' if kind == 'Chinese' else 'en')}")
    return {int(entry["id"]) for path in (bench.work / "out/removed").glob("*") for entry in _entries(path)}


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

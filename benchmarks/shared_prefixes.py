"""`pack --share-prefixes`: its rows beside a bound that is worked out here, and its time beside that of tokenizing."""

import itertools
import json
import math
import operator
import random

import pyarrow as pa
from measure import clear, header, row, times_header

WIDTH = 8192
PACK = f"varprep pack examples --seq-len {WIDTH}"
LOGS = {"agent logs": 150, "short chats": 20_000}
"""How many records the smaller input of each kind has."""


def shared_prefixes(bench):
    if bench.data:
        _rows(bench, bench.data, bench.qwen3)
    else:
        print("Left out: VARPREP_TEST_DATA is not set.")
    print()
    _times(bench, bench.qwen3)


def _rows(bench, data, template):
    header("data", "rows", "rows with --share-prefixes", "bound")

    def packed(name, given, bound_of):
        bench.once(f"varprep tokenize {given} --tokenizer smollm --overwrite -o examples")
        bound = math.ceil(bound_of(_table(bench.work / "examples")) / WIDTH)
        counts = []
        for flag in ("", "--share-prefixes"):
            bench.once(f"{PACK} {flag} -o out && varprep verify out --source all")
            counts.append(len(_table(bench.work / "out")))
        row(name, *map(str, (*counts, bound)))
        return *counts, bound

    glaive = f"{data}/glaive_toolcall_en_demo.json --chat-template {template} --train-on each"
    plain, shared, bound = packed("Glaive", glaive, _prefix_tree)
    bench.ratio("training", "Glaive: rows that share prefixes ÷ ordinary rows", shared, plain, most=0.5)
    bench.ratio("training", "Glaive: those rows ÷ their bound", shared, bound, most=1.1)
    plain, shared, bound = packed("DPO", data / "dpo_en_demo.json", _each_prompt_once)
    bench.ratio("training", "DPO: rows that share prefixes ÷ ordinary rows", shared, plain)
    bench.ratio("training", "DPO: those rows ÷ their bound", shared, bound, most=1.03)


def _table(folder):
    return pa.concat_tables(pa.ipc.open_stream(path).read_all() for path in sorted(folder.glob("train/*.arrow")))


def _prefix_tree(examples):
    """The tokens of the examples, cut to the width, if every beginning is held once: trained or not."""
    ordered = sorted(ids[:WIDTH] for ids in examples["input_ids"].to_pylist())
    return len(ordered[0]) + sum(len(ids) - _common_length(before, ids) for before, ids in itertools.pairwise(ordered))


def _common_length(one, other):
    return len(list(itertools.takewhile(bool, map(operator.eq, one, other))))


def _each_prompt_once(pairs):
    return sum(len(ids) for part in ("prompt", "chosen", "rejected") for ids in pairs[f"{part}_ids"].to_pylist())


def _times(bench, template):
    times_header()
    for kind in LOGS:
        count = bench.sized(LOGS[kind])
        for records in (count, 10 * count):
            _write_chats(bench.work / "logs.jsonl", bench.work / "mixed-100mb.jsonl", records, kind == "agent logs")
            options = f"--chat-template {template} --layout indexed --overwrite"
            commands = {
                "tokenize": f"varprep tokenize logs.jsonl --tokenizer smollm {options} -o examples",
                "pack": f"{PACK} --share-prefixes --memory 512MB --layout rendered -o out",
            }
            bench.time({f"{records:,} {kind}: {name}": command for name, command in commands.items()}, 3)
            names = f"{records:,} {kind}: pack", f"{records:,} {kind}: tokenize"
            bench.time_ratio("speed", "`pack --share-prefixes` ÷ `tokenize`", *names, most=2)
        few, many = f"{count:,} {kind}: pack", f"{10 * count:,} {kind}: pack"
        bench.time_ratio("growth", "`pack --share-prefixes`: ten times the chats", many, few, most=12)
        bench.figure("memory", "`pack --share-prefixes`, in 512MB", bench.results[many].largest_mb, most=800)
    clear(bench.work / "logs.jsonl")


def _write_chats(path, corpus, count, are_long):
    """Chats of passages from the corpus, after one of a few system prompts. The long ones reason in every turn."""
    rng = random.Random(0)
    with corpus.open() as file:
        words = " ".join(json.loads(line)["text"] for line in itertools.islice(file, 500)).split()

    def passage(least, most):
        start = rng.randrange(len(words) - most)
        return " ".join(words[start : start + rng.randint(least, most)])

    def turn():
        if not are_long:
            return [{"role": "user", "content": passage(5, 30)}, {"role": "assistant", "content": passage(5, 30)}]
        answer = {"role": "assistant", "reasoning_content": passage(30, 200), "content": passage(10, 80)}
        return [{"role": "user", "content": passage(10, 150)}, answer]

    systems = [{"role": "system", "content": passage(800, 1200) if are_long else passage(20, 40)} for _ in range(4)]
    with path.open("w") as file:
        for _ in range(count):
            turns = [message for _ in range(rng.randint(2, 14) if are_long else 1) for message in turn()]
            file.write(json.dumps({"messages": [rng.choice(systems), *turns]}) + "\n")

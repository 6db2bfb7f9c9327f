"""The sections on the indexed and linked layouts: `sizes`, `indexed`, `lasting` and `remote`."""

import json
from pathlib import Path

from measure import clear, times_header

HERE = Path(__file__).resolve().parent
TEXT, LARGE, CHATS = "mixed-100mb.jsonl", "mixed-1gb.jsonl", "chats.jsonl"
RUN = {"epochs": 3, "batch-size": 2, "world-size": 8}
STAGES = [{"pack": {"seq-len": 2048}}, {"repeat-epochs": RUN}]


def recipe(bench, name, inputs, layout, stages=STAGES, **keys):
    values = {"inputs": inputs, "stages": stages, "layout": layout, "output": "out", **keys}
    (bench.work / f"{name}.yaml").write_text(json.dumps(values))
    return f"varprep run {name}.yaml"


def tokens_read(folder):
    return json.loads((folder / "varprep.json").read_text())["splits"]["train"]["ledger"]["read"]["tokens"]


def bytes_a_token(folder):
    """All its files but the tokenizer, over the tokens of one epoch."""
    paths = (path for path in folder.rglob("*") if path.is_file() and ".tokenizer" not in path.parts)
    return sum(path.stat().st_size for path in paths) / tokens_read(folder)


def sizes(bench):
    print("| three epochs of 100 MB | bytes a token |\n|---|--:|")
    bench.once(f"varprep tokenize {TEXT} --tokenizer gpt2 --layout indexed --overwrite -o examples")
    found, stored = {}, [{"dataset": "examples"}]
    for layout in ("rendered", "indexed", "linked"):
        bench.once(recipe(bench, "sizes", stored, layout))
        found[layout] = bytes_a_token(bench.work / "out")
    # One chat among the texts gives every token a mask.
    (bench.work / "one.jsonl").write_text(json.dumps({"prompt": "Say yes.", "completion": " Yes."}))
    bench.once(recipe(bench, "sizes", [*stored, {"path": "one.jsonl"}], "indexed", tokenizer="gpt2"))
    found["indexed, with a loss mask"] = bytes_a_token(bench.work / "out")
    for name, size in found.items():
        print(f"| {name} | {size:.3f} |")
    bench.compare("indexed, bytes a token", found["indexed"], most=2.2)
    bench.compare("what a loss mask adds", found["indexed, with a loss mask"] - found["indexed"], most=0.2)
    bench.compare("linked, bytes a token", found["linked"], most=0.15)


def indexed(bench):
    times_header()
    run = recipe(bench, "indexed", LARGE, "indexed", tokenizer="gpt2")
    bench.time({"1 GB: the floor": f"python {HERE}/peers/floor.py {LARGE} gpt2 out", "1 GB: indexed run": run}, 5)
    bench.ratio("1 GB: indexed run", "1 GB: the floor", most=0.7)

    bench.once(f"split --number l/2 --additional-suffix .jsonl {LARGE} half-")
    halves = [f"half-a{letter}" for letter in "ab"]
    commands = (f"varprep tokenize {half}.jsonl --tokenizer gpt2 --layout indexed -o {half}" for half in halves)
    commands = {"1 GB: tokenize, as two sources": f"rm -rf {' '.join(halves)} && {' && '.join(commands)}"}
    bench.once(*commands.values())
    # Each epoch of a mixture has as many tokens as the corpus.
    stages = [{"mix": {"tokens": sum(tokens_read(bench.work / half) for half in halves)}}, *STAGES]
    for weight in range(1, 11):
        inputs = [{"dataset": half, "weight": w} for half, w in zip(halves, (weight, 11 - weight), strict=True)]
        commands[f"linked mixture {weight}:{11 - weight}"] = recipe(bench, f"mix-{weight}", inputs, "linked", stages)
    bench.time(commands, 3)
    tokenizing, *mixtures = commands
    bench.ratio(max(mixtures, key=bench.seconds), tokenizing, most=0.1)
    clear(*(bench.work / f"{half}{suffix}" for half in halves for suffix in ("", ".jsonl")))


def lasting(bench):
    """Both on tokenizers 1.0. The peer's import of TRL and torch is left out of its time."""
    times_header()
    peer = f"{HERE}/peers/trl_text_fast.py"
    commands = {
        "datasets + TRL on 1.0": f"python {peer} tokenize {TEXT} gpt2 out && {bench.peers}/python {peer} pack out",
        "rendered pipeline": f"varprep tokenize {TEXT} --tokenizer gpt2 | varprep pack --seq-len 2048 -o out",
        "indexed run": recipe(bench, "lasting", TEXT, "indexed", STAGES[:1], tokenizer="gpt2"),
        "indexed run, three epochs": recipe(bench, "epochs", TEXT, "indexed", tokenizer="gpt2"),
    }
    bench.time(commands, 5)
    bench.ratio("datasets + TRL on 1.0", "rendered pipeline", least=4)
    bench.ratio("datasets + TRL on 1.0", "indexed run", least=5)
    bench.ratio("datasets + TRL on 1.0", "indexed run, three epochs", least=5)


def remote(bench):
    print("| reader | tokens a second | bytes fetched a token |\n|---|--:|--:|")
    bench.once(recipe(bench, "epochs", TEXT, "indexed", tokenizer="gpt2"))
    rates = {}
    for mode, name in {"ahead": "`batches`", "plain": "no read-ahead"}.items():
        run = bench.reported(f"python {HERE}/remote_reading.py out {mode}", 1)
        rates[mode] = run["tokens"] / run["seconds"]
        print(f"| {name} | {rates[mode]:,.0f} | {run['bytes'] / run['tokens']:.1f} |")
    bench.compare("million tokens a second", rates["ahead"] / 1e6, least=1)
    bench.compare("that ÷ with no read-ahead", rates["ahead"] / rates["plain"], least=5)

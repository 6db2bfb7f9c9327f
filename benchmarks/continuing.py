"""The sections `continuing`, which plans after half an epoch beside planning as much afresh, and `sources`.

The outputs are linked, so that no token is written and the time is that of the plan.
"""

import itertools
import json

from measure import clear, times_header

CORPORA = {"long": "mixed-100mb.jsonl", "short": "short.jsonl"}
WRITTEN = "--layout linked --memory 1GB --overwrite -o"
FOLDERS = ("continuing-examples", "continuing-rows", "continuing-main")


def continuing(bench):
    times_header()
    examples, rows, main = FOLDERS
    for name, corpus in CORPORA.items():
        bench.once(f"varprep tokenize {corpus} --tokenizer gpt2 --layout indexed --overwrite -o {examples}")
        bench.once(f"varprep pack {examples} --seq-len 2048 {WRITTEN} {rows}")
        bench.once(f"varprep repeat-epochs {rows} --epochs 1 --world-size 8 {WRITTEN} {main}")
        figures = json.loads(bench.once(f"varprep stats {main} --json").output)
        commands = {
            "mix": f"mix {examples} --weights 1 --tokens {figures['tokens'] // 2}",
            "repeat-epochs": f"repeat-epochs {rows} --steps {figures['steps']} --world-size 4",
        }
        for stage, command in commands.items():
            afresh, after = f"{name} texts: {stage}", f"{name} texts: {stage} --after"
            command = f"varprep {command} {WRITTEN} out"
            bench.time({afresh: command, after: f"{command} --after {main}@{figures['steps'] // 2}"}, 3)
            bench.ratio(after, afresh, most=2)
            bench.compare(
                f"{after}: MB in the largest process, with --memory 1GB", bench.results[after].largest_mb, most=1000
            )
    clear(*(bench.work / folder for folder in FOLDERS))


def sources(bench):
    """Ten times the sources, each as large, in three phases that are ten times as long."""
    times_header()
    with open(bench.work / CORPORA["short"]) as lines:
        records = list(map(json.loads, itertools.islice(lines, 300 * 1000)))
    commands = {}
    for count in (30, 300):
        own = (record | {"domain": f"d{number % count}"} for number, record in enumerate(records[: count * 1000]))
        (bench.work / "sources.jsonl").write_text("".join(json.dumps(record) + "\n" for record in own))
        store = f"sources-{count}"
        options = "--tokenizer gpt2 --source-column domain --layout indexed --overwrite"
        bench.once(f"varprep tokenize sources.jsonl {options} -o {store}")
        weights = [{f"d{number}": 1 + (number + phase) % 5 for number in range(count)} for phase in range(3)]
        phases = [{"weights": each, "seq-len": 2048, "steps": count, "world-size": 4} for each in weights]
        values = {"inputs": [{"dataset": store}], "phases": phases, "layout": "linked", "output": "out"}
        (bench.work / f"{store}.yaml").write_text(json.dumps(values))
        commands[f"{count} sources in three phases"] = f"varprep run {store}.yaml"
    bench.time(commands, 3)
    bench.ratio(*reversed(commands), most=12)
    clear(*(bench.work / name for name in ("sources.jsonl", "sources-30", "sources-300")))

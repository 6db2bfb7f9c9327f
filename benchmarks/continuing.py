"""The section `continuing`: planning after half an epoch, beside planning as much afresh.

The outputs are linked, so that no token is written and the time is that of the plan.
"""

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

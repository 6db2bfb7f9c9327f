"""The section `estimating`: `run --dry-run` of a blend of a billion tokens, and of a trillion."""

import json

from measure import clear, times_header

CORPORA = {"mixed-100mb.jsonl": 9, "chats.jsonl": 1}
STAGES = [{"pack": {"seq-len": 4096}}, {"repeat-epochs": {"epochs": 1, "batch-size": 4, "world-size": 64}}]


def estimating(bench):
    times_header()
    for kind in ("files", "rendered", "indexed"):
        if kind == "files":
            recipe = {"tokenizer": "smollm", "inputs": [{"path": c, "weight": w} for c, w in CORPORA.items()]}
        else:
            for corpus in CORPORA:
                bench.once(f"varprep tokenize {corpus} --tokenizer smollm --layout {kind} --overwrite -o of-{corpus}")
            recipe = {"inputs": [{"dataset": f"of-{c}", "weight": w} for c, w in CORPORA.items()]}
        recipe |= {"layout": "indexed", "stages": [{"mix": {"tokens": 1}}, *STAGES]}
        (bench.work / "blend.yaml").write_text(json.dumps(recipe))
        small, large = f"{kind}: dry run, 1B tokens", f"{kind}: dry run, 1T tokens"
        command = "varprep run blend.yaml --dry-run --set mix.tokens="
        bench.time({small: command + "1B", large: command + "1000B"}, 5)
        bench.ratio(large, small, most=3)
        # Memory is sampled every 50 ms, so two runs of one command differ by a few percent.
        growth = bench.results[large].largest_mb / bench.results[small].largest_mb
        bench.compare(f"{kind}: memory for 1T ÷ for 1B, to one decimal", round(growth, 1), most=1)
    clear(*(bench.work / f"of-{corpus}" for corpus in CORPORA))

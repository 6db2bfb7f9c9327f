"""The sections on plans, which move no token: packing lengths, and planning phases, continued runs and dry runs."""

import itertools
import json

from bench import HERE
from make_corpus import SHORT, TEXT
from measure import clear, header, row, times_header

LINKED = "--layout linked --memory 1GB --overwrite -o"


def packing(bench):
    if bench.data is None:
        print("Left out: VARPREP_TEST_DATA is not set.")
        return
    header("packer", "examples", "rows", "time", "peak memory")

    def plan(packer, scale, repeats):
        program = f"{bench.peers}/python {HERE}/programs/time_packer.py {packer} {bench.data}/lengths/wiki_512.csv 512"
        run = bench.reported(f"{program} --scale {scale * bench.sized(1000) / 1000}", repeats)
        row(packer, f"{run['examples']:,}", f"{run['rows']:,}", f"{run['seconds']:.2f} s", f"{run['peak_mb']:,.0f} MB")
        return run

    own, peer, tenth = plan("varprep", 1, 3), plan("lightbinpack", 1, 1), plan("varprep", 0.1, 3)
    bench.ratio("speed", "packing 16 million lengths: lightbinpack ÷ varprep", peer["seconds"], own["seconds"], " s")
    bench.ratio("memory", "packing: varprep ÷ lightbinpack", own["peak_mb"], peer["peak_mb"], " MB", most=0.33)
    bench.ratio("growth", "packing: 16 ÷ 1.6 million lengths", own["seconds"], tenth["seconds"], " s", most=12)


def phases(bench):
    times_header()
    _many_sources(bench)
    _continued_run(bench)
    _dry_runs(bench)


def _many_sources(bench):
    """Ten times the sources, each as large, in three phases that are ten times as long."""
    counts, commands = (2, 20) if bench.is_quick else (30, 300), {}
    with open(bench.work / SHORT) as lines:
        records = list(map(json.loads, itertools.islice(lines, counts[1] * 1000)))
    for count in counts:
        own = (record | {"domain": f"d{number % count}"} for number, record in enumerate(records[: count * 1000]))
        (bench.work / "sources.jsonl").write_text("".join(json.dumps(record) + "\n" for record in own))
        store = f"sources-{count}"
        options = "--tokenizer gpt2 --source-column domain --layout indexed --overwrite"
        bench.once(f"varprep tokenize sources.jsonl {options} -o {store}")
        weights = [{f"d{number}": 1 + (number + phase) % 5 for number in range(count)} for phase in range(3)]
        steps = {"seq-len": 2048, "steps": count, "world-size": 4}
        commands[f"{count} sources in three phases"] = bench.recipe(
            store, inputs=[{"dataset": store}], phases=[{"weights": each, **steps} for each in weights], layout="linked"
        )
    bench.time(commands, 3)
    bench.time_ratio("growth", "three phases: 300 ÷ 30 sources", *reversed(commands), most=12)
    bench.once("varprep verify out", fresh=False)
    clear(bench.work / "sources.jsonl", *(bench.work / f"sources-{count}" for count in counts))


def _continued_run(bench):
    bench.once(f"varprep tokenize {SHORT} --tokenizer gpt2 --layout indexed -o examples")
    bench.once(f"varprep pack examples --seq-len 2048 {LINKED} rows")
    bench.once(f"varprep repeat-epochs rows --epochs 1 --world-size 8 {LINKED} first-run")
    steps = json.loads(bench.once("varprep stats first-run --json").output)["steps"]
    command = f"varprep repeat-epochs rows --steps {steps} --world-size 4 {LINKED} out"
    afresh, after = "half an epoch, afresh", "half an epoch, with `--after`"
    bench.time({afresh: command, after: f"{command} --after first-run@{steps // 2}"}, 3)
    bench.time_ratio("speed", "planning half an epoch: with `--after` ÷ afresh", after, afresh)
    bench.figure("memory", "planning with `--after`, in 1GB", round(bench.results[after].largest_mb), most=1000)
    clear(bench.work / "first-run")


def _dry_runs(bench):
    bench.once(f"varprep tokenize {TEXT} --tokenizer gpt2 --layout indexed --overwrite -o rows")
    stages = [
        {"mix": {"tokens": 1}},
        {"pack": {"seq-len": 4096}},
        {"repeat-epochs": {"epochs": 1, "batch-size": 4, "world-size": 64}},
    ]
    inputs = [{"dataset": "rows", "weight": 9}, {"dataset": "examples", "weight": 1}]
    command = f"{bench.recipe('blend', inputs=inputs, stages=stages, layout='indexed')} --dry-run --set mix.tokens="
    small, large = "dry run of 1B tokens", "dry run of 1T tokens"
    bench.time({small: command + "1B", large: command + "1000B"}, 3)
    bench.time_ratio("growth", "a dry run: a trillion ÷ a billion tokens", large, small, most=3)

"""Times whole processes side by side, and prints the tables of docs/benchmarks.md. `make bench` sets it up.

    run.py WORK PEERS_ENV [SECTION ...]

WORK holds the corpora of make_corpus.py. The exit status is 1 if a target is missed.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from beside_transformers import beside_transformers
from columns import columns
from continuing import continuing, sources
from curating import curating, planted_sets
from estimating import estimating
from huggingface_hub import hf_hub_download
from layouts import indexed, lasting, remote, sizes
from many_files import many_files
from measure import clear, header, measure, median, row, times_header
from memory import memory, memory_commands
from shared_prefixes import shared_prefixes
from tables import tables
from token_files import token_files

HERE = Path(__file__).resolve().parent
GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT, LARGE, CHATS, SHORT = "mixed-100mb.jsonl", "mixed-1gb.jsonl", "chats.jsonl", "short.jsonl"
RELEASE = "da5eb66"
EPOCHS = "repeat-epochs --batch-size 2 --world-size 8 --epochs"


class Bench:
    def __init__(self, work, peers):
        self.work, self.peers, self.results, self.missed = work, peers / "bin", {}, 0
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "VARPREP_CACHE": str(work / "cache"),
        }
        self.environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled
        for folder, model in {"gpt2": GPT2, "smollm": SMOLLM}.items():
            (work / folder).mkdir(exist_ok=True)
            for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
                shutil.copyfile(hf_hub_download(model, name), work / folder / name)

    def once(self, command, *, fresh=True):
        if fresh:
            clear(self.work / "out", self.work / "cache")
        return measure(command, self.work, self.environment)

    def time(self, commands, repeats=1, *, fresh=True):
        """Time the commands in turns, so that a slow minute falls on all alike. Each gets a row of the table."""
        commands = {name: command for name, command in commands.items() if name not in self.results}
        rounds = [{name: self.once(command, fresh=fresh) for name, command in commands.items()} for _ in range(repeats)]
        for name in commands:
            self.results[name] = result = median([results[name] for results in rounds])
            row(name, f"{result.seconds:.2f} s", f"{result.largest_mb:,.0f} MB", f"{result.total_mb:,.0f} MB")

    def reported(self, command, repeats):
        """For a program that times itself and prints JSON: what its median run printed."""
        runs = [json.loads(self.once(command, fresh=False).output) for _ in range(repeats)]
        return sorted(runs, key=lambda run: run["seconds"])[repeats // 2]

    def seconds(self, name):
        return self.results[name].seconds

    def compare(self, what, value, *, least=None, most=None):
        shown = f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:,.2f}"
        if least is None and most is None:
            self.targets.append((what, shown, "none", ""))
            return
        met = value >= least if most is None else value <= most
        self.missed += not met
        target = f"at least {least:,}" if most is None else f"at most {most:,}"
        self.targets.append((what, shown, target, "met" if met else "MISSED"))

    def ratio(self, slow, fast, **bound):
        self.compare(f"{slow} ÷ {fast}", self.seconds(slow) / self.seconds(fast), **bound)

    def peer(self, name, corpus, tokenizer="gpt2"):
        return f"{self.peers}/python {HERE}/peers/{name}.py {self.work / corpus} {tokenizer} out"

    def recipe(self, corpus):
        recipe = {"inputs": corpus, "tokenizer": "gpt2", "stages": [{"pack": {"seq-len": 2048}}], "output": "out"}
        (self.work / f"{corpus}.yaml").write_text(json.dumps(recipe))
        return f"varprep run {corpus}.yaml"

    def section(self, name):
        self.targets = []
        print(f"\n## {name}\n")
        SECTIONS[name](self)
        print()
        header("comparison", "measured", "target", "")
        for target in self.targets:
            row(*target)
        clear(*(self.work / folder for folder in ("out", "cache", "examples", "rows")))


def pipeline(corpus, tokenizer="gpt2", *, varprep="varprep", first="", every="", then=()):
    stages = [f"tokenize {corpus} --tokenizer {tokenizer} {first}", "pack --seq-len 2048", *then]
    return " | ".join(f"{varprep} {stage} {every}" for stage in stages) + " -o out"


def floor(corpus):
    return f"python {HERE}/peers/floor.py {corpus} gpt2 out"


def ours(bench):
    """varprep and the floor on 100 MB: the quick part of `text`."""
    times_header()
    commands = {"floor": floor(TEXT), "pipeline": pipeline(TEXT), "run": bench.recipe(TEXT)}
    bench.time(commands | {"pipeline, tokenizer by Hub name": pipeline(TEXT, GPT2)}, 7)
    bench.once(commands["run"])
    bench.time({"run, up to date": commands["run"], "verify": "varprep verify out"}, 7, fresh=False)
    bench.ratio("pipeline", "floor", most=2)
    bench.ratio("run", "floor", most=1.6)
    bench.ratio("run", "pipeline", most=1)
    bench.ratio("run, up to date", "run", most=0.1)
    bench.ratio("verify", "run", most=1)


def text(bench):
    ours(bench)
    beside = f"{bench.peers}/varprep"
    bench.time({"pipeline on 0.23 with fastokens": pipeline(TEXT, varprep=beside)}, 5)
    bench.time(
        {
            "pipeline on 0.23": pipeline(TEXT, varprep=beside, first="--accelerator off"),
            "datasets + TRL": bench.peer("trl_text", TEXT),
            "datatrove": bench.peer("datatrove_text", TEXT),
        }
    )
    bench.ratio("datasets + TRL", "pipeline", least=10)
    bench.ratio("datasets + TRL", "run", least=14)
    bench.ratio("datasets + TRL", "pipeline on 0.23", least=1)
    bench.ratio("datasets + TRL", "pipeline on 0.23 with fastokens", least=8)
    bench.ratio("datatrove", "pipeline", least=1)


def release(work):
    """The command of release 0.2, which accounted for no fields, in this environment. None if git doesn't have it."""
    folder = work / "release"
    folder.mkdir(exist_ok=True)
    archive = subprocess.run(["git", "archive", RELEASE, "varprep"], cwd=HERE.parent, capture_output=True)
    if archive.returncode:
        return None
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return f"PYTHONPATH={folder} python -m varprep"


def chats(bench):
    times_header()
    commands = {"chats: pipeline": pipeline(CHATS, "smollm")}
    if released := release(bench.work):
        commands["chats: 0.2"] = pipeline(CHATS, "smollm", varprep=released)
    bench.time(commands, 7)
    bench.time({"chats: TRL": bench.peer("trl_chats", CHATS, "smollm")})
    bench.ratio("chats: TRL", "chats: pipeline", least=8)
    if released:
        bench.ratio("chats: pipeline", "chats: 0.2", most=1.1)
    else:
        print("\nLeft out: 0.2 is not in this copy's git history. `git fetch --unshallow` brings it.")


def epochs(bench):
    times_header()
    bench.once(f"varprep tokenize {TEXT} --tokenizer gpt2 -o examples && varprep pack examples --seq-len 2048 -o rows")
    bench.time(
        {"pack": "varprep pack examples --seq-len 2048 -o out", "three epochs": f"varprep {EPOCHS} 3 rows -o out"}, 5
    )
    bench.time({"verify of its rows": "varprep verify rows"}, 5)
    bench.ratio("three epochs", "pack", most=3)
    bench.ratio("verify of its rows", "pack", most=1)


def reading(bench):
    header("reader", "batch size", "page cache", "time")
    bench.once(f"{pipeline(TEXT, then=[f'{EPOCHS} 3'])} && varprep convert out --layout indexed --overwrite -o rows")
    readers = {"rendered": "varprep out", "indexed": "varprep rows", "datasets": "datasets out"}
    for size, cache in (2, "warm"), (16, "warm"), (2, "cold"):
        read = {}
        for name, given in readers.items():
            read[name] = bench.reported(f"{bench.peers}/python {HERE}/reading.py {given} {size} {cache}", 3)
            row(name, str(size), cache, f"{read[name]['seconds']:.2f} s")
        if len({result["checksum"] for result in read.values()}) > 1:
            raise SystemExit("the readers gave different data")
        rendered, planned, peer = (result["seconds"] for result in read.values())
        # In large batches the readers mostly copy memory, so only the main job's batch size has this target.
        case, is_main = f"batch size {size}, {cache}", (size, cache) == (2, "warm")
        bench.compare(f"datasets ÷ rendered, {case}", peer / rendered, least=5 if is_main else None)
        bench.compare(f"indexed ÷ rendered, {case}", planned / rendered, most=3)
        bench.compare(f"datasets ÷ indexed, {case}", peer / planned, least=1)


def planning(bench):
    histogram = Path(os.environ.get("VARPREP_TEST_DATA", ""), "lengths/wiki_512.csv").resolve()
    if not histogram.exists():
        print("Left out: VARPREP_TEST_DATA names no folder with lengths/wiki_512.csv.")
        return
    header("packer", "examples", "rows", "time", "peak memory")

    def plan(packer, scale=1.0):
        command = f"{bench.peers}/python {HERE}/planning.py {packer} {histogram} 512 --scale {scale}"
        run = bench.reported(command, 5 if packer == "varprep" else 1)
        row(packer, f"{run['examples']:,}", f"{run['rows']:,}", f"{run['seconds']:.2f} s", f"{run['peak_mb']:,.0f} MB")
        return run

    own, light, trl = plan("varprep"), plan("lightbinpack"), plan("trl")
    smallest, tenth, largest = plan("varprep", 0.1), plan("varprep", 0.6143), plan("varprep", 6.143)
    bench.compare("rows fewer than lightbinpack", light["rows"] - own["rows"], least=1)
    bench.compare("rows fewer than TRL", trl["rows"] - own["rows"], least=1)
    bench.compare("time ÷ lightbinpack's", own["seconds"] / light["seconds"], most=0.5)
    bench.compare("memory ÷ lightbinpack's", own["peak_mb"] / light["peak_mb"], most=0.33)
    bench.compare("time for 16 million ÷ for 1.6 million", own["seconds"] / smallest["seconds"], most=12)
    bench.compare("time for 100 million ÷ for 10 million", largest["seconds"] / tenth["seconds"], most=12)


def large(bench):
    times_header()
    bench.time({"pipeline": pipeline(TEXT)}, 7)
    bench.time({"1 GB: floor": floor(LARGE), "1 GB: pipeline": pipeline(LARGE)}, 3)
    # Beside each run, its two parts: what more workers can share, and what the disk takes however many there are.
    jobs = {"run": bench.recipe(LARGE), "tokenize": f"varprep tokenize {LARGE} --tokenizer gpt2 > /dev/null"}
    scaling = {
        f"1 GB: {name} --workers {count}": f"{job} --workers {count}" for name, job in jobs.items() for count in (1, 2)
    }
    blocks = sum(path.stat().st_size for path in (bench.work / "out").rglob("*.arrow")) >> 26
    bench.time(scaling | {"1 GB: dd": f"dd if=/dev/zero of=out bs=64M count={blocks} oflag=direct conv=fsync"}, 5)
    limits = {"1 GB: two epochs": "", "1 GB: two epochs in 512MB": "--memory 512MB"}
    bench.time({name: pipeline(LARGE, every=limit, then=[f"{EPOCHS} 2"]) for name, limit in limits.items()})
    bench.ratio("1 GB: pipeline", "pipeline", most=11)
    bench.compare("1 GB: largest process, MB", bench.results["1 GB: pipeline"].largest_mb, most=1500)
    bench.ratio("1 GB: run --workers 1", "1 GB: run --workers 2", least=1.6)
    bench.ratio("1 GB: tokenize --workers 1", "1 GB: tokenize --workers 2")
    bench.ratio("1 GB: dd", "1 GB: run --workers 2")
    bench.ratio("1 GB: two epochs in 512MB", "1 GB: two epochs", most=2)
    bench.compare("1 GB in 512MB: all processes, MB", bench.results["1 GB: two epochs in 512MB"].total_mb, most=1000)


def short(bench):
    times_header()
    bench.time({"short: floor": floor(SHORT), "short: pipeline": pipeline(SHORT), "short: run": bench.recipe(SHORT)})
    bench.ratio("short: pipeline", "short: floor", most=2)
    bench.ratio("short: run", "short: floor", most=2)


_SPEED = (
    ours,
    text,
    lasting,
    chats,
    beside_transformers,
    tables,
    short,
    many_files,
    token_files,
    large,
    indexed,
    sizes,
    epochs,
    columns,
    continuing,
    sources,
    curating,
    planted_sets,
    shared_prefixes,
)
_SCALE = (reading, remote, planning, memory, memory_commands, estimating)
SECTIONS = {section.__name__: section for section in (*_SPEED, *_SCALE)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("peers", type=Path)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    bench = Bench(args.work.resolve(), args.peers.absolute())
    for name in args.sections or list(SECTIONS)[1:]:
        bench.section(name)
    sys.exit(bool(bench.missed))


if __name__ == "__main__":
    main()

"""The sections on the time that it takes to turn records into rows."""

import itertools
import json
import subprocess

from bench import HERE, THREE_EPOCHS
from make_corpus import CHATS, LARGE, TEXT
from measure import clear, times_header

RELEASE = "da5eb66"
FILES, TURNS = 5000, 1000
JOBS = {
    "GPT-2, text": f"{TEXT} --tokenizer gpt2",
    "SmolLM2, text": f"{TEXT} --tokenizer smollm",
    "GPT-2, chats": f"{CHATS} --tokenizer gpt2 --chat-template chatml",
    "SmolLM2, chats": f"{CHATS} --tokenizer smollm",
}


def pipeline(job, varprep="varprep"):
    return f"{varprep} tokenize {JOBS[job]} | {varprep} pack --seq-len 2048 -o out"


def indexed_run(bench, corpus):
    return bench.recipe(corpus, inputs=corpus, tokenizer="gpt2", stages=THREE_EPOCHS, layout="indexed")


def text(bench):
    times_header()
    peer = f"{HERE}/peers/trl_text_fast.py"
    commands = {
        "datasets + TRL": f"python {peer} tokenize {TEXT} gpt2 out && {bench.peers}/python {peer} pack out",
        "pipeline": pipeline("GPT-2, text"),
        "indexed run": indexed_run(bench, TEXT),
    }
    bench.time(commands, 5)
    bench.time_ratio("speed", "100 MB: datasets + TRL ÷ pipeline", "datasets + TRL", "pipeline", least=4)
    bench.time_ratio("speed", "100 MB: datasets + TRL ÷ indexed run", "datasets + TRL", "indexed run", least=5)


def chats(bench):
    times_header()
    commands = {"pipeline": pipeline("SmolLM2, chats")}
    if released := _release(bench.work):
        commands["pipeline of 0.2"] = pipeline("SmolLM2, chats", released)
    bench.time(commands, 5)
    if released:
        bench.time_ratio("speed", "chats: pipeline ÷ that of release 0.2", "pipeline", "pipeline of 0.2", most=1.1)

    exchanges = (chat["messages"][:2] for chat in _first_chats(bench, TURNS))
    (bench.work / "long.jsonl").write_text(json.dumps({"messages": list(itertools.chain(*exchanges))}))
    command = "varprep tokenize long.jsonl --tokenizer smollm -o out --train-on"
    commands = {f"1,000 turns, `{train_on}`": f"{command} {train_on}" for train_on in ("each", "assistant")}
    bench.time(commands, 5)
    bench.time_ratio("growth", "a chat of 1,000 turns: `--train-on each` ÷ `assistant`", *commands, most=1.25)


def _release(work):
    """The command of release 0.2 in this environment. None if this copy's git history doesn't have it."""
    folder = work / "release"
    folder.mkdir(exist_ok=True)
    archive = subprocess.run(["git", "archive", RELEASE, "varprep"], cwd=HERE.parent, capture_output=True)
    if archive.returncode:
        return None
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return f"PYTHONPATH={folder} python -m varprep"


def _first_chats(bench, count):
    with open(bench.work / CHATS) as corpus:
        return [json.loads(line) for line in itertools.islice(corpus, count)]


def beside_transformers(bench):
    times_header()
    for job in JOBS:
        alone, beside = pipeline(job), pipeline(job, bench.peers / "varprep")
        commands = {f"{job}: alone": alone, f"{job}: beside transformers": beside}
        bench.time(commands, 3)
        bench.time_ratio("speed", "pipeline beside transformers ÷ installed alone", *reversed(commands), most=1.5)
        clear(bench.work / "rows")
        bench.once(f"mv out rows && {alone} && varprep diff rows out >&2", fresh=False)  # it fails if any id differs


def slow_peers(bench):
    times_header()
    jobs = {"text": ("GPT-2, text", f"{TEXT} gpt2"), "chats": ("SmolLM2, chats", f"{CHATS} smollm")}
    for name, (job, arguments) in jobs.items():
        ours, theirs = f"{name}: pipeline", f"{name}: datasets + TRL"
        bench.time({ours: pipeline(job, bench.peers / "varprep")}, 3)
        bench.time({theirs: f"{bench.peers}/python {HERE}/peers/trl_{name}.py {arguments} out"})
        bench.time_ratio("speed", f"{name}, as the two install today: datasets + TRL ÷ pipeline", theirs, ours)


def large(bench):
    times_header()
    commands = {
        "1 GB: floor": f"python {HERE}/peers/floor.py {LARGE} gpt2 out",
        "1 GB: indexed run": indexed_run(bench, LARGE),
        "100 MB: indexed run": indexed_run(bench, TEXT),
    }
    bench.time(commands, 3)
    bench.time_ratio("speed", "1 GB: indexed run ÷ floor", "1 GB: indexed run", "1 GB: floor", most=0.7)
    bench.time_ratio("growth", "indexed run: 1 GB ÷ 100 MB", "1 GB: indexed run", "100 MB: indexed run", most=11)
    bench.figure("memory", "indexed run of 1 GB", round(bench.results["1 GB: indexed run"].largest_mb), most=1500)


def many_files(bench):
    times_header()
    records = _first_chats(bench, bench.sized(FILES))
    texts = [{"text": " ".join(message["content"] for message in chat["messages"])} for chat in records]
    folder, file = bench.work / "many", bench.work / "one.jsonl"
    for kind, own, tokenizer in (("text", texts, "gpt2"), ("chats", records, "smollm")):
        clear(folder)
        folder.mkdir()
        lines = [json.dumps(record) + "\n" for record in own]
        file.write_text("".join(lines))
        for number, line in enumerate(lines):
            (folder / f"{number:04}.jsonl").write_text(line)
        many, one = f"{kind}: 5,000 files", f"{kind}: one file"
        command = f"varprep tokenize {{}} --tokenizer {tokenizer} -o out"
        bench.time({one: command.format(file.name), many: command.format(folder.name)}, 5)
        bench.time_ratio("speed", "`tokenize`: 5,000 files of one record ÷ one file", many, one, most=2)

    sizes = []
    for given in (file, folder):
        clear(bench.work / "examples")
        bench.once(
            f"varprep tokenize {given.name} --tokenizer smollm --layout indexed -o examples && "
            "varprep pack examples --seq-len 2048 --layout linked -o out"
        )
        sizes.append((bench.work / "out/varprep.json").stat().st_size)
    bench.figure("disk", "a linked plan's manifest: 5,000 files ÷ one file", sizes[1] / sizes[0], most=1.1)
    clear(folder, file)


def token_files(bench):
    times_header()
    clear(bench.work / "megatron")
    bench.once(f"varprep tokenize {LARGE} --tokenizer gpt2 | varprep export --to megatron --shard-size 2GB -o megatron")
    commands = {
        "cp": "cp -r --reflink=never megatron/train out",
        "tokenize": "varprep tokenize megatron/train --tokenizer gpt2 --layout indexed -o out",
    }
    # Either command ends while its output is still in the page cache, so both are also timed until it is on the disk.
    bench.time(commands | {f"{name}, then sync": f"{command} && sync" for name, command in commands.items()}, 3)
    bench.time_ratio("speed", "a Megatron file: `tokenize` ÷ `cp`", "tokenize", "cp", most=3)
    bench.time_ratio("speed", "the same, until both are on the disk", "tokenize, then sync", "cp, then sync")
    clear(bench.work / "megatron")

"""The sections on the size of each layout, and on how fast a trainer reads it."""

import json

from bench import HERE, THREE_EPOCHS
from make_corpus import TEXT
from measure import CommandFailed, header


def sizes(bench):
    bench.once(f"varprep tokenize {TEXT} --tokenizer gpt2 --layout indexed -o examples")
    found, stored = {}, [{"dataset": "examples"}]
    for layout in ("rendered", "indexed", "linked"):
        bench.once(bench.recipe("sizes", inputs=stored, stages=THREE_EPOCHS, layout=layout))
        found[layout] = _bytes_a_token(bench.work / "out")
    # One chat among the texts gives every token a mask.
    (bench.work / "one.jsonl").write_text(json.dumps({"prompt": "Say yes.", "completion": " Yes."}))
    inputs = [*stored, {"path": "one.jsonl"}]
    bench.once(bench.recipe("sizes", inputs=inputs, stages=THREE_EPOCHS, layout="indexed", tokenizer="gpt2"))
    found["indexed, with a loss mask"] = _bytes_a_token(bench.work / "out")
    mask = found["indexed, with a loss mask"] - found["indexed"]
    bench.figure("disk", "rendered, bytes a token", found["rendered"])
    bench.figure("disk", "indexed, bytes a token", found["indexed"], most=2.2)
    bench.figure("disk", "what a loss mask adds to that", mask, most=0.2)
    bench.figure("disk", "linked, bytes a token", found["linked"], most=0.15)


def _bytes_a_token(folder):
    """All its files but the tokenizer, over the tokens of one epoch."""
    paths = (path for path in folder.rglob("*") if path.is_file() and ".tokenizer" not in path.parts)
    ledger = json.loads((folder / "varprep.json").read_text())["splits"]["train"]["ledger"]
    return sum(path.stat().st_size for path in paths) / ledger["read"]["tokens"]


def reading(bench):
    header("reader", "million tokens a second")
    bench.once(bench.recipe("reading", inputs=TEXT, tokenizer="gpt2", stages=THREE_EPOCHS, layout="indexed"))
    bench.once("varprep convert out --layout rendered -o rows", fresh=False)
    readers = {"rendered": "varprep rows", "indexed": "varprep out", "rendered, by `datasets`": "datasets rows"}
    checksums = set()
    for name, given in readers.items():
        run = bench.reported(f"{bench.peers}/python {HERE}/programs/time_reader.py {given} 2", 3)
        bench.table_row("reading", name, f"{run['rows'] * 2048 / run['seconds'] / 1e6:.0f}")
        checksums.add(run["checksum"])
    if len(checksums) > 1:
        raise CommandFailed("the readers gave different data")
    run = bench.reported(f"python {HERE}/programs/time_remote_reader.py out", 1)
    bench.table_row("reading", "indexed, one rank over S3", f"{run['tokens'] / run['seconds'] / 1e6:.1f}")

"""The section `token_files`: a Megatron dataset of 1 GB into an indexed store, against copying its two files."""

from measure import clear, times_header


def token_files(bench):
    times_header()
    clear(bench.work / "megatron")
    bench.once(
        "varprep tokenize mixed-1gb.jsonl --tokenizer gpt2 | varprep export --to megatron --shard-size 2GB -o megatron"
    )
    commands = {
        "Megatron: cp": "cp -r --reflink=never megatron/train out",
        "Megatron: tokenize": "varprep tokenize megatron/train --tokenizer gpt2 --layout indexed -o out",
    }
    # Either command ends while its output is still in the page cache, so both are also timed until it is on the disk.
    bench.time(commands | {f"{name}, then sync": f"{command} && sync" for name, command in commands.items()}, 5)
    bench.ratio("Megatron: tokenize", "Megatron: cp", most=3)
    bench.ratio("Megatron: tokenize, then sync", "Megatron: cp, then sync", most=3)
    clear(bench.work / "megatron")

"""The section `tables`: tokenizing a table in memory, against the same records in a Parquet file.

As a program, it tokenizes the records of a JSON Lines file in one of these ways, and prints one line of JSON:

    python benchmarks/tables.py parquet|table|dataset|shuffled CORPUS TOKENIZER

`seconds` covers the call of `varprep.tokenize`, and leaves out imports and making the input. The Parquet file has row
groups of about 4 MB, which varprep reads fastest. `tokens` must be the same for all.
"""

import argparse
import json
import sys
import tempfile
import time

import pyarrow as pa
import pyarrow.parquet as pq

import varprep


def parquet(table, folder):
    pq.write_table(table, f"{folder}/a.parquet", row_group_size=max(1, len(table) * 4_000_000 // table.nbytes))
    return f"{folder}/a.parquet"


def dataset(table, folder):
    """Memory-mapped, as `load_dataset` gives it."""
    import datasets

    datasets.disable_progress_bars()
    datasets.Dataset(table).save_to_disk(folder)
    return datasets.load_from_disk(folder)


INPUTS = {
    "parquet": parquet,
    "table": lambda table, folder: table,
    "dataset": dataset,
    "shuffled": lambda table, folder: dataset(table, folder).shuffle(seed=0),
}


def tables(bench):
    print("| input | time |\n|---|--:|")
    runs = {name: bench.reported(f"{sys.executable} {__file__} {name} mixed-100mb.jsonl gpt2", 3) for name in INPUTS}
    for name, run in runs.items():
        assert run["tokens"] == runs["parquet"]["tokens"], name
        print(f"| {name} | {run['seconds']:.2f} s |")
        if name != "parquet":
            bench.compare(f"{name} ÷ parquet", run["seconds"] / runs["parquet"]["seconds"], most=1.2)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("input", choices=INPUTS)
    parser.add_argument("corpus")
    parser.add_argument("tokenizer")
    given = parser.parse_args()
    with open(given.corpus) as lines:
        table = pa.Table.from_pylist(list(map(json.loads, lines)))
    with tempfile.TemporaryDirectory(dir=".") as folder:
        records = INPUTS[given.input](table, folder)
        started = time.perf_counter()
        examples = varprep.tokenize(records, tokenizer=given.tokenizer)
        seconds = time.perf_counter() - started
    print(json.dumps({"seconds": seconds, "tokens": varprep.stats(examples)["tokens"]}))


if __name__ == "__main__":
    main()

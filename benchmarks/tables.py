"""Tokenizes the records of a JSON Lines file from a table in memory or from Parquet, and prints one line of JSON.

    python benchmarks/tables.py parquet|table|dataset|shuffled CORPUS TOKENIZER

`seconds` covers the call of `varprep.tokenize`, and leaves out imports and making the input. The Parquet file has row
groups of about 4 MB, which varprep reads fastest. `tokens` must be the same for all.
"""

import argparse
import json
import tempfile
import time

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

import varprep


def parquet(table, folder):
    pq.write_table(table, f"{folder}/a.parquet", row_group_size=max(1, len(table) * 4_000_000 // table.nbytes))
    return f"{folder}/a.parquet"


def dataset(table, folder):
    """Memory-mapped, as `load_dataset` gives it."""
    datasets.Dataset(table).save_to_disk(folder)
    return datasets.load_from_disk(folder)


INPUTS = {
    "parquet": parquet,
    "table": lambda table, folder: table,
    "dataset": dataset,
    "shuffled": lambda table, folder: dataset(table, folder).shuffle(seed=0),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("input", choices=INPUTS)
    parser.add_argument("corpus")
    parser.add_argument("tokenizer")
    given = parser.parse_args()
    datasets.disable_progress_bars()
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

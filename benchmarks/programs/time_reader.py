"""Reads every micro-batch of a dataset of rows as torch tensors, and prints one line of JSON.

    python benchmarks/programs/time_reader.py varprep|datasets FOLDER BATCH_SIZE

`seconds` covers opening the folder and reading it, and leaves out imports. `checksum` is the sum of every value, so
both readers touch all the data and must agree. Each reads whole batches, with no `DataLoader` between:
`Reader.batches`, and `Dataset.iter` with torch formatting. Both give int64 tensors.
"""

import argparse
import json
import time
from pathlib import Path

import torch


def varprep_reader():
    import varprep.store.open_store
    import varprep.store.publish.output
    import varprep.store.reader  # so that its imports are not timed

    def batches(folder, batch_size):
        for batch in varprep.open(folder).batches(world_size=1, batch_size=batch_size):
            yield {name: torch.from_numpy(values) for name, values in batch.items()}

    return batches


def datasets_reader():
    from datasets import disable_progress_bars, load_from_disk
    from datasets.formatting import get_formatter

    disable_progress_bars()
    get_formatter("torch")  # its imports are not timed either
    return lambda folder, batch_size: load_from_disk(folder)["train"].with_format("torch").iter(batch_size)


READERS = {"varprep": varprep_reader, "datasets": datasets_reader}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reader", choices=READERS)
    parser.add_argument("folder")
    parser.add_argument("batch_size", type=int)
    given = parser.parse_args()
    torch.set_num_threads(1)  # as in a loader's worker
    batches = READERS[given.reader]()
    for path in filter(Path.is_file, Path(given.folder).rglob("*")):
        with path.open("rb") as file:
            while file.read(1 << 24):  # into the page cache
                pass

    rows, checksum, started = 0, 0, time.perf_counter()
    for batch in batches(given.folder, given.batch_size):
        for tensor in batch.values():
            checksum += tensor.sum().item()
        rows += tensor.shape[0]
    print(json.dumps({"rows": rows, "seconds": time.perf_counter() - started, "checksum": checksum}))


if __name__ == "__main__":
    main()

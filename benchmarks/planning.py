"""Time one packer on a histogram of lengths, and print one JSON line: examples, rows, seconds, peak_mb.

    python benchmarks/planning.py varprep|trl|lightbinpack HISTOGRAM.csv WIDTH [--scale X] [--max-per-row N]

Every packer gets the same shuffled lengths in the form that it takes. `seconds` covers the call alone, without the
packer's import or the making of its input. `peak_mb` is the whole process's peak, input and answer included.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

TRL_CHUNK = 100_000
SPARE, LIGHTBINPACK_SPARE = 16, 160  # bytes an example: more than each takes. TRL reuses one chunk's memory.


def shuffled_lengths(histogram, scale):
    lengths, counts = np.loadtxt(histogram, np.int64, delimiter=",", skiprows=1, ndmin=2).T
    expanded = np.repeat(lengths.astype(np.int32), np.rint(counts * scale).astype(np.int64))
    np.random.default_rng(0).shuffle(expanded)
    return expanded


def reclaim_pages(count):
    """Touch and free `count` bytes in another process, so that every run starts with its memory in the same state.

    A virtual machine hands idle pages back to its host, and getting them again costs about 2 s a gigabyte. Without
    this, a small run reuses the pages of the run before it and only a large one pays.
    """
    subprocess.run([sys.executable, "-c", f"import numpy; numpy.ones({count}, 'u1')"], check=True)


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start


def with_varprep(lengths, width, max_per_row=None):
    from varprep.plan.packing import assign_rows

    reclaim_pages(SPARE * len(lengths))
    rows, seconds = timed(assign_rows, lengths, width, max_per_row=max_per_row)
    return int(rows.max()) + 1, seconds


def with_lightbinpack(lengths, width):
    """Its optimized best-fit-decreasing, which is what it picks for integer lengths. It takes a list."""
    import lightbinpack

    listed = lengths.tolist()
    reclaim_pages(LIGHTBINPACK_SPARE * len(lengths))
    rows, seconds = timed(lightbinpack.pack, listed, width, strategy="obfd")
    return len(rows), seconds


def with_trl(lengths, width):
    """`pack_dataset` with its defaults. It takes tokens, not lengths, so its time includes moving them.

    The tokens are one byte each, and only a chunk of them exists at a time. A chunk is a whole number of the batches
    of 1,000 that TRL packs one by one, so the rows are those of a single call.
    """
    import datasets
    import pyarrow as pa
    from trl import pack_dataset

    datasets.disable_progress_bars()
    rows, seconds = 0, 0.0
    for start in range(0, len(lengths), TRL_CHUNK):
        offsets = np.concatenate([[0], np.cumsum(lengths[start : start + TRL_CHUNK], dtype=np.int64)])
        ids = pa.LargeListArray.from_arrays(offsets, np.zeros(offsets[-1], np.int8))
        # Without a fingerprint of its own, the dataset would hash every token.
        dataset = datasets.Dataset(pa.table({"input_ids": ids}), fingerprint=f"chunk-{start}")
        packed, taken = timed(pack_dataset, dataset, width)
        rows, seconds = rows + len(packed), seconds + taken
    return rows, seconds


def peak_mb():
    # On Linux, ru_maxrss starts at the size of the process that launched this one.
    status = Path("/proc/self/status")
    for line in status.read_text().splitlines() if status.exists() else []:
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main():
    packers = {"varprep": with_varprep, "trl": with_trl, "lightbinpack": with_lightbinpack}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("packer", choices=packers)
    parser.add_argument("histogram", type=Path, help="a CSV file with the header length,count")
    parser.add_argument("width", type=int)
    parser.add_argument("--scale", type=float, default=1.0, help="multiply every count by this")
    parser.add_argument("--max-per-row", type=int)
    args = parser.parse_args()
    if args.max_per_row is not None and args.packer != "varprep":
        parser.error(f"{args.packer} has no limit on the examples in a row")
    if not args.histogram.is_file():
        parser.error(f"{args.histogram} is not a file")
    lengths = shuffled_lengths(args.histogram, max(args.scale, 0))
    if not len(lengths):
        parser.error(f"--scale {args.scale} leaves no examples")
    if lengths.max() > args.width:
        parser.error(f"the longest example has {lengths.max()} tokens, more than the width")
    limit = {} if args.max_per_row is None else {"max_per_row": args.max_per_row}
    rows, seconds = packers[args.packer](lengths, args.width, **limit)
    result = {"examples": len(lengths), "rows": rows, "seconds": round(seconds, 4), "peak_mb": round(peak_mb(), 1)}
    print(json.dumps(result))


if __name__ == "__main__":
    main()

"""Time one packer on a histogram of lengths, and print one JSON line: examples, rows, seconds, peak_mb.

    python benchmarks/programs/time_packer.py varprep|lightbinpack HISTOGRAM.csv WIDTH [--scale X]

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

SPARE, LIGHTBINPACK_SPARE = 16, 160  # bytes an example: more than each takes.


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


def with_varprep(lengths, width):
    from varprep.plan.packing import assign_rows

    reclaim_pages(SPARE * len(lengths))
    rows, seconds = timed(assign_rows, lengths, width, max_per_row=None)
    return int(rows.max()) + 1, seconds


def with_lightbinpack(lengths, width):
    """Its optimized best-fit-decreasing, which is what it picks for integer lengths. It takes a list."""
    import lightbinpack

    listed = lengths.tolist()
    reclaim_pages(LIGHTBINPACK_SPARE * len(lengths))
    rows, seconds = timed(lightbinpack.pack, listed, width, strategy="obfd")
    return len(rows), seconds


def peak_mb():
    # On Linux, ru_maxrss starts at the size of the process that launched this one.
    status = Path("/proc/self/status")
    for line in status.read_text().splitlines() if status.exists() else []:
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main():
    packers = {"varprep": with_varprep, "lightbinpack": with_lightbinpack}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("packer", choices=packers)
    parser.add_argument("histogram", type=Path, help="a CSV file with the header length,count")
    parser.add_argument("width", type=int)
    parser.add_argument("--scale", type=float, default=1.0, help="multiply every count by this")
    args = parser.parse_args()
    if not args.histogram.is_file():
        parser.error(f"{args.histogram} is not a file")
    lengths = shuffled_lengths(args.histogram, max(args.scale, 0))
    if not len(lengths):
        parser.error(f"--scale {args.scale} leaves no examples")
    if lengths.max() > args.width:
        parser.error(f"the longest example has {lengths.max()} tokens, more than the width")
    rows, seconds = packers[args.packer](lengths, args.width)
    result = {"examples": len(lengths), "rows": rows, "seconds": round(seconds, 4), "peak_mb": round(peak_mb(), 1)}
    print(json.dumps(result))


if __name__ == "__main__":
    main()

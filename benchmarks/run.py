"""Measures varprep beside its peers, for docs/benchmarks.md. `make bench` sets it up.

WORK holds the corpora of make_corpus.py. Each section's figures are saved in WORK/results, from where update_docs.py
puts them in the page. The exit status is 1 if a target is missed or a section fails.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import curating
import images
import memory
import planning
import shared_prefixes
import shared_training
import storing
import tokenizing
from bench import Bench
from make_corpus import with_small_corpora
from measure import CommandFailed, header, row

WITH_TARGETS = (
    shared_prefixes.shared_prefixes,
    shared_training.shared_epoch,
    images.images,
    planning.packing,
    tokenizing.text,
    tokenizing.chats,
    tokenizing.beside_transformers,
    tokenizing.large,
    tokenizing.many_files,
    tokenizing.token_files,
    storing.sizes,
    planning.phases,
    curating.curating,
    curating.accuracy,
    memory.memory,
)
ON_REQUEST = (
    tokenizing.slow_peers,
    storing.reading,
    curating.datatrove_accuracy,
    memory.memory_100m,
    shared_training.shared_flex,
)
SECTIONS = {section.__name__: section for section in (*WITH_TARGETS, *ON_REQUEST)}


def run_section(name, bench, results):
    """Gives a line for each target that it misses. Its saved figures are replaced only once it has ended."""
    print(f"\n## {name}\n", flush=True)
    started = time.perf_counter()
    try:
        SECTIONS[name](bench)
    except CommandFailed as error:
        print(error, file=sys.stderr)
        return [f"{name} FAILED"]
    finally:
        bench.clean_up()
    figures = list(bench.figure_rows())
    if figures:
        print()
        header("figure", "measured", "target", "")
        for _, *cells in figures:
            row(*cells)
    (results / f"{name}.json").write_text(json.dumps([*bench.other_rows, *figures]))
    print(f"\n{name} took {time.perf_counter() - started:.0f} s", flush=True)
    return [
        f"{name} MISSED: {what} is {measured}, and should be {target}"
        for _, what, measured, target, verdict in figures
        if verdict == "MISSED"
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument("peers", type=Path, metavar="PEERS_ENV")
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}")
    parser.add_argument("--quick", action="store_true", help="only check that the sections run, on little data")
    args = parser.parse_intermixed_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    work = with_small_corpora(args.work.resolve()) if args.quick else args.work.resolve()
    (work / "results").mkdir(exist_ok=True)
    faults = []
    for name in args.sections or [section.__name__ for section in WITH_TARGETS]:
        faults += run_section(name, Bench(work, args.peers.absolute(), is_quick=args.quick), work / "results")
    print("", *faults or ["Nothing failed."], sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()

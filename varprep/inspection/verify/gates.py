"""The user's own conditions on a dataset, beyond its being undamaged."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from varprep.base import words
from varprep.data.ledger import HARMLESS
from varprep.data.manifest import Manifest
from varprep.inspection.verify.accounts import whole_ledger
from varprep.inspection.verify.examples import Census
from varprep.inspection.verify.problems import Problem
from varprep.options.declare import flag_name
from varprep.options.verify import VerifyOptions


@dataclass(frozen=True)
class Share:
    part: int
    whole: int

    @property
    def fraction(self) -> float:
        return self.part / max(self.whole, 1)

    def __str__(self) -> str:
        return f"{self.part:,} of {self.whole:,} ({words.percent(self.part, self.whole)})"


def shares(manifest: Manifest, train: Counter[str], census: Census) -> dict[str, Share]:
    """docs/reference/verify.md defines each. Examples have no fill.

    The shards can't tell a loss from what a blend or a short run had no room for, so the ledger caps what they show.
    """
    ledger = whole_ledger(manifest)
    records = ledger.records + ledger.extra_examples - sum(ledger.skipped.get(reason, 0) for reason in HARMLESS)
    dropped = min(ledger.read.examples - census.examples, ledger.all_dropped.examples)
    return {
        **({"fill": Share(train["cells"] - train["padding"], train["cells"])} if manifest.rows else {}),
        "dropped": Share(records - ledger.read.examples + dropped, records),
        "cut": Share(
            min(census.incomplete, ledger.cut.examples + ledger.all_dropped.examples - dropped), census.examples
        ),
        "hashed": Share(census.hashed_tokens, census.held_tokens),
    }


def check_shares(measured: dict[str, Share], options: VerifyOptions) -> Iterator[Problem]:
    if options.min_fill is not None:
        if (fill := measured.get("fill")) is None:
            yield Problem("min-fill", "--min-fill needs rows, and these are examples. Run `pack` or `pad` first")
        elif fill.fraction < options.min_fill:
            yield Problem("min-fill", f"tokens fill {fill} cells of train, under --min-fill {options.min_fill}")
    if options.max_dropped is not None and (dropped := measured["dropped"]).fraction > options.max_dropped:
        yield Problem("max-dropped", f"{dropped} records were dropped, over --max-dropped {options.max_dropped}")
    if options.max_cut is not None and (cut := measured["cut"]).fraction > options.max_cut:
        yield Problem("max-cut", f"{cut} examples were cut, over --max-cut {options.max_cut}")


def check_expected(manifest: Manifest, longest: int, options: VerifyOptions) -> Iterator[Problem]:
    """The manifest's shape and run have been checked against the shards by now."""
    lengths = sorted({part.seq_len for part in manifest.phases or [manifest.rows] if part})
    if options.seq_len and lengths and lengths != [options.seq_len]:
        yield Problem("seq-len", f"the rows are for --seq-len {' and '.join(map(str, lengths))}, not {options.seq_len}")
    if options.seq_len and not manifest.rows and longest > options.seq_len:
        yield Problem("seq-len", f"the longest example has {longest:,} tokens, over --seq-len {options.seq_len}")
    for name in ("steps", "batch_size", "world_size", "grad_accum"):
        expected, flag = getattr(options, name), flag_name(name)
        if expected and not manifest.run:
            yield Problem(flag[2:], f"{flag} needs a run, and this is none. Run `repeat-epochs` first")
        elif expected:
            planned = sorted({getattr(part, name) for part in ([manifest.run] if name == "steps" else manifest.phases)})
            if planned != [expected]:
                yield Problem(flag[2:], f"the run is for {flag} {' and '.join(map(str, planned))}, not {expected}")

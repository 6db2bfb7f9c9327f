"""The user's own conditions on a dataset, beyond its being undamaged."""

from collections import Counter
from collections.abc import Iterator

from varprep.base import words
from varprep.base.frozen import frozen
from varprep.model.ledger import HARMLESS, ON_REQUEST, Ledger
from varprep.model.manifest import TRAIN, Manifest
from varprep.options.declare import flag_name
from varprep.options.verify import VerifyOptions
from varprep.transforms.source_summary import phase_ledgers
from varprep.verification.accounts import whole_ledger
from varprep.verification.problems import Problem
from varprep.verification.rejoined_examples import Census


@frozen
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
    records, lost = _count_lost(ledger).whole, (ledger.all_dropped - ledger.removed).examples
    dropped = min(max(ledger.wanted.examples - census.examples, 0), lost)
    return {
        **({"fill": Share(train["cells"] - train["padding"], train["cells"])} if manifest.rows else {}),
        "dropped": Share(ledger.bad_records + dropped, records),
        "cut": Share(min(census.incomplete, ledger.cut.examples + lost - dropped), census.examples),
        "hashed": Share(census.hashed_tokens, census.held_tokens),
    }


def reported(measured: dict[str, Share], manifest: Manifest) -> dict[str, float]:
    """The fractions. A joined run may hold an example whole in one phase and cut in another, so the worst counts."""
    fractions = {name: share.fraction for name, share in measured.items()}
    for phase in manifest.run.joined if manifest.run else ():
        if phase.selection:
            ledger = Ledger.sum([draw.ledger for draw in phase.selection.draws])
            fractions["dropped"] = max(fractions["dropped"], _count_lost(ledger).fraction)
            fractions["cut"] = max(fractions["cut"], _cut(ledger).fraction)
    return fractions


def _count_lost(ledger: Ledger) -> Share:
    """The bad records and the examples that were lost. What the user asked to remove is no loss."""
    return Share(ledger.bad_records + ledger.lost.examples, ledger.bad_records + ledger.wanted.examples)


def _cut(ledger: Ledger) -> Share:
    return Share(ledger.cut.examples, ledger.wanted.examples - ledger.lost.examples)


def _trained_cut(ledger: Ledger) -> Share:
    return Share(ledger.cut.trained, ledger.wanted.trained)


def _source_ledgers(manifest: Manifest) -> list[tuple[str, Ledger]]:
    """Each source in all splits, or in each phase of a joined run."""
    if manifest.run and manifest.run.joined:
        return phase_ledgers(manifest, manifest.splits[TRAIN].ledger)
    return phase_ledgers(manifest, whole_ledger(manifest))


def check_shares(measured: dict[str, Share], manifest: Manifest, options: VerifyOptions) -> Iterator[Problem]:
    if options.min_fill is not None:
        if (fill := measured.get("fill")) is None:
            message = "--min-fill needs rows, and these are examples. Run `pack` or `pad` first"
            yield Problem("min-fill", message, could_check=False)
        elif fill.fraction < options.min_fill:
            yield Problem("min-fill", f"tokens fill {fill} cells of train, under --min-fill {options.min_fill}")
    named = [(f" of {name}", ledger) for name, ledger in _source_ledgers(manifest)]
    named = named if len(named) > 1 else []
    if options.max_dropped is not None:
        whole = whole_ledger(manifest)
        found = [(measured["dropped"], "", whole), *((_count_lost(ledger), whose, ledger) for whose, ledger in named)]
        share, whose, ledger = max(found, key=lambda entry: entry[0].fraction)
        reasons = {why: count for why, count in ledger.skipped.items() if why not in HARMLESS}
        reasons |= {why: count.examples for why, count in ledger.dropped.items() if why not in ON_REQUEST}
        if share.fraction > options.max_dropped:
            listed = ", ".join(f"{count:,} ({why})" for why, count in reasons.items())
            fault = f"{share} records{whose} were dropped, over --max-dropped {options.max_dropped}: {listed}"
            yield Problem("max-dropped", fault)
    if options.max_cut is not None:
        cuts = (
            [] if named else [(measured["cut"], "examples"), (_trained_cut(whole_ledger(manifest)), "trained tokens")]
        )
        cuts += [(_cut(ledger), f"examples{whose}") for whose, ledger in named]
        cuts += [(_trained_cut(ledger), f"trained tokens{whose}") for whose, ledger in named]
        share, what = max(cuts, key=lambda entry: entry[0].fraction)
        if share.fraction > options.max_cut:
            yield Problem("max-cut", f"{share} {what} were cut, over --max-cut {options.max_cut}")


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

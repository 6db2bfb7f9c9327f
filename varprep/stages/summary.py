"""What the summaries of several stages share."""

from collections.abc import Iterator

from varprep.base import large, words
from varprep.base.arrays import total
from varprep.data.contents import Contents, Split
from varprep.data.history import held_out_before
from varprep.data.manifest import VALIDATION, Manifest, SplitFacts
from varprep.data.passes import passes_of

MANY_PASSES = 4
_SEEN = {"never": "unseen", "once": "seen once", "twice": "seen twice", "more": "seen three times or more"}


def fullness(split: Split, facts: SplitFacts, manifest: Manifest) -> str:
    cells = total(split.cells) * manifest.row_sides
    return f"{words.percent(cells - facts.padding, cells)} full"


def leaked_examples(contents: Contents) -> int:
    """The validation examples whose ids are also in train."""
    validation = contents.splits.get(VALIDATION)
    return int(large.isin(validation.pieces.hash, contents.train.pieces.hash).sum()) if validation else 0


def with_passes(run: Contents) -> Contents:
    """With a line for each source on how often its tokens are seen, and the warnings about a run's repeats."""
    manifest = run.manifest
    for source, (passes, how) in zip(manifest.sources, _passes(run), strict=True):
        run = run.noting(f"  {source.name}: {words.counted(source.epochs, 'epoch')}{how}")
        if len(manifest.sources) > 1 and round(passes, 2) > MANY_PASSES:
            run = run.warning(
                f"{source.name} is trained {words.decimal(passes)} times in all. "
                "Lower its weight, or shorten the run. `mix --max-passes` sets a limit."
            )
    held = large.unique(held_out_before(run))
    if len(held) and (leaked := int(large.isin(held, run.train.stored(run.train.pieces.hash)).sum())):
        run = run.warning(
            f"this run trains {words.counted(leaked, 'example')} that an earlier one held out for validation. "
            "Pass --after to `split` too."
        )
    return run


def _passes(run: Contents) -> Iterator[tuple[float, str]]:
    """Matching a whole history again would take longer than planning did, so that is left to `join` and `stats`."""
    manifest = run.manifest
    if manifest.history and not (manifest.run and manifest.run.joined):
        for number, source in enumerate(manifest.sources):
            before = sum(pool.passes[number] for pool in manifest.pools)
            yield source.epochs + before, f", after {words.decimal(before)} in earlier steps" * bool(before)
        return
    for passes in passes_of(run):
        shares = [f"{words.percent(share, 1)} {_SEEN[name]}" for name, share in passes.shares.items() if share]
        yield passes.mean, f"; {'with earlier runs, ' * bool(manifest.history)}its tokens are {', '.join(shares)}"

"""What formats 1 and 2 lack, worked out when a dataset of theirs is loaded."""

import dataclasses

from varprep.model.contents import Contents, Split
from varprep.model.ledger import Count, Ledger
from varprep.model.manifest import TRAIN, Manifest, Mixture, Portion


def with_source_ledgers(contents: Contents) -> Contents:
    """They count neither trained tokens nor each source, so a source begins with what it was known to have.

    A blend that repeats a source gets the weights that it holds, so that a run is drawn by them.
    """
    manifest = contents.manifest
    splits = {name: split.replace(ledger=_ledger(split, name, manifest)) for name, split in contents.splits.items()}
    if manifest.run is None and contents.train.ledger.copied:
        portions = tuple(Portion(s.name, s.tokens, sources=(number,)) for number, s in enumerate(manifest.sources))
        contents = contents.declaring(
            mixture=Mixture(portions, tokens=contents.train.ledger.kept.tokens, is_drawn=True)
        )
    return contents.replace(splits=splits)


def _ledger(split: Split, name: str, manifest: Manifest) -> Ledger:
    own = {}
    for number, stored in split.stored_counts().items():
        source = manifest.sources[number]
        read = _divided(stored, source.epochs) if name == TRAIN else stored
        epoch = _divided(stored, source.epochs / (source.passes or 1)) if name == TRAIN and manifest.run else stored
        own[number] = Ledger(read=read).as_blend(epoch, read).as_run(stored, epoch)
    whole = Ledger.of_sources(own)
    names = ("read", "copied", "unused", "repeated", "unscheduled")
    trained = {entry: getattr(split.ledger, entry) + Count(trained=getattr(whole, entry).trained) for entry in names}
    return dataclasses.replace(split.ledger, sources=own, **trained)


def _divided(count: Count, times: float) -> Count:
    return Count(*(round(figure / (times or 1)) for figure in dataclasses.astuple(count)))

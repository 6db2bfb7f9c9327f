"""Keep what an SQL condition allows."""

import contextlib
import dataclasses

import numpy as np

from varprep.base import words
from varprep.base.arrays import Ints
from varprep.curate.conditions import NULL, TRUE, Condition, hidden_columns
from varprep.model.contents import Contents
from varprep.model.ledger import FILTERED
from varprep.model.manifest import TRAIN, Manifest
from varprep.options.curating import FilterOptions
from varprep.runtime.resources import Resources
from varprep.transforms import removing
from varprep.transforms.withdrawing import withdraw


def check(manifest: Manifest, options: FilterOptions) -> None:
    Condition(options.where, manifest).check()


def apply(contents: Contents, options: FilterOptions, resources: Resources) -> Contents:
    removing.check_rejects(contents, options, resources)
    verdicts = {name: _verdicts(contents, name, options.where, resources) for name in contents.splits}
    remedy = "Check --where."
    if (verdicts[TRAIN] == TRUE).any():
        remedy = "To leave it as it is, add `or split = 'validation'` to --where."
    kept = {name: given == TRUE for name, given in verdicts.items()}
    if contents.manifest.rows:
        result = withdraw(contents.as_rows(), kept, options, remedy)
    else:
        removals = {name: [removing.Removed(FILTERED, np.flatnonzero(~stays))] for name, stays in kept.items()}
        result = removing.remove_examples(contents, removals, options, remedy)
    for name in hidden_columns(contents.manifest):
        result = result.with_message(f"in --where, {name} is the kept column of that name")
    if unknown := sum(int(np.count_nonzero(given == NULL)) for given in verdicts.values()):
        result = result.with_warning(
            f"removed {words.counted(unknown, 'example')} for which --where is null, since a column has no value. "
            "To keep those, add `or COLUMN is null`."
        )
    return result


def _verdicts(contents: Contents, split: str, where: str, resources: Resources) -> Ints:
    pieces = contents.splits[split].pieces
    parts = list(pieces.chunks())
    condition = Condition(where, dataclasses.replace(contents.manifest, splits={}))
    verdicts = pieces.new_column(np.int8)
    with contextlib.closing(resources.executor.map(condition, ((pieces[part], split) for part in parts))) as results:
        for part, result in zip(parts, results, strict=True):
            verdicts[part] = result
    return verdicts

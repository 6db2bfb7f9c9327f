"""The weights of records, which `--weight-column` names."""

from collections.abc import Sequence

import numpy as np

from varprep.base.arrays import Ints
from varprep.encode.encoded import Tally
from varprep.encode.records.field_values import Record, key_for, list_names, required_field, weight_of
from varprep.errors import RecordError, UsageError
from varprep.model.kinds import kind_named
from varprep.model.ledger import ZERO_WEIGHT

WEIGHTLESS = RecordError(ZERO_WEIGHT, "")
"""Keeps a record from being encoded. It is left out as an empty record is, and is no fault."""


def check_weight_column(name: str, sample: Sequence[Record], kind: str) -> None:
    if not kind_named(kind).has_token_loss:
        noun = kind_named(kind).noun
        raise UsageError(f"--weight-column is for text and supervised examples: no trainer would apply it to {noun}.")
    if not any(key_for(name, record) for record in sample):
        raise UsageError(f"--weight-column {name}: no such column. The first record has {list_names(sample[0])}.")


def read_weights(name: str, records: Sequence[Record], tally: Tally) -> Ints:
    """Each record's weight. One that has none, a wrong one or 0 is tallied."""
    weights = np.ones(len(records), np.float32)
    for index, record in enumerate(records):
        try:
            weights[index] = weight = weight_of(required_field(record, name), repr(name))
        except RecordError as error:
            tally.bad.setdefault(index, error)
        else:
            if not weight:
                tally.bad.setdefault(index, WEIGHTLESS)
    return weights

"""The label of each record, for a kind of example that has one."""

from collections.abc import Sequence

import numpy as np

from varprep.base import words
from varprep.base.arrays import Ints
from varprep.encode.encoded import Tally
from varprep.encode.records.field_values import Record, fold, required_field
from varprep.encode.records.shapes import RecordSchema
from varprep.errors import RecordError
from varprep.model.kinds import kind_named
from varprep.model.pieces import DTYPES


def read_labels(schema: RecordSchema, records: Sequence[Record], tally: Tally) -> Ints | None:
    """Each record's label as its number, or None without labels. A record with none, or an unknown one, is tallied."""
    if (name := schema.label) is None:
        return None
    kind, labels = kind_named(schema.kind), np.zeros(len(records), DTYPES["label"])
    numbers = {spelling: number for spelling, number in kind.labels.items() if spelling not in schema.neutral}
    for index, record in enumerate(records):
        try:
            schema.check(record)
            if fold(value := required_field(record, name)) not in numbers:
                wanted = words.either(kind.label_names.values())
                raise RecordError("wrong label", f"{name!r} is {str(value)[:40]!r}, not {wanted}. Fix the record.")
            labels[index] = numbers[fold(value)]
        except RecordError as error:
            tally.bad.setdefault(index, error)
    return labels

"""Tries the flags that a refusal proposes, so that an error names only those with which its record is trained.

The flags must also suit the input's first records, since those decide how all are read. A record may have several
faults, which are reported one at a time: a remedy works if the remedies for the later faults then do.
"""

import math
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol

from varprep.encode.records.field_values import Record
from varprep.encode.records.refusals import Refusal, Remedy
from varprep.encode.records.shapes import keys_and_types
from varprep.errors import RecordError, VarprepError
from varprep.options.encoding import EncodeOptions

_CHECKED_IN_A_BLOCK = 8  # bad records. The run stops at the first, unless bad records are skipped.
_TRIES_FOR_A_REMEDY = 16
_LAYOUTS = 6
_REPRESENTATIVES = 20
_MOST_BYTES = 1 << 18


class FaultFinder(Protocol):
    def faults(self, records: Sequence[Record]) -> dict[int, RecordError]:
        """The error of each record that would not be trained, by its index."""


def representatives(sample: Sequence[Record]) -> tuple[Record, ...]:
    """A few records with the commonest keys and types, in about the shares that these have in the sample.

    Every worker gets them, so there are none if they are large.
    """
    layouts = list(map(keys_and_types, sample))
    chosen: list[Record] = []
    for layout, count in Counter(layouts).most_common(_LAYOUTS):
        chosen += [sample[layouts.index(layout)]] * math.ceil(_REPRESENTATIVES * count / len(sample))
    return tuple(chosen) if len(pickle.dumps(chosen)) <= _MOST_BYTES else ()


class RemedyCheck:
    """Serves one block, so that its messages don't depend on which worker had which blocks."""

    def __init__(
        self,
        options: EncodeOptions,
        first_records: Sequence[Record],
        make_encoder: Callable[[Sequence[Record], EncodeOptions], FaultFinder],
    ) -> None:
        self._options, self._first_records, self._make_encoder = options, first_records, make_encoder
        self._encoders: dict[str, tuple[FaultFinder, set[int]]] = {}

    def add_remedies(self, bad: dict[int, RecordError], records: Sequence[Record]) -> None:
        """Replace the first refusals by errors that name the flags which work."""
        refusals = [(index, error) for index, error in sorted(bad.items()) if isinstance(error, Refusal)]
        for index, refusal in refusals[:_CHECKED_IN_A_BLOCK]:
            working = [remedy for remedy in refusal.remedies if self._works(remedy, refusal, records[index])]
            bad[index] = refusal.offering(working, self._options)

    def _works(self, remedy: Remedy, refusal: Refusal, record: Record) -> bool:
        # A remedy that needs another one for the same fault has done nothing.
        alternatives = [other.changes for other in refusal.remedies]
        waiting, tried = [remedy.applied_to(self._options)], [self._options]
        while waiting and len(tried) <= _TRIES_FOR_A_REMEDY:
            if (options := waiting.pop()) in tried:
                continue
            tried.append(options)
            try:
                encoder, refused = self._encoder(options, record)
            except VarprepError:  # the flags don't go together, or don't suit the first records
                continue
            fault = encoder.faults([record]).get(0)
            if fault is None and refused <= self._refused_before(record):
                return True
            if isinstance(fault, Refusal):
                waiting += [later.applied_to(options) for later in fault.remedies if later.changes not in alternatives]
        return False

    def _refused_before(self, record: Record) -> set[int]:
        try:
            return self._encoder(self._options, record)[1]
        except VarprepError:
            return set()

    def _encoder(self, options: EncodeOptions, record: Record) -> tuple[FaultFinder, set[int]]:
        """The encoder that these options give, and which of the distinct first records it refuses."""
        if not self._first_records:
            return self._make_encoder([record], options), set()
        if (key := repr(options)) not in self._encoders:
            encoder = self._make_encoder(self._first_records, options)
            distinct = list({id(one): one for one in self._first_records}.values())
            self._encoders[key] = encoder, set(encoder.faults(distinct))
        return self._encoders[key]

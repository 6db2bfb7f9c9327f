"""Gathers the tokenized blocks of `tokenize` into splits."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from varprep.errors import VarprepError
from varprep.model.channels import WEIGHTS
from varprep.model.contents import Split
from varprep.model.ledger import Ledger
from varprep.model.manifest import TRAIN, VALIDATION, Manifest
from varprep.model.pieces import GrowingPieces
from varprep.model.tokens import ScratchTokens, Tokens
from varprep.read import Inputs
from varprep.stages.tokenize import reading
from varprep.stages.tokenize.blocks import Part
from varprep.stages.tokenize.parts import Share


@dataclass
class _Tally:
    """What the parts of one split have brought so far."""

    pieces: GrowingPieces = field(default_factory=GrowingPieces)
    segments: list[ScratchTokens] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    examples: int = 0
    address: int = 0


class Collector:
    """Takes the parts in order, and gives their records the lines and numbers that they have in the whole."""

    def __init__(self, inputs: Inputs, head: Manifest, skip_bad: bool, shares: Sequence[Share] = ()) -> None:
        self.sources, self._train_files = inputs.sources, len(inputs.train)
        self.tallies = {TRAIN: _Tally()} | ({VALIDATION: _Tally()} if inputs.validation else {})
        self.records, self.lines = [0] * len(self.sources), [0] * len(self.sources)
        self.digests: list[list[str]] = [[] for _ in self.sources]
        self.counts: Counter[str] = Counter()
        self.skipped: list[dict[str, object]] = []
        self.reused, self.shares = 0, {share.file: share for share in shares}
        self.manifest, self._skip_bad = head, skip_bad
        """The head, and the weights once a part has brought some."""

    def split_of(self, file: int) -> str:
        return TRAIN if file < self._train_files else VALIDATION

    def add(self, file: int, part: Part) -> Split:
        """Gives the part's examples as a split of their own."""
        source, tally, first_line = self.sources[file], self.tallies[self.split_of(file)], self.lines[file]
        for fault in part.bad:
            if not self._skip_bad:
                before = self.shares[file].lines_before() if file in self.shares else 0
                raise reading.bad_record(source, before + first_line + fault.line, fault)
            self.skipped.append({"file": source.name, **dataclasses.asdict(fault), "line": first_line + fault.line})
        first_example = sum(each.examples for each in self.tallies.values())
        pieces = part.pieces(first_line=first_line, first_example=first_example, file=file)
        alone = Split(pieces, Tokens([part.segment], part.segment.channels), Ledger(), first_row=tally.examples)
        tally.pieces.append(pieces.shifted(tally.address))
        tally.segments.append(part.segment)
        if WEIGHTS in part.segment.channels:
            self.manifest = self.manifest.with_weights()
        tally.skipped += Counter(fault.reason for fault in part.bad) + Counter(part.harmless)
        tally.examples += len(pieces)
        tally.address += alone.tokens.end
        self.records[file] += (
            len(pieces) - int(np.count_nonzero(pieces.sibling)) + len(part.bad) + sum(part.harmless.values())
        )
        self.lines[file] += part.span
        self.digests[file].append(part.digest)
        self.counts.update(part.counts)
        self.reused += part.reused
        return alone

    def split(self, name: str) -> Split:
        tally = self.tallies[name]
        if not tally.examples:
            first = self.sources[0 if name == TRAIN else self._train_files].name
            cause = f"every record was skipped ({by_reason(tally.skipped)})" if tally.skipped else "it has no records"
            raise VarprepError(f"{first} gives no {name} example: {cause}. Check the file and the column options.")
        pieces = tally.pieces.finish()
        extra = int(np.count_nonzero(pieces.sibling))
        records = len(pieces) - extra + tally.skipped.total()
        ledger = Ledger(records=records, skipped=dict(tally.skipped), read=pieces.count(), extra_examples=extra)
        return Split(pieces, Tokens(tally.segments, self.manifest.channels), Ledger() + ledger)


def by_reason(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} ({reason})" for reason, count in counts.items())

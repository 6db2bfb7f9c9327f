"""Gathers the tokenized blocks of `tokenize` into splits."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from varprep.base.arrays import Ints, starts_of
from varprep.errors import VarprepError
from varprep.model.channels import WEIGHTS
from varprep.model.contents import Split
from varprep.model.images import ImageBuffer
from varprep.model.ledger import Ledger
from varprep.model.manifest import TRAIN, VALIDATION, Manifest
from varprep.model.pieces import GrowingPieces
from varprep.model.tokens import TokenBuffer, Tokens
from varprep.read import Inputs
from varprep.stages.tokenize import reading
from varprep.stages.tokenize.blocks import Member, TokenizedBlock
from varprep.stages.tokenize.parts import FileShare


@dataclass
class _GrowingSplit:
    """What the parts of one split have brought so far."""

    pieces: GrowingPieces = field(default_factory=GrowingPieces)
    buffers: list[TokenBuffer] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    examples: int = 0
    address: int = 0


class Collector:
    """Takes the parts in order, and gives their records the lines and numbers that they have in the whole."""

    def __init__(self, inputs: Inputs, head: Manifest, skip_bad: bool, shares: Sequence[FileShare] = ()) -> None:
        self.sources, self._train_files = inputs.sources, len(inputs.train)
        self.tallies = {TRAIN: _GrowingSplit()} | ({VALIDATION: _GrowingSplit()} if inputs.validation else {})
        self.records, self.lines = [0] * len(self.sources), [0] * len(self.sources)
        self.digests: list[list[str]] = [[] for _ in self.sources]
        self.counts: Counter[str] = Counter()
        self.skipped: list[dict[str, object]] = []
        self.blocks = self.reused = 0
        self.images: list[ImageBuffer] = []
        self.shares = {share.file: share for share in shares}
        self.manifest, self._skip_bad = head, skip_bad
        """The head, and the weights or the images once a part has brought some."""

    def split_of(self, file: int) -> str:
        return TRAIN if file < self._train_files else VALIDATION

    def add(self, file: int, part: TokenizedBlock) -> Split:
        """Gives the part's examples as a split of their own."""
        tally, place_of = self.tallies[self.split_of(file)], self._placing(file, part.members)
        bad_files, bad_lines = np.broadcast_arrays(*place_of(np.array([fault.line for fault in part.bad], np.int64)))
        for fault, own, line in zip(part.bad, bad_files.tolist(), bad_lines.tolist(), strict=True):
            if not self._skip_bad:
                before = self.shares[own].lines_before() if own in self.shares else 0
                raise reading.bad_record(self.sources[own], before + line, fault)
            self.skipped.append({"file": self.sources[own].name, **dataclasses.asdict(fault), "line": line})
        pieces = part.pieces(sum(each.examples for each in self.tallies.values()), place_of)
        alone = Split(pieces, Tokens([part.buffer], part.scratch.channels), Ledger(), first_row=tally.examples)
        tally.pieces.append(pieces.with_addresses_shifted(tally.address))
        tally.buffers.append(part.buffer)
        if WEIGHTS in part.scratch.channels:
            self.manifest = self.manifest.with_weights()
        if part.images:
            self.images.append(part.images)
            self.manifest = dataclasses.replace(self.manifest, images=part.image_settings)
        tally.skipped += Counter(fault.reason for fault in part.bad) + Counter(part.harmless)
        tally.examples += len(pieces)
        tally.address += alone.tokens.end
        self.counts.update(part.counts)
        if any(member.span for member in part.members):  # a long record leaves the blocks after its first empty
            self.blocks += 1
            self.reused += part.reused
        return alone

    def _placing(self, first_file: int, members: Sequence[Member]) -> Callable[[Ints], tuple[Ints | int, Ints]]:
        """Count a block's members in their files. The result gives the file and the line for lines of the block."""
        files, lines_before = [first_file + member.file for member in members], []
        for file, member in zip(files, members, strict=True):
            lines_before.append(self.lines[file])
            self.lines[file] += member.span
            self.records[file] += member.records
            self.digests[file].append(member.digest)
        starts = starts_of(np.array([member.span for member in members]))
        shifts, numbers = np.array(lines_before) - starts, np.array(files)

        def place_of(lines: Ints) -> tuple[Ints | int, Ints]:
            if len(files) == 1:
                return files[0], lines + lines_before[0]
            member = np.searchsorted(starts, lines) - 1
            return numbers[member], lines + shifts[member]

        return place_of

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
        return Split(pieces, Tokens(tally.buffers, self.manifest.channels), Ledger() + ledger)


def by_reason(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} ({reason})" for reason, count in counts.items())

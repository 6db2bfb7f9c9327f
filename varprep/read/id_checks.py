"""Whether the numbers in a file are ids of this tokenizer, in the type that they were written in.

A wrong type or tokenizer spoils the ids that look right too, so these faults stop the run and are never skipped.
"""

from typing import Literal

import numpy as np

from varprep.base.arrays import Ints
from varprep.base.frozen import frozen
from varprep.errors import VarprepError
from varprep.read.blocks import IdRange

_UNSIGNED = ("uint64", "uint32", "uint16", "uint8")
_LARGEST_UPPER_HALF = 15  # no vocabulary has 2**20 tokens
_TELLING = 16
"""So many ids, or documents, don't follow a pattern by chance."""


@frozen
class IdCheck:
    name: str
    vocabulary: IdRange
    type_from: Literal["header", "size", "options"]
    """What gave the ids' type: a header, which Megatron has in its index; the file's size over its index's count of
    tokens; or `--token-type` and its default."""

    def check_ids(self, ids: Ints, first_token: int) -> None:
        unsigned = ids.view(f"<u{ids.itemsize}")  # so that a negative id is a large one
        if not len(ids):
            return
        if self.type_from != "header" and (wider := self._wider_type(ids, first_token)):
            if self.type_from == "size":
                raise VarprepError(
                    f"{self.name}: it is cut off, and shorter than its index. Download or copy it again."
                )
            raise VarprepError(
                f"{self.name}: its ids are {wider}, since as {ids.dtype.name} they alternate with zeros or small "
                f"numbers. Pass --token-type {wider}."
            )
        most = min(self.vocabulary.size - 1, np.iinfo(ids.dtype).max)
        if unsigned.max() > most:
            place = int(np.argmax(unsigned > most))
            raise VarprepError(
                f"{self.name} token {first_token + place + 1:,}: the id {ids[place]} is not among the tokenizer's "
                f"{self.vocabulary.size:,}. {self._remedy(ids)}"
            )

    def check_last_ids(self, ids: Ints, lengths: Ints) -> None:
        """An id that ends every document and is nowhere else was the EOS of whoever wrote them."""
        lasts = ids[np.cumsum(lengths[lengths > 0]) - 1]
        special = self.vocabulary.special_ids
        if special is None or len(lasts) < _TELLING or int(lasts[0]) in special or (lasts != lasts[0]).any():
            return
        if np.count_nonzero(ids == lasts[0]) == len(lasts):
            raise VarprepError(
                f"{self.name}: its documents end with the id {lasts[0]}, which is ordinary text to this tokenizer, "
                f"whose EOS is {self.vocabulary.eos_id}. Name the --tokenizer that made these ids, or its --eos-token."
            )

    def _wider_type(self, ids: Ints, first_token: int) -> str | None:
        """The halves of wider ids are valid ids too. But two real ids side by side make a number far too large."""
        for name in _UNSIGNED[: _UNSIGNED.index(f"uint{8 * ids.itemsize}")]:
            share = np.dtype(name).itemsize // ids.itemsize
            aligned = ids[-first_token % share :]
            wide = aligned[: len(aligned) - len(aligned) % share].view(name)
            if not len(wide) or wide[:_TELLING].max() >= self.vocabulary.size or wide.max() >= self.vocabulary.size:
                continue
            if np.count_nonzero(wide) >= _TELLING or (wide.any() and wide[-1] == self.vocabulary.eos_id):
                return name
        return None

    def _are_ids(self, numbers: Ints) -> bool:
        """Whether they are in the vocabulary, and every second one is more than the upper half of another's id."""
        return bool(numbers.max() < self.vocabulary.size and numbers[1::2].max() > _LARGEST_UPPER_HALF)

    def _remedy(self, ids: Ints) -> str:
        remedy = "Name the --tokenizer that made these ids"
        if self.type_from != "options":
            return f"{remedy}."
        for name in ("uint32", "uint16"):
            if np.dtype(name).itemsize < ids.itemsize and self._are_ids(ids.view(name)):
                return f"The file reads well as {name}: pass --token-type {name}."
        return f"{remedy}, and their --token-type if that is not {ids.dtype.name}."

"""The indexes that say where the documents of a file of tokens lie: Megatron's, datatrove's and OLMo's."""

import struct
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from varprep.base import files
from varprep.base.arrays import Ints
from varprep.base.frozen import frozen
from varprep.errors import VarprepError
from varprep.read import companions
from varprep.read.opening import file_changed_error, read_errors

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, entries of the document table
_MEGATRON_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_DOCUMENTS_AT_ONCE = 1 << 18


class DocumentIndex(Protocol):
    @property
    def documents(self) -> int: ...

    @property
    def token_type(self) -> str | None:
        """The NumPy type of the ids, if the index states it."""

    def bounds(self, first: int, stop: int) -> Ints:
        """The token at which each of these documents starts, and then the one at which the last ends."""

    def only(self, first: int, stop: int) -> "DocumentIndex":
        """An index that is small to send to a worker, and answers for these documents."""


def open_index(path: str) -> DocumentIndex:
    with read_errors(path, files.redact(path)):
        if companions.is_megatron_index(path):
            return _MegatronIndex.open(path)
        if path.lower().endswith(companions.DATATROVE_INDEX):
            return _DatatroveIndex.open(path)
        return _ListedIndex.of_olmo(path)


def all_bounds(index: DocumentIndex) -> Iterator[tuple[int, Ints]]:
    """The bounds of some documents at a time, each time with the number of the first."""
    for first in range(0, index.documents, _DOCUMENTS_AT_ONCE):
        yield first, index.bounds(first, min(first + _DOCUMENTS_AT_ONCE, index.documents))


@frozen
class _MegatronIndex:
    """After the header come the length of each sequence, its byte offset, and the first sequence of each document."""

    path: str
    token_type: str
    sequences: int
    documents: int
    has_documents: bool
    """Some writers never end a document. Each sequence is then one, as it is to Megatron's `GPTDataset`."""

    @classmethod
    def open(cls, path: str) -> "_MegatronIndex":
        name, size = files.redact(path), files.size(path) or 0
        if size < _MEGATRON_HEADER.size:
            raise _damage_error(path, "it is cut off")
        magic, version, code, sequences, entries = _MEGATRON_HEADER.unpack(files.read(path, 0, _MEGATRON_HEADER.size))
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
            raise VarprepError(
                f"{name}: this is not Megatron's index of integer ids in the mmap format. "
                "To part the .bin file at EOS, move this one away and pass --format tokens."
            )
        expected = _MEGATRON_HEADER.size + 12 * sequences + 8 * entries
        if sequences and size == expected + sequences:
            raise VarprepError(f"{name}: this is a multimodal dataset, whose sequences need not be text. Leave it out.")
        if size != expected:
            raise _damage_error(path, f"it has {size:,} bytes where its header states {expected:,}")
        last = int(_numbers(path, "<i8", expected - 8, 1)[0]) if entries else 0
        if last not in (0, sequences):
            raise _damage_error(path, f"its documents end at sequence {last:,} of {sequences:,}")
        return cls(path, _MEGATRON_TYPES[code], sequences, entries - 1 if last else sequences, last > 0)

    def bounds(self, first: int, stop: int) -> Ints:
        lengths_at, size = _MEGATRON_HEADER.size, np.dtype(self.token_type).itemsize
        offsets_at, documents_at = lengths_at + 4 * self.sequences, lengths_at + 12 * self.sequences
        edges = np.arange(first, stop + 1)
        if self.has_documents:
            edges = _numbers(self.path, "<i8", documents_at + 8 * first, len(edges))
            if (np.diff(edges, prepend=0, append=self.sequences) < 0).any() or (first == 0 and edges[0]):
                raise _damage_error(self.path, "its documents are out of order")
        low, high = max(int(edges[0]) - 1, 0), int(edges[-1])  # with the one before, so that every offset is checked
        lengths = _numbers(self.path, "<i4", lengths_at + 4 * low, high - low).astype(np.int64)
        offsets = _numbers(self.path, "<i8", offsets_at + 8 * low, high - low)
        bounds = np.cumsum(np.append(offsets[0] // size if low else 0, lengths))
        if (lengths < 0).any() or bounds[0] < 0 or not np.array_equal(bounds[:-1] * size, offsets):
            raise _damage_error(self.path, "its sequences don't lie end to end")
        return bounds[edges - low]

    def only(self, first: int, stop: int) -> "_MegatronIndex":
        return self


@frozen
class _DatatroveIndex:
    """The token at which each document ends, as uint64."""

    path: str
    documents: int
    token_type = None

    @classmethod
    def open(cls, path: str) -> "_DatatroveIndex":
        documents, rest = divmod(files.size(path) or 0, 8)
        if rest:
            raise _damage_error(path, "it is cut off")
        return cls(path, documents)

    def bounds(self, first: int, stop: int) -> Ints:
        if first:
            bounds = _numbers(self.path, "<i8", 8 * (first - 1), stop - first + 1)
        else:
            bounds = np.append(0, _numbers(self.path, "<i8", 0, stop))
        if (np.diff(bounds, prepend=0) < 0).any():
            raise _damage_error(self.path, "its documents are out of order")
        return bounds

    def only(self, first: int, stop: int) -> "_DatatroveIndex":
        return self


@frozen
class _ListedIndex:
    """An index in memory, for a format that can be read only from its start."""

    first: int
    listed: Ints
    token_type = None

    @classmethod
    def of_olmo(cls, path: str) -> "_ListedIndex":
        """A gzipped CSV file with no header, whose first columns are each document's start and end."""
        import pyarrow as pa
        from pyarrow import csv

        from varprep.base import arrow

        columns = {"f0": pa.int64(), "f1": pa.int64()}
        try:
            with files.open_read(path) as file:
                table = csv.read_csv(
                    pa.input_stream(file, compression="gzip"),
                    csv.ReadOptions(autogenerate_column_names=True, use_threads=False),
                    csv.ParseOptions(newlines_in_values=True),
                    csv.ConvertOptions(include_columns=list(columns), column_types=columns, null_values=[]),
                )
        except (pa.ArrowException, OSError) as error:
            raise _damage_error(path, " ".join(str(error).split())[:200]) from error
        starts, ends = (arrow.numbers(column.combine_chunks()) for column in table.columns)
        bounds = np.append(0, ends)
        if not np.array_equal(starts, bounds[:-1]) or (ends < starts).any():
            raise _damage_error(path, "its documents don't lie end to end")
        return cls(0, bounds)

    @property
    def documents(self) -> int:
        return self.first + len(self.listed) - 1

    def bounds(self, first: int, stop: int) -> Ints:
        return self.listed[first - self.first : stop - self.first + 1]

    def only(self, first: int, stop: int) -> "_ListedIndex":
        return _ListedIndex(first, self.bounds(first, stop))


def _numbers(path: str, dtype: str, offset: int, count: int) -> Ints:
    size = count * np.dtype(dtype).itemsize
    with read_errors(path, files.redact(path)):
        data = files.read(path, offset, offset + size) if size else b""
    if len(data) != size:
        raise file_changed_error(files.redact(path))
    return np.frombuffer(data, dtype)


def _damage_error(path: str, cause: str) -> VarprepError:
    return VarprepError(f"{files.redact(path)}: the index is damaged: {cause}. Download or copy it again.")

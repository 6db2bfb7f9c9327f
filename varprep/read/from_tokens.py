"""Files of token ids, as Megatron, nanotron, OLMo, nanoGPT and llm.c have them. A record is a document.

The ids lie end to end, after a header at most. An index beside the file says where the documents are; without one,
each ends at an EOS.
"""

import io
import itertools
from collections.abc import Container, Iterator

import numpy as np

from varprep.base import digests, files
from varprep.base.arrays import Bools, Ints
from varprep.base.frozen import frozen
from varprep.encode.tokenized import TokenRecords
from varprep.errors import UsageError, VarprepError
from varprep.options.reading import COMPRESSION_SUFFIXES
from varprep.read import companions
from varprep.read.blocks import BadRecord, Block, ParsedRecords
from varprep.read.document_indexes import DocumentIndex, all_bounds, open_index
from varprep.read.id_checks import IdCheck
from varprep.read.opening import OpenedFile, file_changed_error, read_errors, too_large
from varprep.read.tokens_in_place import TokensInPlace, stamp_of

_LLM_C_TYPES = {20240520: "uint16", 20240801: "uint32"}  # by the first number of the header
_LLM_C_HEADER = 1024  # bytes
_READ_AHEAD = 1 << 16  # bytes beyond a block, in which its last document most likely ends
_UNFINISHED = "the file ends inside this document, with no EOS, so it seems to be cut off. Download or copy it again"


@frozen
class _Header:
    size: int = 0
    token_type: str | None = None
    tokens: int | None = None


@frozen
class _IdFile:
    name: str
    path: str
    offset: int
    """The bytes before the first id."""
    dtype: str
    tokens: int
    mask_path: str | None
    check: IdCheck
    limit: int
    """The bytes that one document may have."""
    stamp: object
    """None for a file at a URL, whose ids are copied so that they are fetched only once."""

    @property
    def id_size(self) -> int:
        return np.dtype(self.dtype).itemsize

    def ids(self, start: int, stop: int) -> Ints:
        data = self._read(self.path, self.offset + start * self.id_size, (stop - start) * self.id_size)
        ids = np.frombuffer(data, self.dtype)
        self.check.check_ids(ids, start)
        return ids

    def loaded(self, size: int, start: int, ids: Ints, lengths: Ints, *, is_cut: bool = False) -> "_Documents":
        mask = np.frombuffer(self._read(self.mask_path, start, len(ids)), np.uint8) if self.mask_path else None
        if mask is not None and mask.max(initial=0) > 1:
            raise VarprepError(f"{files.redact(str(self.mask_path))}: a loss mask holds only 0 and 1. Write it again.")
        place = TokensInPlace(self.path, self.offset + start * self.id_size, len(ids), self.dtype, self.stamp)
        eos_id, trained = self.check.vocabulary.eos_id, None if mask is None else mask.view(bool)
        return _Documents(size, ids, lengths, trained, eos_id, is_cut, place if self.stamp else None)

    def _read(self, path: str, offset: int, size: int) -> bytes:
        with read_errors(path, self.name):
            data = files.read(path, offset, offset + size) if size else b""
        if len(data) != size:
            raise file_changed_error(self.name)
        return data


@frozen
class _Documents:
    """A loaded block."""

    size: int
    ids: Ints
    lengths: Ints
    mask: Bools | None
    eos_id: int
    is_cut: bool
    """Whether the file was cut off in the last of them."""
    in_place: TokensInPlace | None

    @property
    def held(self) -> int:
        return self.ids.nbytes

    @property
    def digest(self) -> str:
        return digests.of_bytes(self.ids, self.lengths.astype("<i8"), b"" if self.mask is None else self.mask)

    @property
    def parsing(self) -> str:
        return repr(("tokens", self.ids.dtype.name, len(self.ids), self.is_cut, self.in_place is None))

    def parse(self, columns: Container[str] | None = None) -> ParsedRecords:
        count = len(self.lengths)
        records, good = TokenRecords.of(self.ids, self.lengths, self.mask, self.eos_id), count - self.is_cut
        bad = [BadRecord(count, "cut off", _UNFINISHED, good)] if self.is_cut else []
        return ParsedRecords(records[:good], np.arange(1, good + 1), bad, count)


@frozen
class _IndexedBlock:
    size: int
    file: _IdFile
    index: DocumentIndex
    documents: range

    def load(self) -> _Documents:
        bounds = self.index.bounds(self.documents.start, self.documents.stop)
        start, lengths = int(bounds[0]), np.diff(bounds)
        ids = self.file.ids(start, int(bounds[-1]))
        if self.documents.start == 0:
            self.file.check.check_last_ids(ids, lengths)
        return self.file.loaded(self.size, start, ids, lengths)


@frozen
class _BlockPartedAtEos:
    """The documents that start among some tokens."""

    size: int
    file: _IdFile
    tokens: range
    is_whole: bool
    """The file need not end in EOS: a header shows that nothing is missing, or an EOS starts each document."""

    def load(self) -> _Documents:
        file, eos_id, low = self.file, self.file.check.vocabulary.eos_id, max(self.tokens.start - 1, 0)
        ids = file.ids(low, min(self.tokens.stop + _READ_AHEAD // file.id_size, file.tokens))
        after_eos = np.flatnonzero(ids == eos_id) + (low + 1)
        bounds = after_eos if self.tokens.start else np.append(0, after_eos)
        count = int(np.searchsorted(bounds, self.tokens.stop))
        if not count:
            return file.loaded(self.size, low, ids[:0], bounds[:0])
        if count == len(bounds):
            rest = list(self._until_eos(int(bounds[-1]), low + len(ids)))
            ids = np.concatenate([ids, *rest]) if rest else ids
            bounds = np.append(bounds, low + len(ids))
        start, stop = int(bounds[0]), int(bounds[count])
        ids, lengths = ids[start - low : stop - low], np.diff(bounds[: count + 1])
        if lengths.max() * file.id_size > file.limit:
            raise self._too_long(int(bounds[lengths.argmax()]))
        if lengths[-1] == file.tokens and ids[-1] != eos_id:
            raise VarprepError(
                f"{file.name}: it has no index beside it, and no EOS (id {eos_id}) to part documents at. Put its index "
                "there, or check --tokenizer and --eos-token. If it is one long text, append that id to the file."
            )
        return file.loaded(self.size, start, ids, lengths, is_cut=bool(ids[-1] != eos_id) and not self.is_whole)

    def _until_eos(self, document_start: int, start: int) -> Iterator[Ints]:
        file = self.file
        for low in range(start, file.tokens, len(self.tokens)):
            if (low - document_start) * file.id_size > file.limit:
                raise self._too_long(document_start)
            ids = file.ids(low, min(low + len(self.tokens), file.tokens))
            ends = np.flatnonzero(ids == file.check.vocabulary.eos_id) + 1
            yield ids[: ends[0]] if len(ends) else ids
            if len(ends):
                return

    def _too_long(self, start: int) -> VarprepError:
        hint = f"It has no EOS (id {self.file.check.vocabulary.eos_id}): check --tokenizer and --eos-token. "
        return too_large(self.file.name, f"token {start + 1:,}", self.file.limit, hint)


def cut(opened: OpenedFile) -> list[Block]:
    name, path, size, vocabulary = opened.name, opened.path, opened.size, opened.vocabulary
    if path is None or size is None or name.lower().endswith(COMPRESSION_SUFFIXES):
        raise UsageError(f"{name}: tokens are read from a plain file, not a pipe or a compressed one. Save them so.")
    assert vocabulary is not None, "see `Inputs.with_vocabulary`"
    index_path, mask_path = companions.index_of(path), companions.mask_of(path)
    index = open_index(index_path) if index_path else None
    if mask_path and not index:
        raise VarprepError(
            f"{name}: it has a loss mask and no index, and an EOS doesn't tell where a chat or a padded row ends. Put "
            "its index beside it, or save its examples as Parquet, with the columns input_ids and loss_mask."
        )
    header = _Header(token_type=index.token_type) if index and index.token_type else _header(opened)
    tokens = header.tokens if index is None else _tokens_of(index)
    dtype = _token_type(opened, header, tokens, size - header.size)
    tokens = (size - header.size) // np.dtype(dtype).itemsize
    if mask_path and files.size(mask_path) != tokens:
        raise VarprepError(
            f"{name}: it has {tokens:,} ids of type {dtype}, and its loss mask {files.redact(mask_path)} has "
            f"{files.size(mask_path):,} entries. Check --token-type, or download or copy both again."
        )
    check = IdCheck(name, vocabulary, "header" if header.token_type else "size" if index else "options")
    file = _IdFile(name, path, header.size, dtype, tokens, mask_path, check, opened.limit, stamp_of(path))
    block_tokens = 2 * opened.block_size // file.id_size  # ids are so little work that a task's own cost counts
    if index is not None:
        return list(_indexed_blocks(file, index, block_tokens))
    stretches = (range(start, min(start + block_tokens, tokens)) for start in range(0, tokens, block_tokens))
    is_whole = header.tokens is not None or (tokens > 0 and int(file.ids(0, 1)[0]) == vocabulary.eos_id)
    return [_BlockPartedAtEos(len(some) * file.id_size, file, some, is_whole) for some in stretches]


def _tokens_of(index: DocumentIndex) -> int:
    return int(index.bounds(index.documents - 1, index.documents)[-1]) if index.documents else 0


def _header(opened: OpenedFile) -> _Header:
    """NumPy's or llm.c's. OLMo's files are named .npy and have none."""
    head = opened.stream.peek()
    if head.startswith(b"\x93NUMPY"):
        return _numpy_header(opened.name, io.BytesIO(head))
    magic, _, tokens = np.frombuffer(head[:12].ljust(12, b"\0"), "<i4").tolist()
    if magic in _LLM_C_TYPES and not any(head[32:_LLM_C_HEADER]):
        return _Header(_LLM_C_HEADER, _LLM_C_TYPES[magic], tokens)
    if len(head) >= 16 and max(head) == 1:
        raise VarprepError(f"{opened.name}: it holds only 0 and 1, as a loss mask does. Name the file of ids.")
    return _Header()


def _numpy_header(name: str, head: io.BytesIO) -> _Header:
    from numpy.lib import format

    try:
        read = format.read_array_header_1_0 if format.read_magic(head) == (1, 0) else format.read_array_header_2_0
        shape, _, dtype = read(head)
    except ValueError as error:
        raise VarprepError(f"{name}: NumPy's header is damaged. Download or copy the file again.") from error
    if len(shape) != 1 or dtype.kind not in "iu" or not dtype.isnative:
        raise VarprepError(
            f"{name}: it holds {dtype} of shape {shape}. Save the ids as one flat array of little-endian integers."
        )
    return _Header(head.tell(), dtype.name, shape[0])


def _token_type(opened: OpenedFile, header: _Header, tokens: int | None, size: int) -> str:
    """What the file states, or its size shows, or the flag says, or else the usual type for the vocabulary."""
    assert opened.vocabulary is not None
    given, known = opened.options.token_type, header.token_type
    if tokens and not known and size in (tokens, 2 * tokens, 4 * tokens, 8 * tokens):
        known = f"uint{8 * size // tokens}"
    if given and known and np.dtype(given).itemsize != np.dtype(known).itemsize:
        raise UsageError(f"{opened.name}: its header or index shows that its ids are {known}. Leave out --token-type.")
    dtype = known or given or ("uint16" if opened.vocabulary.size <= 2**16 else "uint32")
    id_size = np.dtype(dtype).itemsize
    if tokens is not None and size != tokens * id_size:
        raise VarprepError(
            f"{opened.name}: it has {size:,} bytes of ids, and its header or index states {tokens:,} ids of type "
            f"{dtype}. It is cut off, or the two don't belong together. Download or copy them again."
        )
    if size % id_size:
        raise VarprepError(
            f"{opened.name}: its {size:,} bytes are no whole number of {dtype} ids. Check --token-type; if that is "
            "right, the file is cut off, so download or copy it again."
        )
    return dtype


def _indexed_blocks(file: _IdFile, index: DocumentIndex, block_tokens: int) -> Iterator[Block]:
    """A block has the documents that start in one stretch of `block_tokens`."""
    for first, bounds in all_bounds(index):
        if (too_long := np.diff(bounds) * file.id_size > file.limit).any():
            raise too_large(file.name, f"document {first + int(too_long.argmax()) + 1}", file.limit)
        edges = np.flatnonzero(np.diff(bounds[:-1] // block_tokens, prepend=-1, append=-1))
        for low, high in itertools.pairwise(edges.tolist()):
            size, documents = int(bounds[high] - bounds[low]) * file.id_size, range(first + low, first + high)
            yield _IndexedBlock(size, file, index.only(documents.start, documents.stop), documents)

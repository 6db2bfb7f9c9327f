"""Compressed files, known by their first bytes. None is ever expanded by more than a chunk at a time."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from varprep.errors import VarprepError
from varprep.read.stream import CHUNK, HEAD, Stream

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")


def _gzip(stored: Stream) -> Iterator[bytes]:
    import zlib

    while _skip_padding(stored):
        member = zlib.decompressobj(wbits=31)
        while not member.eof:
            data = stored.peek(HEAD)
            chunk = member.decompress(data, CHUNK)
            if not data and not chunk and not member.eof:
                raise EOFError
            stored.read(len(data) - len(member.unused_data if member.eof else member.unconsumed_tail))
            yield chunk


def _zstd(stored: Stream) -> Iterator[bytes]:
    import pyarrow as pa

    stream = pa.CompressedInputStream(pa.PythonFile(stored, mode="r"), "zstd")
    while chunk := stream.read(CHUNK):
        yield chunk


def _bzip2(stored: Stream) -> Iterator[bytes]:
    import bz2

    return _members(stored, bz2.BZ2Decompressor)


def _xz(stored: Stream) -> Iterator[bytes]:
    import lzma

    return _members(stored, lzma.LZMADecompressor)


def _members(stored: Stream, start: Callable[[], Any]) -> Iterator[bytes]:
    # `bz2.open` and `lzma.open` take a damaged later member for trailing junk, and stop without a word.
    while _skip_padding(stored):
        member, fed = start(), 0
        while not member.eof:
            data = b""
            if member.needs_input:
                stored.read(fed)
                if not (data := stored.peek(HEAD)):
                    raise EOFError
                fed = len(data)
            yield member.decompress(data, CHUNK)
        stored.read(fed - len(member.unused_data))


def _skip_padding(stored: Stream) -> bool:
    """Pass the zeros that may follow a member, and tell whether anything is left."""
    while stored.peek(1) == b"\0":
        ahead = stored.peek(HEAD)
        stored.read(len(ahead) - len(ahead.lstrip(b"\0")))
    return bool(stored.peek(1))


_CODECS = {
    "gzip": (rb"\x1f\x8b", _gzip),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _zstd),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P|.{0,5}\Z)", _bzip2),
    "xz": (rb"\xfd7zXZ", _xz),
}


def codec_of(head: bytes) -> str | None:
    return next((codec for codec, (magic, _) in _CODECS.items() if re.match(magic, head)), None)


def expand(stored: Stream, codec: str, name: str) -> Iterator[bytes]:
    """Every member or frame of `stored`. One that is cut off or damaged is an error."""
    try:
        yield from _CODECS[codec][1](stored)
    except (VarprepError, MemoryError):
        raise
    except Exception as error:  # each codec has error classes of its own
        cut = isinstance(error, EOFError) or "Truncated" in str(error)
        fault = "is cut off" if cut else f"is damaged ({error})"
        raise VarprepError(f"{name}: the {codec} data {fault}. Download or copy the file again.") from error

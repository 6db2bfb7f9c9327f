"""Compressed files, known by their first bytes. None is ever expanded by more than a chunk at a time."""

import re
from collections.abc import Iterator
from typing import Any

from varprep.errors import VarprepError
from varprep.read.stream import CHUNK, HEAD, Stream

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P|.{0,5}\Z)",
    "xz": rb"\xfd7zXZ",
}


def codec_of(head: bytes) -> str | None:
    return next((codec for codec, magic in _MAGIC.items() if re.match(magic, head)), None)


def decompress(stored: Stream, codec: str, name: str) -> Iterator[bytes]:
    """Every member or frame of `stored`. One that is cut off or damaged is an error."""
    import bz2
    import gzip
    import lzma

    import pyarrow as pa

    try:
        if codec in ("gzip", "zstd"):
            file = gzip.GzipFile(fileobj=stored) if codec == "gzip" else pa.input_stream(stored, codec)
            yield from iter(lambda: file.read(CHUNK), b"")
        else:
            yield from _members(stored, bz2.BZ2Decompressor if codec == "bzip2" else lzma.LZMADecompressor)
    except (VarprepError, MemoryError):
        raise
    except Exception as error:  # each codec has error classes of its own
        raise VarprepError(
            f"{name}: the {codec} data is cut off or damaged ({error}). Download or copy the file again."
        ) from error


def _members(stored: Stream, decompressor: Any) -> Iterator[bytes]:
    # `bz2.open` and `lzma.open`, which fsspec uses, take a damaged later member for trailing junk and stop without
    # a word. pyarrow has no xz.
    data = b""
    while data := data or stored.read(HEAD):
        if data := data.lstrip(b"\0"):  # zeros may follow a member
            member = decompressor()
            while not member.eof:
                if member.needs_input and not (data := data or stored.read(HEAD)):
                    raise EOFError("it ends too early")
                yield member.decompress(data, CHUNK)
                data = member.unused_data

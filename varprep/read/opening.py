"""A file made ready for its format's reader: decompressed and, if it is text, in UTF-8."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from varprep.base import files
from varprep.errors import VarprepError
from varprep.options.reading import ReadOptions
from varprep.read import compression, encodings
from varprep.read.stream import CHUNK, Stream

_SMALLEST_BLOCK, STREAM_BLOCK, _LARGEST_BLOCK = 1 << 18, 1 << 21, 1 << 22
_FIRST_ROW = re.compile(rb'(?:[^"\r\n]+|"[^"]*"|")*')
_BARE_CR = re.compile(rb"\r+[^\r\n]")


@dataclass(eq=False)
class Opened:
    name: str
    options: ReadOptions
    stream: Stream
    """The file's content, decompressed and decoded."""
    stored: Stream
    """The bytes as they are stored."""
    size: int | None
    path: str | None
    """Where the content lies byte for byte, from `stored.position` on. None if it is streamed or converted."""
    block_size: int
    _counted: int = 0

    @property
    def limit(self) -> int:
        """The bytes that one record may have."""
        return int(self.options.max_record_size)

    def advance(self) -> int:
        """The stored bytes that were read since the last call."""
        before, self._counted = self._counted, self.stored.position
        return self._counted - before

    def convert(self, chunks: Iterator[bytes]) -> None:
        self.stream, self.path = Stream(chunks), None

    def as_text(self) -> None:
        """From here on the stream is UTF-8, if it is text at all, and its lines end in LF or CRLF."""
        encoding = encodings.encoding_of(self.stream.peek(), self.options.encoding)
        if encoding == "utf-8-sig":
            self.stream.read(3)
        elif encoding != "utf-8":
            self.convert(encodings.to_utf8(self.stream.chunks(), encoding, self.name))
        # Old Macs end lines in CR. Spreadsheets there still write LF within a cell, so quoted text doesn't count.
        head = self.stream.peek().replace(b'\\"', b"").lstrip(b"\n")
        if _BARE_CR.match(_FIRST_ROW.sub(b"", head, count=1)):
            self.convert(_ending_in_lf(self.stream))

    @contextlib.contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """The content, for a format that is read from its end. A stream is first copied to a temporary file."""
        if self.path is not None:
            with files.open_read(self.path) as file:
                yield file
            return
        import tempfile

        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(self.stream, copy, CHUNK)
            copy.seek(0)
            yield copy


def open_stored(name: str, stored: Stream, path: str | None, size: int | None, options: ReadOptions) -> Opened:
    codec = compression.codec_of(stored.peek())
    opened = Opened(name, options, stored, stored, size, path, _block_size(size and size * (4 if codec else 1)))
    if codec:
        opened.convert(compression.decompress(stored, codec, name))
    elif len(stored.peek()) < 6 and name.lower().endswith(compression.SUFFIXES):
        raise VarprepError(f"{name}: the compressed file is cut off. Download or copy it again.")
    head = opened.stream.peek()
    if head.startswith(b"version https://git-lfs.github.com/spec/"):
        raise VarprepError(f"{name}: this is a Git LFS pointer, not the data. Run `git lfs pull` in its repository.")
    if head.startswith(b"PK\x03\x04") or head[257:263] == b"ustar\0" or head[257:265] == b"ustar  \0":
        raise VarprepError(f"{name}: this is an archive or a spreadsheet. Unpack it, or save it as CSV.")
    return opened


@contextlib.contextmanager
def reading(path: str, name: str) -> Iterator[None]:
    """Turn a failure to read `path` into one line."""
    try:
        with files.reaching(path):
            yield
    except FileNotFoundError:
        raise VarprepError(f"{name}: no such file. Check the path.") from None
    except OSError as error:
        raise VarprepError(f"{name}: can't be read: {error.strerror or error}.") from error


def changed(name: str) -> VarprepError:
    return VarprepError(f"{name}: the file changed while it was read. Run again when it is complete.")


def too_large(name: str, place: str, limit: int, hint: str = "") -> VarprepError:
    return VarprepError(f"{name} {place}: a record exceeds {limit:,} bytes. {hint}Raise --max-record-size to read it.")


def _block_size(size: int | None) -> int:
    """A power of two, so that a file that grows a little keeps its earlier blocks and their digests."""
    if size is None:
        return STREAM_BLOCK
    return min(max(1 << (size // 32).bit_length(), _SMALLEST_BLOCK), _LARGEST_BLOCK)


def _ending_in_lf(stream: Stream) -> Iterator[bytes]:
    for chunk in stream.chunks():
        if chunk.endswith(b"\r") and stream.peek(1) == b"\n":
            chunk = chunk[:-1]
        yield encodings.with_lf(chunk)

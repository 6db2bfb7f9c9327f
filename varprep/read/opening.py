"""A file's bytes, made ready for its format's reader: decompressed and, if they are text, in UTF-8."""

import codecs
import contextlib
import io
import json
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from varprep.base import files
from varprep.errors import RecordError, VarprepError
from varprep.options.reading import COMPRESSION_SUFFIXES, ReadOptions
from varprep.read.blocks import IdRange

HEAD = 1 << 16
"""How much of a file's start is looked at before it is read."""
CHUNK = 1 << 20
_SMALLEST_BLOCK, STREAM_BLOCK, _LARGEST_BLOCK = 1 << 18, 1 << 21, 1 << 22
_CODEC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P|.{0,5}\Z))|(?P<xz>\xfd7zXZ)"
)
_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")
_NAME_THE_ENCODING = "Name the file's encoding with --encoding, such as cp1252, gb18030 or utf-16-le."


class ByteStream(io.BufferedIOBase):
    """`read` and `peek` give fewer bytes than asked only at the end, so nothing depends on how the chunks fall."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._held = b""
        self._start = 0
        self.position = 0
        self.tail = b""
        """The last few bytes that were read."""

    def readable(self) -> bool:
        return True

    def peek(self, size: int = HEAD) -> bytes:
        missing = size - (len(self._held) - self._start)
        if missing > 0:
            parts = [self._held[self._start :]]
            while missing > 0 and (chunk := next(self._chunks, None)) is not None:
                parts.append(chunk)
                missing -= len(chunk)
            self._held, self._start = b"".join(filter(None, parts)), 0
        return self._held[self._start : self._start + size]

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return b"".join(self.chunks())
        data = self.peek(size)
        self._start += len(data)
        self.position += len(data)
        self.tail = (self.tail + data[-8:])[-8:]
        return data

    def chunks(self, size: int = CHUNK) -> Iterator[bytes]:
        """All that is left. The first chunk is small, so that looking at the start reads little."""
        chunk = self.read(min(size, HEAD))
        while chunk:
            yield chunk
            chunk = self.read(size)


@dataclass(eq=False)
class OpenedFile:
    name: str
    options: ReadOptions
    stream: ByteStream
    """The file's content, decompressed and decoded."""
    stored: ByteStream
    """The bytes as they are stored."""
    size: int | None
    path: str | None
    """Where the content lies byte for byte, from `stored.position` on. None if it is streamed or converted."""
    block_size: int
    reopen: "Callable[[], OpenedFile] | None" = None
    """Opens the same content again, to look ahead in it. None for a pipe."""
    stored_path: str | None = None
    """Where the file lies, compressed or not. None for a pipe."""
    vocabulary: IdRange | None = None
    _counted: int = 0

    @property
    def limit(self) -> int:
        """The bytes that one record may have."""
        return int(self.options.max_record_size)

    def advance(self) -> int:
        """The stored bytes that were read since the last call."""
        before, self._counted = self._counted, self.stored.position
        return self._counted - before

    def decode(self) -> None:
        """From here on the stream is UTF-8. A byte-order mark outranks `--encoding`."""
        head = self.stream.peek(1024)
        marked = json.detect_encoding(head)
        encoding = marked if marked in _MARKED_ENCODINGS else self.options.encoding
        first_line, _, rest = head.partition(b"\n")
        if encoding is None and b"\0" in first_line + rest[:1]:  # in UTF-16, a line's end has one
            raise VarprepError(
                f"{self.name}: this is not text, or it is UTF-16 with no byte-order mark. If it is text, pass "
                f"--encoding {'utf-16-le' if marked == 'utf-8' else marked}; if its NUL bytes are meant, utf-8."
            )
        if marked == "utf-8-sig":
            self.stream.read(len(codecs.BOM_UTF8))
        elif encoding not in (None, "utf-8", "utf-8-sig"):
            self.stream, self.path = ByteStream(_as_utf8(self.stream, str(encoding), self.name)), None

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


def open_stored(name: str, stored: ByteStream, path: str | None, size: int | None, options: ReadOptions) -> OpenedFile:
    head = stored.peek(16)
    # A file that starts with any number, such as an id, could seem compressed.
    starts_with_number = options.format_of(name) in ("tokens", "mds") and not name.lower().endswith(
        COMPRESSION_SUFFIXES
    )
    if not starts_with_number and (codec := codec_of(head)):
        content = ByteStream(_decompress(stored, codec, name))
        return OpenedFile(name, options, content, stored, size, None, _block_size(size and 4 * size))
    if len(head) < 6 and name.lower().endswith(COMPRESSION_SUFFIXES):
        raise VarprepError(f"{name}: the compressed file is cut off. Download or copy it again.")
    return OpenedFile(name, options, stored, stored, size, path, _block_size(size))


def codec_of(head: bytes) -> str | None:
    """The compression of a file that starts with `head`."""
    match = _CODEC.match(head)
    return match.lastgroup if match else None


def is_binary(head: bytes) -> bool:
    """Whether a file's start holds a NUL that no byte-order mark or compression explains."""
    return b"\0" in head and json.detect_encoding(head) not in _MARKED_ENCODINGS and not codec_of(head)


@contextlib.contextmanager
def read_errors(path: str, name: str) -> Iterator[None]:
    """Turn a failure to read `path` into one line."""
    try:
        with files.remote_errors(path):
            yield
    except FileNotFoundError:
        raise VarprepError(f"{name}: no such file. Check the path.") from None
    except OSError as error:
        raise VarprepError(f"{name}: can't be read: {error.strerror or error}.") from error


def file_changed_error(name: str) -> VarprepError:
    return VarprepError(f"{name}: the file changed while it was read. Run again when it is complete.")


def too_large(name: str, place: str, limit: int, hint: str = "") -> VarprepError:
    return VarprepError(f"{name} {place}: a record exceeds {limit:,} bytes. {hint}Raise --max-record-size to read it.")


def not_utf8(error: UnicodeDecodeError) -> RecordError:
    return RecordError("not UTF-8", f"byte 0x{error.object[error.start]:02x} is not UTF-8. {_NAME_THE_ENCODING}")


def _block_size(size: int | None) -> int:
    """A power of two, so that a file that grows a little keeps its earlier blocks and their digests."""
    if size is None:
        return STREAM_BLOCK
    return min(max(1 << (size // 32).bit_length(), _SMALLEST_BLOCK), _LARGEST_BLOCK)


def _decompress(stored: ByteStream, codec: str, name: str) -> Iterator[bytes]:
    """Every member or frame, a chunk at a time. One that is cut off or damaged is an error."""
    import bz2
    import lzma

    import pyarrow as pa

    try:
        if codec in ("bz2", "xz"):
            yield from _members(stored, bz2.BZ2Decompressor if codec == "bz2" else lzma.LZMADecompressor)
        else:
            file = pa.input_stream(stored, compression=codec)
            yield from iter(lambda: file.read(CHUNK), b"")
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise VarprepError(
            f"{name}: the {codec} data is cut off or damaged ({error}). Download or copy the file again."
        ) from error


def _members(stored: ByteStream, decompressor: Any) -> Iterator[bytes]:
    # `lzma.open` and `bz2.open` take a damaged later member for trailing junk, and stop without a word. Arrow has no
    # xz, and fails on an empty member of bz2.
    data = b""
    while data := data or stored.read(HEAD):
        if data := data.lstrip(b"\0"):  # zeros may follow a member
            member = decompressor()
            while not member.eof:
                if member.needs_input and not (data := data or stored.read(HEAD)):
                    raise EOFError("it ends too early")
                yield member.decompress(data, CHUNK)
                data = member.unused_data


def _as_utf8(stream: ByteStream, encoding: str, name: str) -> Iterator[bytes]:
    line = 1
    try:
        for text in codecs.iterdecode(stream.chunks(), encoding):
            yield text.encode(errors="surrogatepass")
            line += text.count("\n")
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
        raise VarprepError(f"{name} line {line}: this is not {encoding} text. {_NAME_THE_ENCODING}") from None

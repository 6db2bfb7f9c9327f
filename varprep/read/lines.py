"""Cutting text into blocks of whole lines."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from varprep.base import files
from varprep.base.frozen import frozen
from varprep.read.blocks import Block, ParsedRecords, TextBlock
from varprep.read.opening import CHUNK, HEAD, OpenedFile, file_changed_error, read_errors, too_large

Parser = Callable[[bytes], ParsedRecords]


def cut_lines(opened: OpenedFile, parser: Parser) -> Iterable[Block]:
    """Blocks for a format that has one record a line."""
    if opened.path is None or opened.size is None:
        return (TextBlock(opened.advance(), data, parser) for data in whole_lines(opened))
    if opened.size <= min(HEAD, opened.block_size, opened.limit):  # it has been read already
        return [TextBlock(opened.size, opened.stream.read(opened.size), parser)] if opened.size else []
    file = _FileOfLines(opened.name, opened.path, opened.stored.position, opened.size, opened.limit, parser)
    return _ByteRanges(file, range(0, file.size, opened.block_size))


def whole_lines(opened: OpenedFile) -> Iterator[bytes]:
    """The stream in pieces of about a block that end where a line does."""
    stream, line = opened.stream, 1
    while data := stream.read(opened.block_size):
        parts, beyond = [data], 0
        while not parts[-1].endswith(b"\n") and beyond <= opened.limit and (ahead := stream.peek()):
            parts.append(stream.read(ahead.find(b"\n") + 1 or len(ahead)))
            beyond += len(parts[-1])
        data = b"".join(parts)
        if (start := _start_of_overlong_line(data, opened.limit)) is not None:
            line += data.count(b"\n", 0, start)
            raise too_large(opened.name, f"line {line}", opened.limit)
        line += data.count(b"\n")
        yield data


def with_lf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def _start_of_overlong_line(data: bytes, limit: int) -> int | None:
    """Where the first line of more than `limit` bytes starts."""
    start = 0
    while len(data) - start > limit:
        end = data.rfind(b"\n", start, start + limit + 1)
        if end < 0:
            return start
        start = end + 1
    return None


@frozen
class _FileOfLines:
    name: str
    path: str
    first: int
    """Where the first line starts: after the byte-order mark."""
    size: int
    limit: int
    parser: Parser

    def read(self, start: int, stop: int) -> bytes:
        with read_errors(self.path, self.name):
            data = files.read(self.path, start, stop := min(stop, self.size))
        if len(data) != stop - start:
            raise file_changed_error(self.name)
        return data

    def line_at(self, place: int) -> int:
        return 1 + sum(self.read(start, min(start + CHUNK, place)).count(b"\n") for start in range(0, place, CHUNK))


@frozen
class _ByteRange:
    """The lines that start within a range of bytes. Whoever loads it finds them, so cutting reads nothing."""

    file: _FileOfLines
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def load(self) -> TextBlock:
        file = self.file
        origin = max(self.start - 1, 0)
        data = file.read(origin, self.stop + HEAD)
        last = self.stop - 1 - origin
        first = data.find(b"\n", 0, last) + 1 if self.start else file.first
        if self.start and not first:
            return TextBlock(self.size, b"", file.parser)
        while (end := data.find(b"\n", last)) < 0 and origin + len(data) < file.size and len(data) - last <= file.limit:
            data += file.read(origin + len(data), origin + min(2 * len(data), last + file.limit + 1))
        data = data[first : end + 1 or None]
        if (start := _start_of_overlong_line(data, file.limit)) is not None:
            raise too_large(file.name, f"line {file.line_at(origin + first + start)}", file.limit)
        return TextBlock(self.size, data, file.parser)


@frozen
class _ByteRanges(Sequence[Block]):
    """A file's blocks, each made when it is asked for: a large file has millions."""

    file: _FileOfLines
    starts: range

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Block:  # type: ignore[override]
        start = self.starts[index]
        return _ByteRange(self.file, start, min(start + self.starts.step, self.file.size))

"""One input file or stream."""

import contextlib
import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from varprep.base import digests, files
from varprep.errors import UsageError
from varprep.options.reading import FORMATS, ReadOptions
from varprep.read import formats
from varprep.read.blocks import Block
from varprep.read.opening import Opened, open_stored, reading
from varprep.read.stream import CHUNK, HEAD, Stream

STDIN = "-"
_SAMPLE_WINDOWS, _SAMPLE_WINDOW = 32, 1 << 20


@dataclass(frozen=True)
class Source:
    """A file, by path or URL. Making one reads nothing."""

    name: str
    """For messages and provenance: as the user wrote it, with no credentials."""
    path: str | None
    """The file's path or URL, or None for a stream."""
    size: int | None
    """The file's size as stored, in bytes."""
    options: ReadOptions

    @property
    def is_stream(self) -> bool:
        """It can be read only once, and only by this process."""
        return self.path is None

    @cached_property
    def format(self) -> str:
        return self._open()[1]

    @property
    def unit(self) -> str:
        """What a position counts: "line", or "row" where the file has no lines."""
        return FORMATS[self.format].unit

    @cached_property
    def splittable(self) -> bool:
        """Whether its blocks only name parts of the file, so that each worker can read its own."""
        return not self.is_stream and isinstance(formats.cut(*self._open()), Sequence)

    def digest(self) -> str:
        """A hash that changes whenever the content does. A stream has none."""
        assert self.path is not None
        with reading(self.path, self.name):
            return files.digest(self.path)

    def sample_digest(self) -> str:
        """A hash of the whole of a small file, or of 32 MiB from all over a large one."""
        assert self.path is not None and self.size is not None
        path, size = self.path, self.size
        starts = range(0, size, max(size // _SAMPLE_WINDOWS, _SAMPLE_WINDOW))
        with reading(path, self.name):
            return digests.of_parts(files.read(path, start, min(start + _SAMPLE_WINDOW, size)) for start in starts)

    def blocks(self) -> Iterator[Block]:
        """Every record once, in order. The boundaries depend only on the content, its size and the options."""
        if self.is_stream and "_started" in self.__dict__:
            raise UsageError(f"{self.name} can be read only once. Save it to a file first.")
        self.__dict__["_started"] = True
        return self._blocks()

    def peek(self) -> Iterator[Block]:
        """Its blocks, for a look at the first ones before `blocks` is called. A pipe gives none."""
        return iter(()) if self.is_stream else self._blocks()

    def spread_blocks(self, count: int) -> list[Block]:
        """At most `count` blocks, evenly spaced. A file that must be read in order gives its first ones."""
        with reading(self.path or "", self.name):
            blocks = formats.cut(*self._open()) if self.splittable else self.blocks()
            if not isinstance(blocks, Sequence):
                return list(itertools.islice(blocks, count))
        places = {int((point + 0.5) * len(blocks) / count) for point in range(count)} if blocks else ()
        return [blocks[place] for place in sorted(places)]

    def _blocks(self) -> Iterator[Block]:
        with reading(self.path or "", self.name):
            yield from formats.cut(*self._open())

    def _open(self) -> tuple[Opened, str]:
        opened = open_stored(self.name, Stream(self._chunks()), self.path, self.size, self.options)
        return opened, formats.recognise(opened)

    def _chunks(self) -> Iterator[bytes]:
        assert self.path is not None
        with reading(self.path, self.name):
            # Opening a URL fetches megabytes ahead, and the head is often all that this process needs.
            head = files.read(self.path, 0, min(2 * HEAD, self.size or 2 * HEAD)) if self.size != 0 else b""
            yield head
            if len(head) == 2 * HEAD:
                with files.open_read(self.path) as file:
                    file.seek(len(head))
                    while chunk := file.read(CHUNK):
                        yield chunk


class Piped(Source):
    """Standard input, or a path that can't be read twice, such as a shell's `<(...)`."""

    def __init__(self, origin: str, options: ReadOptions) -> None:
        super().__init__("standard input" if origin == STDIN else origin, None, None, options)
        self._origin = origin

    def _open(self) -> tuple[Opened, str]:
        return self._opened

    @cached_property
    def _opened(self) -> tuple[Opened, str]:
        return super()._open()

    def _chunks(self) -> Iterator[bytes]:
        with (
            reading(self._origin, self.name),
            contextlib.nullcontext(sys.stdin.buffer) if self._origin == STDIN else open(self._origin, "rb") as file,
        ):
            while chunk := file.read(2 * HEAD):
                yield chunk

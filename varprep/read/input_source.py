"""One input file or stream: its format, and its blocks."""

import contextlib
import importlib
import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from types import ModuleType

from varprep.base import digests, files, words
from varprep.base.frozen import frozen
from varprep.errors import UsageError, VarprepError
from varprep.options.reading import FORMATS, ReadOptions, format_marked_by
from varprep.read.blocks import Block, IdRange
from varprep.read.companions import companions_of, has_token_suffix
from varprep.read.header import TableRow
from varprep.read.opening import CHUNK, HEAD, ByteStream, OpenedFile, open_stored, read_errors

STDIN = "-"
_SAMPLE_WINDOWS, _SAMPLE_WINDOW = 32, 1 << 20
_JSON_START = re.compile(rb'\s*(\[\s*){0,2}\{\s*"|\s*\[\s*\]\s*\Z')


@frozen
class InputSource:
    """A file, by path or URL. Making one reads nothing."""

    name: str
    """For messages and provenance: as the user wrote it, with no credentials."""
    path: str | None
    """The file's path or URL, or None for a stream."""
    size: int | None
    """The file's size as stored, in bytes."""
    options: ReadOptions
    vocabulary: IdRange | None = None
    """Needed to read a file of token ids."""

    @cached_property
    def holds_tokens(self) -> bool:
        """Whether it is a file of token ids. It is not opened to tell."""
        return not self.is_stream and self.options.format_of(self.name) == "tokens"

    @property
    def is_stream(self) -> bool:
        """It can be read only once, and only by this process."""
        return self.path is None

    @cached_property
    def format(self) -> str:
        """What the options or the suffix say. Only where neither does is the file opened."""
        return self.options.format_of(self.name) or self._open()[1]

    @property
    def unit(self) -> str:
        """What a position counts: "line", or "row" or "document" where the file has no lines."""
        return FORMATS[self.format].unit

    @cached_property
    def splittable(self) -> bool:
        """Whether its blocks only name parts of the file, so that each worker can read its own."""
        return not self.is_stream and isinstance(self._cut(), Sequence)

    def digest(self) -> str:
        """A hash that changes whenever the content does, or that of its index or mask. A stream has none."""
        assert self.path is not None
        with read_errors(self.path, self.name):
            return "".join(map(files.digest, [self.path, *companions_of(self.path)]))

    def sample_digest(self) -> str:
        """A hash of the whole of a small file, or of 32 MiB from all over a large one."""
        assert self.path is not None and self.size is not None
        path, size = self.path, self.size
        starts = range(0, size, max(size // _SAMPLE_WINDOWS, _SAMPLE_WINDOW))
        with read_errors(path, self.name):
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
        with read_errors(self.path or "", self.name):
            blocks = self._cut() if self.splittable else self.blocks()
            if not isinstance(blocks, Sequence):
                return list(itertools.islice(blocks, count))
        places = {int((point + 0.5) * len(blocks) / count) for point in range(count)} if blocks else ()
        return [blocks[place] for place in sorted(places)]

    def _blocks(self) -> Iterator[Block]:
        with read_errors(self.path or "", self.name):
            yield from self._cut()

    def _cut(self) -> Iterable[Block]:
        """A list if the blocks only name parts of the file, and an iterator if they carry its bytes."""
        opened, format = self._open()
        if not self.is_stream:
            opened.reopen = lambda: self._open()[0]
        blocks: Iterable[Block] = _reader_of(format).cut(opened)
        return blocks

    def _open(self) -> tuple[OpenedFile, str]:
        opened = open_stored(self.name, ByteStream(self._chunks()), self.path, self.size, self.options)
        opened.stored_path, opened.vocabulary = self.path, self.vocabulary
        return opened, _choose_format(opened, self.is_stream)

    def _chunks(self) -> Iterator[bytes]:
        assert self.path is not None
        with read_errors(self.path, self.name):
            # Opening a URL fetches megabytes ahead, and the head is often all that this process needs.
            head = files.read(self.path, 0, min(2 * HEAD, self.size or 2 * HEAD)) if self.size != 0 else b""
            yield head
            if len(head) == 2 * HEAD:
                with files.open_read(self.path) as file:
                    file.seek(len(head))
                    while chunk := file.read(CHUNK):
                        yield chunk


class PipedInput(InputSource):
    """Standard input, or a path that can't be read twice, such as a shell's `<(...)`."""

    def __init__(self, origin: str, options: ReadOptions) -> None:
        super().__init__("standard input" if origin == STDIN else origin, None, None, options)
        self._origin = origin

    def _open(self) -> tuple[OpenedFile, str]:
        return self._opened

    @cached_property
    def _opened(self) -> tuple[OpenedFile, str]:
        return super()._open()

    def _chunks(self) -> Iterator[bytes]:
        with (
            read_errors(self._origin, self.name),
            contextlib.nullcontext(sys.stdin.buffer) if self._origin == STDIN else open(self._origin, "rb") as file,
        ):
            while chunk := file.read(2 * HEAD):
                yield chunk


@cache
def _reader_of(format: str) -> ModuleType:
    return importlib.import_module(f"varprep.read.from_{format}")


def _choose_format(opened: OpenedFile, is_stream: bool) -> str:
    """The format, by a binary one's mark, the options or the suffix. If it is text, the stream is decoded for it."""
    options, head = opened.options, opened.stream.peek(1024)
    if head.startswith(b"version https://git-lfs.github.com/spec/"):
        raise VarprepError(
            f"{opened.name}: this is a Git LFS pointer, not the data. Run `git lfs pull` in its repository."
        )
    format = format_marked_by(head) or options.format_of(opened.name)
    if format and FORMATS[format].is_binary:
        return format
    if not format and (has_token_suffix(opened.name) or head.startswith(b"\x93NUMPY")):
        raise VarprepError(
            f"{opened.name}: no index lies beside it. Put Megatron's .idx file there, or for a flat file of token ids "
            "pass --format tokens."
        )
    if head.startswith(b"PK\x03\x04") or head[257:263] == b"ustar\0" or head[257:265] == b"ustar  \0":
        raise VarprepError(f"{opened.name}: this is an archive. Unpack it, or pass --format excel if it is a workbook.")
    opened.decode()
    if format == "text" and not options.format and options.text_unit == "line":
        _refuse_records_as_text(opened)
    if format:
        return format
    head = opened.stream.peek()
    if not head.strip() or (is_stream and _JSON_START.match(head)):
        return "json"
    text_formats = words.either(name for name, known in FORMATS.items() if not known.is_binary)
    cause = "it is not JSON, Parquet or Arrow" if is_stream else "its name doesn't tell its format"
    raise VarprepError(f"{opened.name}: {cause}. If it holds nothing but records, pass --format {text_formats}.")


def _refuse_records_as_text(opened: OpenedFile) -> None:
    """JSON that was saved as .txt would be trained as it stands, and so would a spreadsheet's "Unicode text"."""
    head = opened.stream.peek()
    first_line = head.lstrip().partition(b"\n")[0][:2000].decode(errors="replace")
    first = TableRow(re.split(r"\t|[,;|](?! )", first_line.replace('"', "")), 1)
    if _JSON_START.match(head):
        likely = "json"
    elif len(first.filled) > 1 and first.could_be_names and first.has_usual_name:
        likely = "csv"
    else:
        return
    raise VarprepError(
        f"{opened.name}: named as plain text, but it starts like {likely.upper()}. "
        f"Pass --format {likely} or --format text."
    )

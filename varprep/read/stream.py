"""Bytes that arrive in chunks, as a file whose start can be looked at before it is read."""

import io
from collections.abc import Iterator

HEAD = 1 << 16
"""How much of a file's start decides its encoding, format and dialect."""
CHUNK = 1 << 20


class Stream(io.BufferedIOBase):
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

"""`tokenize --part`: which blocks of the inputs one job of an array reads.

The inputs' bytes, end to end, are cut into equal stretches, and a block belongs to the part in which it begins. A file
that can be read only from its start counts as one block. The first part also takes the validation inputs.
"""

import itertools
from collections.abc import Iterator, Sequence

from varprep.base.frozen import frozen
from varprep.errors import UsageError
from varprep.read import Block, InputSource


@frozen
class FileShare:
    """One part's blocks of one file."""

    file: int
    source: InputSource
    blocks: range | None = None
    """The blocks to read, or None for the whole file."""
    sample: str | None = None
    """If other parts read the file too, a digest by which `join` tells that all saw the same content."""

    def work(self) -> Iterator[tuple[int, Block]]:
        chosen = (None,) if self.blocks is None else (self.blocks.start, self.blocks.stop)
        return ((self.file, block) for block in itertools.islice(self.source.blocks(), *chosen))

    def lines_before(self) -> int:
        """It parses all that lies before the share, so it is only for an error's message."""
        earlier = itertools.islice(self.source.blocks(), self.blocks.start) if self.blocks else ()
        return sum(int(block.load().parse().span) for block in earlier)


def shares(sources: Sequence[InputSource], index: int, count: int) -> Iterator[FileShare]:
    if stream := next((source for source in sources if source.is_stream), None):
        raise UsageError(f"--part divides files among jobs, and {stream.name} is not a file. Save it to a file first.")
    sizes = [max(source.size or 0, 1) for source in sources]
    whole = sum(sizes)
    for file, (source, size, start) in enumerate(
        zip(sources, sizes, itertools.accumulate(sizes, initial=0), strict=False)
    ):
        first, last = start * count // whole, (start + size - 1) * count // whole
        if first < last and first <= index <= last and source.splittable:
            blocks = sum(1 for _ in source.blocks())
            mine = [k for k in range(blocks) if (start + size * k // blocks) * count // whole == index]
            if mine:
                yield FileShare(file, source, range(mine[0], mine[-1] + 1), source.sample_digest())
        elif first == index:
            yield FileShare(file, source)

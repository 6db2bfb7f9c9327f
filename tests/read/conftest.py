import pickle
from dataclasses import dataclass, field

import pytest

from varprep.options.reading import ReadOptions
from varprep.read import find_inputs, opening


@dataclass
class Read:
    values: list = field(default_factory=list)
    lines: list = field(default_factory=list)
    bad: list = field(default_factory=list)
    messages: list = field(default_factory=list)
    blocks: list = field(default_factory=list)

    @property
    def texts(self):
        return [value["text"] for value in self.values]


def _read_sources(sources):
    read = Read()
    for source in sources:
        before = 0
        for block in source.blocks():
            records = pickle.loads(pickle.dumps(block)).load().parse()
            read.values += records.values
            read.lines += (records.lines + before).tolist()
            read.bad += [(before + bad.line, bad.reason) for bad in records.bad]
            read.messages += [bad.message for bad in records.bad]
            read.blocks.append(block)
            before += records.span
    return read


@pytest.fixture(scope="session")
def read_sources():
    """Read as a caller does: blocks travel by pickle, and their lines add up to the file's."""
    return _read_sources


@pytest.fixture(scope="session")
def read(tmp_path_factory):
    """Read a path, or `content` saved under that name. `block` is the size of a block in bytes."""
    folder = tmp_path_factory.mktemp("read")

    def read(name, content=None, block=None, **options):
        if content is not None:
            name = folder / name
            name.write_bytes(content.encode() if isinstance(content, str) else content)
        with pytest.MonkeyPatch.context() as patch:
            if block:
                patch.setattr(opening, "_block_size", lambda size: block)
            return _read_sources(find_inputs([str(name)], ReadOptions(**options)).train)

    return read

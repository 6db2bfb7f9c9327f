"""Finds out what a dataset is, and gives the `Store` that reads it."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import IO

from varprep.base import files
from varprep.errors import UsageError
from varprep.model.contents import Contents
from varprep.model.manifest import MANIFEST, Manifest
from varprep.options.job import RENDERED, STANDARD_STREAM
from varprep.runtime.resources import Resources
from varprep.store.folder_store import FolderStore
from varprep.store.indexed.indexed_store import IndexedStore
from varprep.store.listed_files import identity
from varprep.store.manifest_file import read_manifest
from varprep.store.memory_store import MemoryStore
from varprep.store.pipe import PipeReader
from varprep.store.rendered.rendered_store import RenderedStore
from varprep.store.store import Store

Check = Callable[[Manifest, Sequence[str]], object]
"""Is given a manifest, and the paths that its dataset is read from."""


def open_store(
    dataset: str | Contents,
    resources: Resources,
    check: Check = lambda *head: None,
    *,
    may_be_empty: bool = False,
    may_miscount: bool = False,
) -> Store:
    """A dataset in memory, in a folder, at a URL or in a pipe. A pipe is read to its end, into `resources`.

    `check` sees a stored dataset's manifest before any data is read, so that a wrong call fails at once.
    Only a part that `tokenize --part` wrote `may_be_empty`. A manifest `may_miscount` its rows only for `verify`,
    which finds out what is wrong.
    """

    def from_pipe(stream: IO[bytes], name: str) -> Store:
        reader = PipeReader(stream, name)
        check(reader.manifest, reader.read_from)
        return MemoryStore(reader.contents(resources))

    if isinstance(dataset, Contents):
        return MemoryStore(dataset)
    if not is_pipe(dataset):
        store = open_folder(dataset, may_be_empty=may_be_empty)
        if not may_miscount:
            store.check_row_counts()
        check(store.manifest, store.read_from)
        return store
    if dataset != STANDARD_STREAM:
        with open(dataset, "rb") as stream:
            return from_pipe(stream, dataset)
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError("no input. Name a dataset's folder, or pipe `varprep tokenize` into this command.")
    return from_pipe(sys.stdin.buffer, "standard input")


def open_folder(path: str, *, may_be_empty: bool = False) -> FolderStore:
    """A folder or a URL. Only its manifest is read."""
    # Symbolic links are followed once, so that one which is pointed elsewhere later can't mix two datasets.
    location = path if files.is_url(path) else os.path.realpath(path)
    opened_as = identity(files.join(location, MANIFEST))
    manifest = read_manifest(location, name=path, may_be_empty=may_be_empty)
    kind = RenderedStore if manifest.layout == RENDERED else IndexedStore
    return kind(path, location, manifest, opened_as)


def is_pipe(dataset: str | Contents) -> bool:
    """Whether it is read as a stream: standard input, a named pipe, or a pipe that was saved to a file."""
    if isinstance(dataset, Contents):
        return False
    return dataset == STANDARD_STREAM or (os.path.exists(dataset) and not os.path.isdir(dataset))

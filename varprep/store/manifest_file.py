"""The manifest as a folder holds it.

A source of many files lists them in a file of its own, beside the manifest. A linked dataset only points to that.
"""

import dataclasses
import itertools
import json
import typing
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from varprep.base import digests, files
from varprep.errors import VarprepError
from varprep.model.manifest import MANIFEST, InputFile, InputList, Manifest, StoredFile, from_plain

MOST_IN_MANIFEST = 32
"""A source with more inputs has a list."""
_COLUMNS = {name: kind for name, kind in typing.get_type_hints(InputFile).items() if name != "source"}


class ManifestError(VarprepError):
    """A folder has a manifest, and it can't be used."""


def read_manifest(folder: str, *, name: str | None = None, may_be_empty: bool = False) -> Manifest:
    """`name` is what messages call the folder. Only a part that `tokenize --part` wrote `may_be_empty`."""
    name = files.redact(name or folder)
    try:
        text = files.read(files.join(folder, MANIFEST))
    except (FileNotFoundError, NotADirectoryError):
        if files.is_url(folder) or files.size(folder) is not None:
            raise VarprepError(
                f"{name} is not a varprep dataset: it has no {MANIFEST}. Make one from records with `varprep tokenize`."
            ) from None
        raise VarprepError(f"{name}: no such dataset. Check the path.") from None
    try:
        manifest = Manifest.from_json(text, name)
    except VarprepError as error:
        raise ManifestError(str(error)) from error
    if manifest.part and not manifest.splits and not may_be_empty:
        raise ManifestError(f"{name} is a part with no examples. Give it to `varprep join` with the other parts.")
    if manifest.input_lists:
        return dataclasses.replace(manifest, inputs=StoredInputs(folder, manifest), input_lists=())
    return manifest


def set_inputs_apart(manifest: Manifest, location: str) -> tuple[list[InputList], dict[str, bytes]]:
    """The lists of a dataset that is written to `location`, and the files of those that it can't link to."""
    lists, written, start = [], {}, 0
    for source, group in itertools.groupby(manifest.inputs, lambda entry: entry.source):
        entries = list(group)
        if len(entries) > MOST_IN_MANIFEST:
            data = json.dumps({name: [getattr(entry, name) for entry in entries] for name in _COLUMNS}).encode()
            checksum = digests.of_bytes(data)
            stored = StoredFile(f".provenance/inputs-{checksum[:16]}.json", len(data), checksum)
            holders = (
                folder
                for folder in manifest.linked_folders
                if files.size(files.join(files.resolve(location, folder), stored.path)) == len(data)
            )
            lists.append(InputList(start, len(entries), source, data=stored, folder=next(holders, None)))
            if lists[-1].folder is None:
                written[stored.path] = data
        start += len(entries)
    return lists, written


def with_lists(manifest: Manifest, lists: Sequence[InputList]) -> Manifest:
    """The manifest as it is stored: with these lists in place of their inputs."""
    inputs = list(manifest.inputs)
    for each in reversed(lists):
        del inputs[each.start : each.start + each.count]
    return dataclasses.replace(manifest, inputs=tuple(inputs), input_lists=tuple(lists))


class StoredInputs(Sequence[InputFile]):
    """All the inputs of a stored manifest. The lists are read on first use, so training never reads them."""

    def __init__(self, location: str, manifest: Manifest) -> None:
        self._location, self._inline, self._lists = files.resolve(location, "."), manifest.inputs, manifest.input_lists

    def __len__(self) -> int:
        return len(self._inline) + sum(each.count for each in self._lists)

    def __getitem__(self, index: Any) -> Any:
        return self._all[index]

    def __iter__(self) -> Iterator[InputFile]:
        return iter(self._all)

    def __repr__(self) -> str:
        return f"StoredInputs({self._inline!r}, {self._lists!r})"

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other) or (isinstance(other, Sequence) and self._all == tuple(other))

    @cached_property
    def _all(self) -> tuple[InputFile, ...]:
        inputs = list(self._inline)
        for each in self._lists:
            inputs[each.start : each.start] = self._read(each)
        return tuple(inputs)

    def _read(self, listed: InputList) -> list[InputFile]:
        path = files.join(files.resolve(self._location, listed.folder or "."), listed.data.path)
        try:
            data = files.read(path)
            if digests.of_bytes(data) != listed.data.checksum:
                raise ValueError("another checksum")
            columns = {name: values for name, values in json.loads(data).items() if name in _COLUMNS}
            for name, values in columns.items():
                for value in {type(value): value for value in values}.values():
                    from_plain(_COLUMNS[name], value)
            columns["prefixes"] = list(map(tuple, columns["prefixes"]))
            rows = zip(*columns.values(), range(listed.count), strict=True)
            return [InputFile(**dict(zip(columns, row, strict=False)), source=listed.source) for row in rows]
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError, AttributeError) as error:
            remedy = "A linked dataset moves only together with its tokens." if listed.folder else "Copy it again."
            raise ManifestError(
                f"{files.redact(path)}, which lists the dataset's inputs, is missing or damaged. {remedy}"
            ) from error

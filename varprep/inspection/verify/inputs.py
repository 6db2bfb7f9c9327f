"""Finding a dataset's inputs again, and the encoder that each was read with."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import PurePosixPath
from typing import Any

from varprep.base import files
from varprep.data.manifest import InputFile, Manifest
from varprep.encode.encoder import Encoder, make_encoder
from varprep.encode.tokenizer.loading import Tokenizer, load_tokenizer
from varprep.errors import UsageError, VarprepError
from varprep.options.encoding import EncodeOptions
from varprep.options.stages import TokenizeOptions
from varprep.read import Source, formats
from varprep.runtime import Executor
from varprep.stages.tokenize import reading

_TOKENIZER_OPTIONS = ("tokenizer", "revision", "eos_token", "pad_token", "chat_template", "add_tokens")
_DATE = "SOURCE_DATE_EPOCH"


class Whereabouts:
    """Looks where `--input` says, then where a file was, then under the name that it was given."""

    def __init__(self, inputs: Sequence[InputFile], given: Sequence[str]) -> None:
        for path in given:
            if not files.is_url(path) and not os.path.exists(path):
                raise UsageError(f"--input {path}: no such file or folder. Check the path.")
        self._inputs, self._files = inputs, [path for path in given if _is_file(path)]
        self._folders = [path for path in given if path not in self._files]
        names = {os.path.basename(entry.path) for entry in inputs if entry.path}
        spare = [path for path in self._files if os.path.basename(path) not in names]
        # Files that are named like no input stand, in order, for those that can't be found.
        lost = (file for file in range(len(inputs)) if not self._by_name(inputs[file]))
        self._stand_ins = {file: path for path, file in zip(spare, lost, strict=False)}
        if len(self._stand_ins) < len(spare):
            raise UsageError(f"--input {spare[-1]} is named like no input, and none is missing. Leave it out.")

    def find(self, file: int) -> str | None:
        path = self._stand_ins.get(file) or self._by_name(self._inputs[file])
        return path and (path if files.is_url(path) else os.path.abspath(path))

    def _by_name(self, entry: InputFile) -> str | None:
        if entry.path is None:
            return None
        parts = PurePosixPath(entry.path).parts[1:]
        endings = [parts[start:] for start in range(len(parts))]
        places = [
            *(
                path
                for ending in endings
                for path in self._files
                if PurePosixPath(path).parts[-len(ending) :] == ending
            ),
            *(files.join(folder, *ending) for ending in endings for folder in self._folders),
            entry.path,
            os.path.expanduser(entry.name),
        ]
        return next(filter(_is_file, places), None)


def _is_file(path: str) -> bool:
    if not files.is_url(path):
        return os.path.isfile(path)
    with files.reaching(path):
        system, key = files.filesystem(path)
        return bool(system.isfile(key))


def recorded_options(manifest: Manifest, source: int) -> TokenizeOptions:
    known = {field.name for field in dataclasses.fields(TokenizeOptions)}
    return TokenizeOptions(**{key: value for key, value in manifest.sources[source].options.items() if key in known})


def readings(entry: InputFile, path: str, options: TokenizeOptions) -> list[Source]:
    """The ways in which `tokenize` may have read a file. In a folder of documents, even JSON is plain text."""
    ways = [options]
    if options.text_unit == "file" and not options.format and formats.named_by(path) != "text":
        ways.append(dataclasses.replace(options, format="text"))
    return [Source(entry.name, path, files.size(path), way) for way in ways]


def encoder_of(
    manifest: Manifest,
    source: int,
    train: Sequence[Source],
    chosen: Mapping[int, Source],
    stored: dict[str, bytes],
    executor: Executor,
) -> Encoder:
    """An encoder for the `chosen` files. `train` is the source's first training files, up to one that has records."""
    options, origin = recorded_options(manifest, source), manifest.sources[source]
    records = reading.sample(reading.blocks_of(train, 0, options.limit), train, skip_bad=True)[0]
    tokenizer, failure = None, None
    # A mix carries the tokenizer of one source. The others have its vocabulary, but maybe not its template or EOS.
    differing = {
        key
        for key in _TOKENIZER_OPTIONS
        if any(other.options.get(key) != origin.options.get(key) for other in manifest.sources)
    }
    if differing:
        try:
            tokenizer = load_tokenizer(_relocated(options, [e for e in manifest.inputs if e.source == source]))
        except VarprepError as error:
            if "eos_token" in differing:
                raise
            failure = error
    tokenizer = tokenizer or Tokenizer.from_files(stored, manifest.tokenizer.name)
    with _dated(origin.encoder.get("date")):
        encoder = make_encoder(records, tokenizer, options.only(EncodeOptions))
        if "other_shapes" in origin.encoder:
            encoder = reading.with_other_shapes(encoder, chosen, executor)
    if failure and encoder.facts["template"] not in (None, origin.encoder.get("template")):
        raise failure
    return encoder


def _relocated(options: TokenizeOptions, entries: Sequence[InputFile]) -> TokenizeOptions:
    """Relative paths as seen from where `tokenize` ran, which an input's name and its full path give away."""
    homes = [
        e.path.removesuffix(tail) for e in entries if e.path and e.path.endswith(tail := "/" + os.path.normpath(e.name))
    ]
    found: dict[str, Any] = {}
    for key in ("tokenizer", "chat_template"):
        if homes and (name := getattr(options, key)) and os.path.exists(path := os.path.join(homes[0], name)):
            found[key] = path
    return dataclasses.replace(options, **found)


@contextlib.contextmanager
def _dated(day: str | None) -> Iterator[None]:
    """A chat template that is loaded meanwhile takes this day for today."""
    before = os.environ.get(_DATE)
    if day:
        os.environ[_DATE] = str(int(datetime.fromisoformat(day).replace(tzinfo=timezone.utc).timestamp()))
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_DATE, None)
        else:
            os.environ[_DATE] = before

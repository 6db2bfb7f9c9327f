"""Finding a dataset's inputs again, and the encoder that each was read with."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from varprep.base import files, words
from varprep.encode.encoder import Encoder, make_encoder
from varprep.encode.records.mapping import RecordMap
from varprep.encode.tokenizer.loading import Tokenizer, load_tokenizer
from varprep.errors import UsageError, VarprepError
from varprep.model import local_folders
from varprep.model.manifest import InputFile, Manifest, Source
from varprep.options.encoding import EncodeOptions
from varprep.options.reading import format_named_by
from varprep.options.stages import TokenizeOptions
from varprep.read import IdRange, InputSource, companions
from varprep.runtime import Executor
from varprep.stages.tokenize import reading

_TOKENIZER_OPTIONS = ("tokenizer", "revision", "eos_token", "pad_token", "chat_template", "add_tokens")
_DATE = "SOURCE_DATE_EPOCH"


class Whereabouts:
    """Looks where `--input` says, then where a file was, then from the working directory and from near the dataset."""

    def __init__(self, inputs: Sequence[InputFile], given: Sequence[str], dataset: str) -> None:
        given = list(dict.fromkeys(map(companions.data_file_of, given)))
        for path in given:
            if not files.is_url(path) and not os.path.exists(path):
                raise UsageError(f"--input {path}: no such file or folder. Check the path.")
        self._inputs, self._files = inputs, [path for path in given if _is_file(path)]
        self._folders = [path for path in given if path not in self._files]
        self._above = [] if files.is_url(dataset) else list(map(str, Path(dataset).absolute().parents))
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
        original = local_folders.original_path(entry)
        parts = [part for part in (original or entry.path).split("/") if part]
        endings = [tuple(parts[start:]) for start in range(len(parts))]
        places = [
            *(path for ending in endings for path in self._files if Path(path).parts[-len(ending) :] == ending),
            *(files.join(folder, *ending) for ending in endings for folder in self._folders),
            *([original] if original else []),
            *(os.path.join(at, entry.path) for at in self._above if local_folders.folder_id(at) == entry.folder),
            os.path.expanduser(entry.name),
        ]
        return next(filter(_is_file, places), None)


def _is_file(path: str) -> bool:
    if not files.is_url(path):
        return os.path.isfile(path)
    with files.remote_errors(path):
        system, key = files.filesystem(path)
        return bool(system.isfile(key))


def with_a_source_for_each_settings(manifest: Manifest) -> Manifest:
    """The files that `join` added to a source, and that were tokenized otherwise, as sources of their own."""
    sources, numbers = list(manifest.sources), {}
    for number, source in enumerate(manifest.sources):
        for place, settings in enumerate(source.other_settings, 1):
            numbers[number, place] = len(sources)
            sources.append(dataclasses.replace(source, **vars(settings)))
    if not numbers:
        return manifest
    inputs = (dataclasses.replace(e, source=numbers.get((e.source, e.settings), e.source)) for e in manifest.inputs)
    return dataclasses.replace(manifest, sources=tuple(sources), inputs=tuple(inputs))


def recorded_options(manifest: Manifest, source: int) -> TokenizeOptions:
    known = {field.name for field in dataclasses.fields(TokenizeOptions)}
    return TokenizeOptions(**{key: value for key, value in manifest.sources[source].options.items() if key in known})


def source_of(manifest: Manifest, file: int, path: str) -> InputSource:
    """An input, now at `path`, to be read as `tokenize` read it."""
    entry = manifest.inputs[file]
    options = recorded_options(manifest, entry.source)
    if entry.format:
        options = dataclasses.replace(options, format=entry.format)
    facts = manifest.sources[entry.source].encoder
    vocabulary = IdRange(facts["vocab_size"], facts["eos_id"]) if "eos_id" in facts else None
    source = InputSource(entry.name, path, files.size(path), options, vocabulary)
    if entry.size is None and not options.format:
        options = dataclasses.replace(options, format=_unrecorded_format(manifest, entry, source))
    return dataclasses.replace(source, options=options)


def _unrecorded_format(manifest: Manifest, entry: InputFile, source: InputSource) -> str | None:
    """How a stream was read, or a file of formats 1 and 2, whose writer guessed where the suffix didn't tell."""
    names = (other.name for other in manifest.inputs if other.source == entry.source)
    if entry.path and source.options.text_unit == "file" and any(format_named_by(n) in (None, "text") for n in names):
        return "text"  # in a folder of documents, even JSON is plain text
    if format_named_by(entry.name) or source.options.implied_format:
        return None
    if by_suffix := format_named_by(source.path or ""):
        return by_suffix
    with contextlib.suppress(VarprepError, StopIteration):
        as_json = dataclasses.replace(source, options=dataclasses.replace(source.options, format="json"))
        if next(as_json.blocks()).load().parse(()).values:
            return "json"
    return "text" if manifest.sources[entry.source].encoder.get("columns") == ["text"] else "csv"


def encoder_of(
    manifest: Manifest,
    source: int,
    train: Sequence[InputSource],
    chosen: Mapping[int, InputSource],
    stored: dict[str, bytes],
    executor: Executor,
    maps: Sequence[Any],
) -> Encoder:
    """An encoder for the `chosen` files. `train` is the source's first training files, up to one that has records."""
    options, origin = _options_with_original_paths(manifest, source), manifest.sources[source]
    record_map = _map_of(origin, maps)
    records = reading.sample(reading.blocks_of(train, 0, options.limit), train, skip_bad=True, record_map=record_map)[0]
    tokenizer, failure = None, None
    # A mix carries the tokenizer of one source. The others have its vocabulary, but maybe not its template or EOS.
    differing = {key for key in _TOKENIZER_OPTIONS for other in manifest.sources if _differ(other, origin, key)}
    if differing:
        try:
            tokenizer = load_tokenizer(options)
        except VarprepError as error:
            if "eos_token" in differing:
                raise
            failure = error
    tokenizer = tokenizer or Tokenizer.from_files(stored, manifest.tokenizer.name)
    with _with_today(origin.encoder.get("date")):
        encoder = make_encoder(records, tokenizer, options.only(EncodeOptions), record_map=record_map)
        if "other_shapes" in origin.encoder:
            encoder = reading.with_other_shapes(encoder, chosen, executor)
    if failure and encoder.facts["template"] not in (None, origin.encoder.get("template")):
        raise failure
    return encoder


def _map_of(origin: Source, given: Sequence[Any]) -> RecordMap | None:
    """The source's map, among those that the user has named. What a dataset names is never run."""
    if not (name := origin.options.get("map")):
        return None
    maps = [RecordMap.of(one) for one in given]
    same = [one for one in maps if one.digest == origin.encoder.get("map")]
    alike = [one for one in maps if one.name == os.path.basename(name)]
    if same or alike or len(maps) == 1:
        return (same or alike or maps)[0]
    raise VarprepError(
        f"its records were reshaped by {words.printable(name)}, and verify runs no code unasked. "
        "If you trust that function, name it with --map FILE.py:FUNCTION."
    )


def _differ(first: Source, second: Source, option: str) -> bool:
    return len({repr((each.options.get(option), each.option_folders.get(option))) for each in (first, second)}) > 1


def _options_with_original_paths(manifest: Manifest, source: int) -> TokenizeOptions:
    """The source's options, with the files that they name at the paths where `tokenize` found them."""
    options, folders = recorded_options(manifest, source), manifest.sources[source].option_folders
    # A relative path starts where `tokenize` ran, which an input's relative name and its full path give away.
    paths = ((local_folders.original_path(entry), entry.name) for entry in manifest.inputs if entry.source == source)
    homes = (
        path.removesuffix(tail) for path, name in paths if path and path.endswith(tail := "/" + os.path.normpath(name))
    )
    home = next(homes, None)
    found: dict[str, Any] = {}
    for key in ("tokenizer", "chat_template", "image_root", *folders):
        folder, name = local_folders.recall(folders.get(key)) or home, getattr(options, key, None)
        is_known = key in folders and local_folders.recall(folders[key])
        if folder and isinstance(name, str) and (is_known or os.path.exists(os.path.join(folder, name))):
            found[key] = os.path.join(folder, name)
    return dataclasses.replace(options, **found)


@contextlib.contextmanager
def _with_today(day: str | None) -> Iterator[None]:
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

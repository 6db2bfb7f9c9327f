"""From what the user named to the sources of each split."""

import dataclasses
import os
import re
import stat
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from varprep.base import files
from varprep.base.frozen import frozen
from varprep.errors import UsageError, VarprepError
from varprep.options.encoding import EncodeOptions
from varprep.options.reading import FORMATS, ReadOptions, format_named_by, suffix_of
from varprep.read import companions, listing
from varprep.read.blocks import IdRange
from varprep.read.folders import Folder, find_splits, is_metadata, left_out_note, require_whole_export, some_names
from varprep.read.input_source import STDIN, InputSource, PipedInput
from varprep.read.opening import read_errors

_BARE_HOST = re.compile(r".*://[^/]*")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w.%-]+)?")


@frozen
class Inputs:
    train: list[InputSource]
    validation: list[InputSource]
    notes: list[str]
    """What the summary should tell the user, such as the files of a folder that were left out."""
    named: tuple[str, ...] = ()
    """The inputs as the user gave them."""

    @property
    def sources(self) -> list[InputSource]:
        return [*self.train, *self.validation]

    @property
    def has_stream(self) -> bool:
        return any(source.is_stream for source in self.sources)

    def with_vocabulary(self, vocabulary: IdRange) -> "Inputs":
        """The inputs, of which those that hold token ids can now be read."""
        train, validation = (
            [dataclasses.replace(one, vocabulary=vocabulary) if one.holds_tokens else one for one in sources]
            for sources in (self.train, self.validation)
        )
        return dataclasses.replace(self, train=train, validation=validation)

    def paths_read(self, options: EncodeOptions) -> tuple[str, ...]:
        """The local files and folders that an output must not replace."""
        named = (path for path in (options.tokenizer, options.chat_template) if path and os.path.exists(path))
        local = (source.path for source in self.sources if source.path and not files.is_url(source.path))
        return *local, *map(os.path.abspath, named)


@frozen
class _FoundInput:
    """One input. Loose files have no splits, and come under the name None."""

    name: str
    splits: dict[str | None, list[InputSource]]
    notes: Sequence[str] = ()


def find_inputs(inputs: Sequence[Any], options: ReadOptions) -> Inputs:
    """Expand globs, folders and datasets, and choose the splits. An input is a path, or records in memory."""
    assert isinstance(options.validation_input, tuple)
    names = [os.fspath(given) for given in inputs if isinstance(given, str | os.PathLike)]
    held_out = options.validation_input
    if not inputs:
        raise UsageError("no input. Name a file, a folder, a glob or a dataset, or - for standard input.")
    if [*names, *held_out].count(STDIN) > 1:
        raise UsageError("standard input can be read only once. Give - once.")
    if options.split and options.split == options.validation_split:
        raise UsageError("--split and --validation-split name the same split. To hold out a part, use `varprep split`.")
    found = [
        _find(os.fspath(given), options.subset, options)
        if isinstance(given, str | os.PathLike)
        else _in_memory(given, f" {number}" if len(inputs) > 1 else "", options)
        for number, given in enumerate(inputs, 1)
    ]
    if all(None in one.splits for one in found):
        for flag, value in (("subset", options.subset), ("validation-split", options.validation_split)):
            if value:
                raise UsageError(f"--{flag} needs a dataset or a folder, and {found[0].name} is not one.")
        if options.split not in (None, "train"):
            raise UsageError(f"--split needs a dataset or a folder, and {found[0].name} is not one.")
    train = [source for one in found for source in _train_split(one, options)]
    validation = []
    if options.validation_split:
        datasets = [one for one in found if None not in one.splits]
        validation = [s for one in datasets for s in _split(one, options.validation_split, "--validation-split")]
    for name in held_out:
        found.append(one := _find(name, None, options))
        only = len(one.splits) == 1
        validation += _split(one, next(iter(one.splits)) if only else "validation", "--validation-input")
    notes = [note for one in found for note in one.notes]
    train, validation = _with_companions(train), _with_companions(validation)
    return Inputs(train, validation, notes + _notes_on_odd_inputs(train), (*names, *held_out))


def _with_companions(sources: list[InputSource]) -> list[InputSource]:
    """An index or a mask is no input of its own, and a file that has an index holds tokens."""
    belonging = companions.companions_among([source.path for source in sources if source.path])
    result = []
    for source in sources:
        if source.path in belonging:
            continue
        if source.path and source.options.format in (None, "tokens"):
            if companions.is_megatron_index(source.path):
                source = _data_beside(source.path, source.name, source.options)
            if companions.index_of(str(source.path)):
                source = dataclasses.replace(source, options=dataclasses.replace(source.options, format="tokens"))
        result.append(source)
    of_tokens = [source.path for source in result if source.path and source.holds_tokens]
    companions.require_alike(of_tokens, companions.mask_of, "loss mask")
    return result


def _data_beside(index_path: str, index_name: str, options: ReadOptions) -> InputSource:
    path = companions.data_file_of(index_path)
    name = os.path.splitext(index_name)[0] + os.path.splitext(path)[1]
    if not (source := _file(path, name, options)):
        raise VarprepError(f"{index_name}: its tokens belong in {name}, which is missing. Put that file beside it.")
    return source


def _notes_on_odd_inputs(sources: list[InputSource]) -> list[str]:
    """What a shell's wildcard or a crowded folder may have brought along."""
    notes = []
    if repeated := [name for name, count in Counter(source.name for source in sources).items() if count > 1]:
        notes.append(f"read {some_names(repeated)} more than once, as often as named.")
    suffixes = {source.name: suffix_of(source.name) for source in sources if source.path and not source.options.format}
    commonest = Counter(suffixes.values()).most_common(1)
    if others := [name for name, suffix in suffixes.items() if suffix != commonest[0][0]]:
        notes.append(f"the inputs are of several kinds: read {some_names(others)} as data too.")
    return notes


def _train_split(found: _FoundInput, options: ReadOptions) -> list[InputSource]:
    if None in found.splits:
        return found.splits[None]
    others = [name for name in found.splits if name != options.validation_split]
    if not others:
        raise UsageError(f"{found.name} has no split to train on besides {options.validation_split!r}.")
    if options.split is None and len(others) > 1:
        raise UsageError(
            f"{found.name} has several splits. Pass --split with one of: {', '.join(map(str, others))}; "
            "or name the files."
        )
    return _split(found, options.split or others[0], "--split")


def _split(found: _FoundInput, name: str | None, flag: str) -> list[InputSource]:
    if name not in found.splits:
        listed = ", ".join(map(str, found.splits))
        raise UsageError(f"{found.name} has no split {name!r} for {flag}. Its splits are: {listed}.")
    if not found.splits[name]:
        raise VarprepError(f"{found.name}: the split {name!r} has no data files. Copy or download the dataset again.")
    return found.splits[name]


def _find(written: str, subset: str | None, options: ReadOptions) -> _FoundInput:
    if written == STDIN:
        if sys.stdin is None or sys.stdin.isatty():
            raise UsageError("nothing is piped to standard input. Pipe records in, or name a file.")
        return _FoundInput("standard input", {None: [PipedInput(STDIN, options)]})
    name = files.redact(written)
    path = written if files.is_url(written) else os.path.expanduser(written)
    listing.refuse_token_store(name, path)
    if listing.is_glob(path) and not os.path.exists(path):
        return _glob(path, name, options)
    source = _file(path, name, options)
    if source:
        return _FoundInput(name, {None: [source]})
    is_folder = os.path.isdir(path) or files.is_url(path)
    sizes = listing.below(path) if is_folder else {}
    # Megatron names a dataset by the prefix of its files. With a suffix, a bare bucket or host would be another one.
    if not sizes and not _BARE_HOST.fullmatch(path):
        for suffix in (companions.MEGATRON_INDEX, companions.MEGATRON_INDEX.upper()):
            if index := _file(path + suffix, name + suffix, options):
                return _FoundInput(name, {None: [index]})
    if is_folder:
        return _folder(Folder(path, name, sizes), subset, options)
    if _HUB_NAME.fullmatch(path) and not format_named_by(path) and not os.path.exists(path.partition("/")[0]):
        return _folder(_hub_dataset(path), subset, options)
    raise VarprepError(f"{name}: no such file or folder. Check the path; a dataset on the Hub is named OWNER/NAME.")


def _in_memory(given: Any, number: str, options: ReadOptions) -> _FoundInput:
    from varprep.read.from_memory import InMemoryInput, is_table

    name = f"<{type(given).__name__}{number}>"
    if options.subset:
        raise UsageError(f"{name} has no subsets. Leave out --subset.")
    if isinstance(given, Mapping) and given and all(map(is_table, given.values())):
        return _FoundInput(
            name, {str(key): [InMemoryInput(f"{name}[{key}]", table, options)] for key, table in given.items()}
        )
    return _FoundInput(name, {None: [InMemoryInput(name, given, options)]})


def _file(path: str, name: str, options: ReadOptions) -> InputSource | None:
    """The file at this path, or None if it is a folder or does not exist."""
    with read_errors(path, name):
        try:
            if files.is_url(path):
                system, key = files.filesystem(path)
                info = system.info(key)
                is_file = info["type"] == "file" and not path.endswith("/")
                return InputSource(name, path, info["size"], options) if is_file else None
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
    if stat.S_ISDIR(status.st_mode):
        return None
    # /dev/stdin may lead to a regular file, but not in a worker process.
    if not stat.S_ISREG(status.st_mode) or path.startswith(("/dev/stdin", "/dev/fd/", "/proc/self/")):
        return PipedInput(path, options)
    return InputSource(name, os.path.abspath(path), status.st_size, options)


def _glob(pattern: str, name: str, options: ReadOptions) -> _FoundInput:
    matches, passed = listing.glob_without_outputs(pattern, listing.match_pattern(pattern))
    if passed and not matches:
        raise listing.own_output_error(files.redact(passed[0]), passed[0])
    metadata = list(filter(is_metadata, matches))
    if len(metadata) < len(matches):
        for path in metadata:
            del matches[path]
    sources: list[InputSource] = []
    notes = left_out_note(name, [files.redact(path) for path in metadata if path not in matches])
    notes += _outputs_note(name, list(map(files.redact, passed)))
    for path, size in matches.items():
        shown = files.redact(path)
        if source := (_file(path, shown, options) if size is None else InputSource(shown, path, size, options)):
            sources.append(source)
        elif not files.is_url(path) and not os.path.exists(path):
            raise VarprepError(f"{shown}: the link leads nowhere. Fix or remove it.")
        elif not pattern.endswith(("**", "**/*")):  # these match the files within the folder too
            inner = _folder(Folder(path, shown, listing.below(path)), options.subset, options)
            sources += _train_split(inner, options)
            notes += inner.notes
    if not sources:
        raise VarprepError(f"{name}: no file matches. Check the pattern and the working directory.")
    return _FoundInput(name, {None: sources}, notes)


def _hub_dataset(name: str) -> Folder:
    url, cause = f"hf://datasets/{name}", ""
    try:
        if sizes := listing.below(url):
            return Folder(url, name, sizes)
    except VarprepError as error:
        if error.__cause__:
            cause = f" ({type(error.__cause__).__name__})"
    raise VarprepError(
        f"{name}: no such file or folder, and no such dataset can be reached on the Hub{cause}. "
        "Check the name and the network; a private or gated dataset needs `hf auth login`."
    )


def _folder(folder: Folder, subset: str | None, options: ReadOptions) -> _FoundInput:
    if not folder.sizes:
        raise VarprepError(f"{folder.name}: no such file, or an empty folder. Check the path.")
    sizes, passed = listing.folder_without_outputs(folder.path, folder.sizes)
    if passed and (not sizes or subset in passed):
        raise listing.own_output_error(*(files.join(root, subset or passed[0]) for root in (folder.name, folder.path)))
    folder = dataclasses.replace(folder, sizes=sizes)
    require_whole_export(folder)
    dataset = find_splits(folder, subset, options)
    chosen = [name for names in dataset.files.values() for name in names]
    may_be_tokens = any(map(companions.has_token_suffix, folder.sizes))
    are_scripts = not dataset.are_documents and not options.format and all(name.endswith(".py") for name in chosen)
    if not chosen or (may_be_tokens and are_scripts):  # nanoGPT keeps prepare.py beside its tokens
        remedy = (
            "For files of token ids, pass --format tokens" if may_be_tokens else f"varprep reads {', '.join(FORMATS)}"
        )
        raise VarprepError(f"{folder.name}: no data files among {some_names(list(folder.sizes))}. {remedy}.")
    if dataset.are_documents:
        options = dataclasses.replace(options, format="text")
    root = folder.path if files.is_url(folder.path) else os.path.abspath(folder.path)
    shown, root = files.join(folder.name, ""), files.join(root, "")
    splits: dict[str | None, list[InputSource]] = {
        split: [InputSource(shown + name, root + name, folder.sizes[name], options) for name in names]
        for split, names in dataset.files.items()
    }
    return _FoundInput(folder.name, splits, dataset.notes + _outputs_note(folder.name, passed))


def _outputs_note(name: str, passed: list[str]) -> list[str]:
    return [f"{name}: passed over varprep's own output in {some_names(passed)}."] if passed else []

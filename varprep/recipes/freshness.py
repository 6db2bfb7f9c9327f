"""Whether a recipe's output is up to date. This imports neither NumPy nor pyarrow, so that the answer comes at once."""

import dataclasses
import glob
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from varprep.base import digests, files
from varprep.encode.records.mapping import RecordMap
from varprep.encode.tokenizer.finding import Files, find_template, find_tokenizer
from varprep.errors import VarprepError
from varprep.model.manifest import MANIFEST, Manifest
from varprep.options.curating import CuratingOptions, DecontaminateOptions
from varprep.options.stages import StageOptions
from varprep.read import Inputs, InputSource, find_inputs
from varprep.recipes.recipe import Recipe, RecipeInput
from varprep.store.manifest_file import read_manifest
from varprep.version import __version__

_READERS = 8
_BY_CONTENT = dict.fromkeys(["tokenizer", "revision", "chat_template", "validation_input", "image_root"])


def recipe_key(recipe: Recipe, found: Sequence[Inputs | None]) -> str | None:
    """A digest of all that decides the output.

    The digest holds wherever the recipe and its files are moved together. There is none if an input is a stream,
    whose content can't be known beforehand.
    """
    sources = _sources(found)
    if any(source.is_stream for source in sources):
        return None
    with ThreadPoolExecutor(_READERS) as pool:
        asked = {
            names: pool.submit(_fetch, *names) for names in {_tokenizer_names(e) for e in recipe.inputs if e.tokenize}
        }
        contents = list(pool.map(lambda source: (_relative(source, recipe.folder), source.digest()), sources))
    described: list[Any] = []
    for entry, inputs in zip(recipe.inputs, found, strict=True):
        described += [entry.name, _stages(entry.stages)]
        if entry.tokenize and inputs:
            tokenizer = [
                {n: digests.of_bytes(data) for n, data in f.items()} for f in asked[_tokenizer_names(entry)].result()
            ]
            reshaping = {"map": entry.tokenize.map and RecordMap.of(entry.tokenize.map).digest}
            described += [
                entry.tokenize.recorded() | _BY_CONTENT | reshaping,
                tokenizer,
                len(inputs.train),
                len(inputs.validation),
            ]
        else:
            described += [dataclasses.asdict(read_manifest(path, may_be_empty=True)) for path in entry.paths]
    stages = _stages([*([recipe.mix] if recipe.mix else []), *recipe.stages])
    described += [(phase.name, _stages(phase.all_stages)) for phase in recipe.phases]
    stored = recipe.job.layout, recipe.job.shard_size, recipe.job.compression
    return digests.of_values(__version__, contents, described, stages, stored, os.environ.get("SOURCE_DATE_EPOCH"))


def stamps(recipe: Recipe, found: Sequence[Inputs | None]) -> list[object]:
    """What differs afterwards if a file that the key covers was changed between making the key and reading it."""
    paths = [source.path for source in _sources(found)]
    stages = [*recipe.stages, *(stage for entry in recipe.inputs for stage in entry.stages)]
    paths += [source.path for stage in stages for source in _test_sets(stage)]
    paths += [str(named).rpartition(":")[0] for stage in stages if (named := getattr(stage, "map", None))]
    for entry in recipe.inputs:
        named = _tokenizer_names(entry)[::2] if entry.tokenize else [files.join(path, MANIFEST) for path in entry.paths]
        map_file = str(entry.tokenize.map or "").rpartition(":")[0] if entry.tokenize else None
        for path in filter(None, [*named, map_file]):
            inside = sorted(glob.glob(os.path.join(glob.escape(path), "*.j*")))  # JSON and Jinja
            paths += [file for file in (path, *inside) if os.path.isfile(file)]
    return files.stamps(paths)


def existing_manifest(output: str) -> Manifest | None:
    try:
        return read_manifest(output)
    except VarprepError:
        return None


def is_whole(output: str, manifest: Manifest, *, read_all: bool) -> bool:
    """Whether the files are all there. Without `read_all`, only those changed after the manifest are read."""
    if files.is_url(output):
        if not set(files.list_files(output)) >= {stored.path for stored in manifest.stored_files()}:
            return False
        suspects = manifest.stored_files() if read_all else []
    else:
        published, suspects = os.stat(os.path.join(output, MANIFEST)).st_mtime_ns, []
        for stored in manifest.stored_files():
            path = os.path.join(output, stored.path)
            if files.size(path) != stored.size:
                return False
            if read_all or os.stat(path).st_mtime_ns > published:
                suspects.append(stored)
    return all(_checksum(files.join(output, stored.path)) == stored.checksum for stored in suspects)


def _checksum(path: str) -> str:
    with files.remote_errors(path), files.open_read(path) as stream:
        return digests.of_stream(stream)


def _sources(found: Sequence[Inputs | None]) -> list[InputSource]:
    return [source for inputs in found if inputs for source in inputs.sources]


def _tokenizer_names(entry: RecipeInput) -> tuple[str, str | None, str | None]:
    assert entry.tokenize is not None
    template = entry.tokenize.chat_template
    return os.fspath(entry.tokenize.tokenizer), entry.tokenize.revision, None if template is None else str(template)


def _fetch(tokenizer: str, revision: str | None, template: str | None) -> list[Files]:
    return [find_tokenizer(tokenizer, revision), *([find_template(template)] if template else [])]


def _relative(source: InputSource, folder: str) -> str:
    return os.path.relpath(source.path, folder or ".") if source.path and not files.is_url(source.path) else source.name


def _stages(stages: Sequence[StageOptions]) -> list[tuple[str, dict[str, Any]]]:
    return [(stage.NAME, stage.recorded() | _files_of(stage)) for stage in stages]


def _files_of(stage: StageOptions) -> dict[str, Any]:
    """What stands in the key for the paths among a stage's options."""
    if after := getattr(stage, "after", ()):
        return {"after": [(read_manifest(steps.location).fingerprint, steps.start, steps.stop) for steps in after]}
    if not isinstance(stage, CuratingOptions):
        return {}
    listed = {"rejects": stage.rejects and os.path.basename(stage.rejects)}
    if isinstance(stage, DecontaminateOptions) and stage.map:
        listed["map"] = RecordMap.of(stage.map).digest
    return listed | {"against": [source.digest() for source in _test_sets(stage)]}


def _test_sets(stage: StageOptions) -> list[InputSource]:
    return find_inputs(stage.against_paths, stage.reading).train if isinstance(stage, DecontaminateOptions) else []

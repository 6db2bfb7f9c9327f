"""A recipe, read and checked. Its keys are the names of the flags."""

import dataclasses
import glob
import os
from collections.abc import Mapping, Sequence
from typing import Any, cast

from varprep.base import files, words
from varprep.base.frozen import frozen
from varprep.base.words import suggestion
from varprep.errors import UsageError
from varprep.model.manifest import MANIFEST
from varprep.options.declare import ASSIGNMENTS, SWITCH, Declared, Kind, path, several
from varprep.options.job import STANDARD_STREAM, JobOptions
from varprep.options.run import RunOptions
from varprep.options.stages import STAGES, MixOptions, RepeatEpochsOptions, RowOptions, StageOptions, TokenizeOptions
from varprep.options.steps import STEP_RANGE, StepRange
from varprep.options.weights import AMOUNT, WEIGHTS
from varprep.recipes import document
from varprep.recipes.document import Node, with_dashes
from varprep.recipes.overrides import LENGTHS, input_entry, keys_of, override, stage_entry

_JOB_KEYS = keys_of(JobOptions)
_TOKENIZE_KEYS = {key: field for key, field in keys_of(TokenizeOptions).items() if key not in (*_JOB_KEYS, "part")}
_INPUT_KEYS = ("path", "dataset", "name", "weight", "passes", "stages")
_FOR_ONE_INPUT = ("filter", "dedup", "decontaminate", "truncate", "sort", "split")
_FIELDS = {f"{part}-column" for part in ("text", "prompt", "completion", "messages")}
_FIELDS |= {"shape", "prompt-format", "completion-format"}
"""An input that names any of these names its fields itself, and takes none from the top."""
_FOR_ONE_PHASE = ("filter", "truncate", "sort")
_PHASE_OPTIONS = {key for name in ("mix", "pack", "repeat-epochs") for key in keys_of(STAGES[name])} - _JOB_KEYS.keys()
_PHASE_OPTIONS |= {"pad"}
"""These may also stand at the top, for every phase."""


@frozen
class RecipeInput:
    name: str
    paths: tuple[str, ...]
    tokenize: TokenizeOptions | None
    """None if the paths are datasets that varprep made."""
    stages: tuple[StageOptions, ...]


@frozen
class PhasePlan:
    name: str
    stages: tuple[StageOptions, ...]
    mix: MixOptions
    rows: RowOptions
    run: RepeatEpochsOptions

    @property
    def all_stages(self) -> list[StageOptions]:
        return [*self.stages, self.mix, self.rows, self.run]


@frozen
class Recipe:
    folder: str
    inputs: tuple[RecipeInput, ...]
    mix: MixOptions | None
    stages: tuple[StageOptions, ...]
    job: JobOptions
    phases: tuple[PhasePlan, ...] = ()
    """Each draws from what `mix` and `stages` leave, by weights of its own."""
    after: tuple[StepRange, ...] = ()
    """The first stage that can take them has them too, and so has each input's `split`."""


def load(location: str, options: RunOptions) -> Recipe:
    folder = os.path.dirname(location)
    root = document.read(location, folder)
    for key, value in dict(cast(Any, options.set)).items():
        override(root, key, value)
    top = root.mapping("a recipe")
    for_phases = _PHASE_OPTIONS if "phases" in top else ()
    _refuse_unknown(top, ["inputs", "stages", "phases", "after", *_TOKENIZE_KEYS, *_JOB_KEYS, *for_phases], "a recipe")
    if "inputs" not in top or not (entries := top["inputs"].items()):
        raise UsageError(f"{location}: it names no input. Add a line such as `inputs: data/*.jsonl`.")
    if not any(isinstance(entry.value, dict) for entry in entries):
        entries = [top["inputs"]]  # bare paths are read together, as by one `tokenize`

    shared = {key: node for key, node in top.items() if key in _TOKENIZE_KEYS}
    inputs = tuple(
        _input(entry, inherited) for entry, inherited in zip(entries, _inherit_options(entries, shared), strict=True)
    )
    allowed = _FOR_ONE_INPUT if "phases" in top else tuple(name for name in STAGES if name not in ("tokenize", "join"))
    stages = _stages(top.get("stages"), allowed)
    mix = stages.pop(0)[1] if stages and stages[0][0] == "mix" else None
    for name, node in stages:
        if name == "mix":
            raise node.wrong("mix must be the first stage. To work on one input before it, give that input `stages`.")
    _check_order(stages, inputs)

    given = {field.name: getattr(options, field.name) for field in _JOB_KEYS.values() if options.was_given(field.name)}
    job = _options(JobOptions, {key: node for key, node in top.items() if key in _JOB_KEYS}, root, given)
    if job.output in (None, STANDARD_STREAM) and not options.dry_run:
        raise UsageError(f"{location}: it names no folder to write. Add a line such as `output: out`, or pass -o.")
    blend, own = _mix(mix, entries, top["inputs"]), tuple(_stage(*stage) for stage in stages)
    phases = _phases(top, inputs, blend) if "phases" in top else ()
    after = (
        _convert_value(several(STEP_RANGE), "after", top["after"]) if "after" in top and top["after"].items() else ()
    )
    return _with_after(Recipe(folder, inputs, MixOptions() if phases else blend, own, job, phases), after)


def _with_after(recipe: Recipe, after: tuple[StepRange, ...]) -> Recipe:
    """One `after` reaches every stage and phase, wherever the recipe names it. A dataset passes its history on."""
    every = [*(stage for entry in recipe.inputs for stage in entry.stages), recipe.mix, *recipe.stages]
    after = tuple(dict.fromkeys([*after, *(steps for stage in every for steps in getattr(stage, "after", ()))]))
    if not after:
        return recipe

    def given(stages: Sequence[StageOptions], steps: tuple[StepRange, ...]) -> tuple[Any, ...]:
        takers = [number for number, stage in enumerate(stages) if hasattr(stage, "after")]
        own: dict[int, dict[str, Any]] = {number: {"after": steps if number == takers[0] else ()} for number in takers}
        return tuple(dataclasses.replace(stage, **own.get(number, {})) for number, stage in enumerate(stages))

    # An input may be new. It is enough that some input is known to the history.
    lenient = tuple(dataclasses.replace(steps, may_be_unrelated=True) for steps in after)
    inputs = tuple(dataclasses.replace(entry, stages=given(entry.stages, lenient)) for entry in recipe.inputs)
    # Unless `mix` names them, the steps are of this recipe's own run, whose first epoch is then to be finished.
    if not (recipe.phases or (recipe.mix and recipe.mix.after)) and any(hasattr(s, "after") for s in recipe.stages):
        return dataclasses.replace(recipe, inputs=inputs, stages=given(recipe.stages, after), after=after)
    mix, *own = given([recipe.mix or MixOptions(), *recipe.stages], after)
    return dataclasses.replace(recipe, inputs=inputs, mix=mix, stages=tuple(own), after=after)


def _phases(top: Mapping[str, Node], inputs: Sequence[RecipeInput], blend: MixOptions | None) -> tuple[PhasePlan, ...]:
    if not isinstance(top["phases"].value, list) or not top["phases"].value:
        raise top["phases"].wrong("phases are a list. Begin each with a dash, as in `- {seq-len: 2048, steps: 1000}`.")
    phases: list[PhasePlan] = []
    is_plain = all(entry.tokenize and not entry.tokenize.source_column for entry in inputs)
    names = [entry.name for entry in inputs] if is_plain else []
    for number, node in enumerate(top["phases"].items(), 1):
        own = node.mapping("a phase")
        if "after" in own:
            raise own["after"].wrong("a phase comes after those before it. Name earlier runs at the top of the recipe.")
        _refuse_unknown(own, {"name", "stages", *_PHASE_OPTIONS}, "a phase")
        replaced = {key for rivals in (LENGTHS, {"seq-len", "max-length"}) if rivals & own.keys() for key in rivals}
        keys = {key: value for key, value in top.items() if key in _PHASE_OPTIONS - replaced} | own
        name = (own["name"].written if "name" in own else None) or str(number)
        if name in (phase.name for phase in phases):
            raise node.wrong(f"two phases are named {name}. Rename one.")
        phases.append(_phase(name, node, keys, blend, names))
    return tuple(phases)


def _phase(name: str, node: Node, keys: dict[str, Node], blend: MixOptions | None, names: list[str]) -> PhasePlan:
    """`names` are those of the sources, if they are known before the inputs are read."""

    def options(stage: str, without: set[str], given: Mapping[str, Any] | None = None) -> Any:
        known = keys_of(STAGES[stage]).keys() - without
        return _options(STAGES[stage], {key: value for key, value in keys.items() if key in known}, node, given)

    is_padded = "pad" in keys and _convert_value(SWITCH, "pad", keys["pad"])
    for key in keys.keys() & keys_of(STAGES["pack"]).keys() - keys_of(STAGES["pad"]).keys() - {"seed"}:
        if is_padded:
            raise keys[key].wrong(f"{key} is for packed rows, and this phase pads. Remove one.")
    weights = keys.get("weights")
    for key, weight in weights.value.items() if weights and isinstance(weights.value, dict) and names else ():
        is_group = isinstance(weight.value, dict) and "of" in weight.value
        if not is_group and with_dashes(key) not in map(with_dashes, names):
            raise weight.wrong(f"no input is named {key}. {suggestion(key, names)}")
    return PhasePlan(
        name,
        tuple(_stage(*stage) for stage in _stages(keys.get("stages"), _FOR_ONE_PHASE)),
        options("mix", {"tokens", "after"}, {"weights": blend.weights} if blend and "weights" not in keys else {}),
        options("pad" if is_padded else "pack", set()),
        options("repeat-epochs", {"after"}),
    )


def _inherit_options(entries: list[Node], shared: Mapping[str, Node]) -> list[dict[str, Node]]:
    """The options at the top of the recipe that each input takes. None may go unused."""
    own = [input_entry(entry) for entry in entries]
    readers = [index for index, keys in enumerate(own) if "path" in keys]
    if shared and not readers:
        key, node = next(iter(shared.items()))
        raise node.wrong(f"{key} has no effect, since every input is a `dataset`, tokenized already. Remove it.")
    # Held-out records are read once, or each input would add them again.
    holder = next((index for index in readers if "validation-input" not in own[index]), None)
    if holder is None and "validation-input" in shared:
        raise shared["validation-input"].wrong("every input has a validation-input of its own. Add this one to those.")
    return [
        {
            key: node
            for key, node in shared.items()
            if (key != "validation-input" or index == holder) and (key not in _FIELDS or not keys.keys() & _FIELDS)
        }
        for index, keys in enumerate(own)
    ]


def _check_order(stages: list[tuple[str, Node]], inputs: tuple[RecipeInput, ...]) -> None:
    """Refuse now what would otherwise fail only after tokenizing. What a `dataset` holds isn't known here."""
    if not all(entry.tokenize for entry in inputs):
        return
    kept = [{name.strip().lower() for name in entry.tokenize.keep} for entry in inputs if entry.tokenize]
    columns = {"length", *set.intersection(*kept)}
    has_rows = False
    for name, node in stages:
        if has_rows and name in ("pack", "pad"):
            raise node.wrong(f"{name} takes examples, and an earlier stage made rows. Keep one pack or pad.")
        if has_rows != (name == "repeat-epochs") and name != "filter":
            raise node.wrong(
                f"{name} takes {'examples. Put it before' if has_rows else 'rows. Put it after'} pack or pad."
            )
        has_rows |= name in ("pack", "pad")
        by = node.mapping(name).get("by") if name == "sort" else None
        if by and (column := (by.written or "length").strip().lower()) not in columns:
            raise by.wrong(
                f"no column {column} is kept by every input. Add it to `keep`. {suggestion(column, columns)}"
            )


def _input(node: Node, shared: Mapping[str, Node]) -> RecipeInput:
    own = input_entry(node)
    _refuse_unknown(own, [*_INPUT_KEYS, *_TOKENIZE_KEYS], "an input")
    if ("path" in own) == ("dataset" in own):
        raise node.wrong("an input needs either `path`, for records, or `dataset`, for a folder that varprep made.")
    where = own.get("path") or own["dataset"]
    paths = tuple(_path(item, or_name="path" in own) for item in where.items())
    tokenizing = {key: value for key, value in own.items() if key in _TOKENIZE_KEYS}
    if not paths or ("dataset" in own and tokenizing):
        raise where.wrong("give a path. A `dataset` is tokenized already, and takes no such options.")
    if "dataset" in own:
        paths = tuple(folder for pattern in paths for folder in _datasets(pattern, where))
    return RecipeInput(
        own["name"].written or "" if "name" in own else files.redact(where.items()[0].written or ""),
        paths,
        _options(TokenizeOptions, {**shared, **tokenizing}, node) if "path" in own else None,
        tuple(_stage(*stage) for stage in _stages(own.get("stages"), _FOR_ONE_INPUT)),
    )


def _datasets(pattern: str, where: Node) -> list[str]:
    """The folders that a path or a glob names. A glob leaves out what is no dataset, such as a job's log."""
    if not glob.has_magic(pattern) or os.path.exists(pattern):
        return [pattern]
    if not (found := sorted(files.glob_files(files.join(pattern, MANIFEST)))):
        raise where.wrong(f"no dataset matches {files.redact(pattern)}. Check the pattern.")
    return [path.removesuffix(f"/{MANIFEST}") for path in found]


def _mix(node: Node | None, entries: list[Node], inputs: Node) -> MixOptions | None:
    weights = [_amount(entry) for entry in entries]
    if node is None and len(entries) == 1 and not isinstance(weights[0], str):
        return None
    given = {}
    if any(weight is not None for weight in weights):
        if node and "weights" in node.mapping("mix"):
            raise node.wrong("the inputs have weights too. Give them in one place.")
        for entry, weight in zip(entries, weights, strict=True):
            if weight is None:
                raise entry.wrong("this input has no weight, and others do. Give each one, or none.")
        given = {"weights": weights}
    mix = _stage("mix", node or Node(None, inputs.place), given)
    assert isinstance(mix, MixOptions)
    return mix


def _amount(entry: Node) -> Any:
    """An input's weight, or its passes, or None."""
    keys = input_entry(entry)
    if "weight" in keys and "passes" in keys:
        raise keys["passes"].wrong("this input has a weight too. Give one of the two.")
    if "passes" in keys:
        return f"{_convert_value(AMOUNT, 'passes', keys['passes'])}".removesuffix("x") + "x"
    return _convert_value(AMOUNT, "weight", keys["weight"]) if "weight" in keys else None


def _stages(node: Node | None, allowed: tuple[str, ...]) -> list[tuple[str, Node]]:
    if node and isinstance(node.value, dict):
        raise node.wrong("stages are a list. Begin each with a dash, as in `- pack: {seq-len: 2048}`.")
    stages = [stage_entry(item) for item in node.items()] if node else []
    for name, options in stages:
        if name == "tokenize":
            raise options.wrong(
                "tokenize is always first, and needs no entry. Put its options at the top, or in an input."
            )
        if name not in allowed:
            raise options.wrong(f"{name} is not a stage that can stand here. {suggestion(name, allowed)}")
    return stages


def _stage(name: str, node: Node, given: Mapping[str, Any] | None = None) -> StageOptions:
    entries = node.mapping(f"the options of {name}")
    for key in entries.keys() & _JOB_KEYS.keys():
        raise entries[key].wrong(f"{key} holds for the whole run. Move it to the top of the recipe.")
    _refuse_unknown(entries, keys_of(STAGES[name]).keys() - _JOB_KEYS.keys(), name)
    return _options(STAGES[name], entries, node, given)


def _refuse_unknown(entries: Mapping[str, Node], known: Any, what: str) -> None:
    for key, node in entries.items():
        if key not in known:
            homes = [name for name, stage in STAGES.items() if key in keys_of(stage)]
            advice = f"It is an option of {words.either(homes)}." if homes else suggestion(key, known)
            raise node.wrong(f"{what} has no key {key}. {advice}")


def _options(
    declared: type[Declared], entries: Mapping[str, Node], parent: Node, given: Mapping[str, Any] | None = None
) -> Declared:
    keys, values = keys_of(declared), {}
    for key, node in entries.items():
        field: dataclasses.Field[Any] = keys[key]
        if field.name in values:
            raise node.wrong(f"{key} is a second name of an option that is given already. Remove one.")
        values[field.name] = None if node.value is None else _convert_value(field.metadata["kind"], key, node)
    try:
        return declared(**(values | dict(given or {})))
    except UsageError as error:
        raise parent.wrong(str(error).replace("--", "")) from None


def _convert_value(kind: Kind, key: str, node: Node) -> Any:
    def scalar(item: Node) -> Any:
        if kind.is_path or kind.may_be_path:
            return _path(item, or_name=kind.may_be_path)
        return item.plain() if item.written is None or kind.is_flag else item.written

    value = [scalar(item) for item in node.value] if isinstance(node.value, list) else scalar(node)
    try:
        return kind.convert(node.plain() if kind in (ASSIGNMENTS, WEIGHTS) else value)
    except ValueError as wanted:
        raise node.wrong(f"{key} takes {wanted}, not {node.plain()!r}.") from None


def _path(node: Node, *, or_name: bool) -> str:
    """A path as seen from where varprep runs. With `or_name`, one that isn't there is left as a name on the Hub."""
    try:
        written: str = os.path.expanduser(path("").convert(node.written))
    except ValueError:
        raise node.wrong(f"expected a path, not {node.plain()!r}.") from None
    if files.is_url(written) or written == STANDARD_STREAM or not node.folder:
        return written
    beside = os.path.join(node.folder, written)
    if os.path.exists(beside):
        return beside
    if glob.has_magic(written):
        return os.path.join(glob.escape(node.folder), written)
    looks_like_a_name = written.count("/") <= 1 and not os.path.exists(os.path.join(node.folder, written.split("/")[0]))
    # A file of that name in the current folder is not the one that the recipe means.
    return written if or_name and looks_like_a_name and not os.path.exists(written) else beside

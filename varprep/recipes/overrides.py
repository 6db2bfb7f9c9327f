"""`--set KEY=VALUE`, applied to a recipe's tree before it is checked."""

import dataclasses
import os
from typing import Any

from varprep.base.words import suggestion
from varprep.options.declare import ASSIGNMENTS, Options
from varprep.options.stages import STAGES, TokenizeOptions
from varprep.recipes import document
from varprep.recipes.document import Node, with_dashes

LENGTHS = {"epochs", "steps", "tokens"}
_ARGUMENTS = "template-arg"
_TEXT_KEYS = ("where", "system", "prompt-format", "completion-format", "eos-token", "pad-token")  # "[SEP]" is no list


def keys_of(options: type[Options]) -> dict[str, dataclasses.Field[Any]]:
    """Each option under the names that its flag has."""
    fields = dataclasses.fields(options)
    second = {with_dashes(alias): f for f in fields if (alias := f.metadata["alias"]) and len(alias) > 1}
    return {with_dashes(field.name): field for field in fields} | second


def stage_entry(node: Node) -> tuple[str, Node]:
    """The name of a stage in a list of stages, and its options."""
    if isinstance(node.value, str):
        node.value = {node.value: Node(None, node.place, folder=node.folder)}
    entries = node.mapping("a stage")
    if len(entries) != 1:
        raise node.wrong("a stage is one name with its options indented below it, as in `- pack: {seq-len: 2048}`.")
    return next(iter(entries.items()))


def input_entry(node: Node) -> dict[str, Node]:
    """An input's keys. One that is written as its path alone has only `path`."""
    return node.mapping("an input") if isinstance(node.value, dict) else {"path": node}


def override(root: Node, key: str, value: Any) -> None:
    parts = [with_dashes(part) for part in key.split(".")]
    new = _node(value, f"--set {key}", is_text=parts[-1] in _TEXT_KEYS or _ARGUMENTS in parts[:-1])
    top = root.mapping("a recipe")
    if parts[0] == "inputs" and len(parts) > 2 and "inputs" in top:
        parts[1:-1] = _input_number(top["inputs"], parts[1:-1], new)
    if parts == ["after"]:
        for _, node in map(stage_entry, top["stages"].items() if "stages" in top else []):
            node.mapping("a stage").pop("after", None)
        top["after"] = new
        return
    if "phases" in top and (parts[0] in LENGTHS or (parts[0] == "phases" and len(parts) > 2)):
        owner, parts = (root, parts) if parts[0] in LENGTHS else (_phase(top["phases"], parts[1], new), parts[2:])
        for rival in _rivals("repeat-epochs", parts[0]):
            owner.mapping("a phase").pop(rival, None)
        _assign(owner, parts, new)
        return
    stages = [stage_entry(node) for node in top["stages"].items()] if "stages" in top else []
    parts = parts[1:] if parts[0] in ("stages", "tokenize") and len(parts) > 1 else parts
    if len(parts) == 1 and parts[0] not in (*keys_of(TokenizeOptions), "inputs", "stages"):
        takers = [name for name, _ in stages if name in STAGES and parts[0] in keys_of(STAGES[name])]
        if len(takers) > 1:
            raise new.wrong(f"several stages have it. Name one, as in {takers[0]}.{key}.")
        parts = [*takers, *parts]
    if len(parts) > 1 and (parts[0] in STAGES or parts[0].isdigit()):
        chosen = [(name, node) for index, (name, node) in enumerate(stages) if parts[0] in (name, str(index))]
        if not chosen:
            raise new.wrong(f"the recipe has no such stage. It has: {', '.join(n for n, _ in stages) or 'none'}.")
        if len(chosen) > 1:
            raise new.wrong(
                f"the recipe has {len(chosen)} such stages. Name one by its place, as in stages.0.{parts[-1]}."
            )
        name, node = chosen[0]
        parts = parts[2:] if parts[1] == name and len(parts) > 2 else parts[1:]
        for rival in _rivals(name, parts[0]):
            node.mapping(name).pop(rival, None)
        _assign(node, parts, new)
    elif parts[-2:-1] == [_ARGUMENTS] and (len(parts) == 2 or parts[0] == "inputs"):
        _assign(root, parts[:-1], _with_argument(top, parts[:-2], key.rpartition(".")[2], value, new.place))
    elif len(parts) > 1 and parts[0] != "inputs":
        raise new.wrong(f"no such stage. {suggestion(parts[0], ['inputs', *(name for name, _ in stages)])}")
    else:
        _assign(root, parts, new)


def _input_number(inputs: Node, parts: list[str], new: Node) -> list[str]:
    """With an input's place from 0 for its name, which may have dots."""
    entries = [input_entry(entry) for entry in inputs.items()]
    named = (keys.get("name") or keys.get("path") or keys.get("dataset") for keys in entries)
    names = [with_dashes(node.items()[0].written or "") if node and node.items() else "" for node in named]
    for count in range(len(parts), 0, -1):
        if (name := ".".join(parts[:count])) in names and not name.isdigit():
            return [str(names.index(name)), *parts[count:]]
    if not parts[0].isdigit():
        raise new.wrong(f"no such input. {suggestion(parts[0], names)}")
    return parts


def _phase(phases: Node, wanted: str, new: Node) -> Node:
    """A phase by its name, or by its place from 0."""
    names = [with_dashes(node.mapping("a phase").get("name", Node(None, "")).written or "") for node in phases.items()]
    for known in (names, list(map(str, range(len(names))))):
        if wanted in known:
            return phases.items()[known.index(wanted)]
    raise new.wrong(f"no such phase. {suggestion(wanted, [name or str(place) for place, name in enumerate(names)])}")


def _with_argument(top: dict[str, Node], owner: list[str], name: str, value: Any, place: str) -> Node:
    """The template's arguments for the recipe or for one input, with one more, read as the flag would read it."""
    entries = top["inputs"].items() if "inputs" in top else []
    own = [input_entry(entry) for index, entry in enumerate(entries) if owner[1:] == [str(index)]]
    before = next((keys[_ARGUMENTS] for keys in (*own, top) if _ARGUMENTS in keys), Node(None, place))
    try:
        arguments = ASSIGNMENTS.convert(before.plain() or {})
    except ValueError as wanted:
        raise before.wrong(f"{_ARGUMENTS} takes {wanted}, not {before.plain()!r}.") from None
    arguments |= ASSIGNMENTS.convert(f"{name}={value}" if isinstance(value, str) else {name: value})
    return _node(arguments, place, is_text=True)


def _rivals(stage: str, key: str) -> set[str]:
    """The keys that a new value for `key` takes the place of."""
    groups = [{"seq-len", "max-length"}, *([LENGTHS] if stage == "repeat-epochs" else [])]
    return next((group for group in groups if key in group), set())


def _assign(node: Node, parts: list[str], new: Node, *, is_stages: bool = False) -> None:
    key, rest = parts[0], parts[1:]
    if key.isdigit():
        items = node.items()
        if int(key) >= len(items):
            raise new.wrong(f"there is no entry {key}: the list has {len(items)}, counted from 0.")
        entry = items[int(key)]
        if rest and is_stages:
            name, entry = stage_entry(entry)
            rest = rest[1:] if rest[0] == name and len(rest) > 1 else rest
            entry.mapping(name)
        if rest and not isinstance(entry.value, dict):  # an input that was written as its path alone
            entry.value = {"path": dataclasses.replace(entry)}
        for rival in {"weight", "passes"} if rest in (["weight"], ["passes"]) else ():
            entry.mapping("an input").pop(rival, None)
        _assign(entry, rest, new) if rest else entry.__dict__.update(new.__dict__)
    elif rest:
        _assign(node.mapping(new.place).setdefault(key, Node({}, new.place)), rest, new, is_stages=key == "stages")
    else:
        node.mapping(new.place)[key] = new


def _node(value: Any, place: str, *, is_text: bool = False) -> Node:
    if isinstance(value, list | tuple):
        return Node([_node(item, place, is_text=is_text) for item in value], place)
    if isinstance(value, dict):
        return Node({key: _node(item, place, is_text=is_text) for key, item in value.items()}, place)
    if (
        isinstance(value, str)
        and not is_text
        and (value.lower() in ("true", "false", "null") or value.startswith(("[", "{")))
    ):
        return document.parse(value, place, "", with_lines=False)
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return Node(value, place, None if value is None else str(value))

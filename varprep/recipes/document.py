"""A YAML file as a tree whose every value knows its line."""

from dataclasses import dataclass
from typing import Any

import yaml

from varprep.errors import UsageError, VarprepError

_MERGE, _NULL = "tag:yaml.org,2002:merge", "tag:yaml.org,2002:null"
_MOST_VALUES = 100_000  # aliases can make a small file stand for any number of values


@dataclass
class Node:
    value: "dict[str, Node] | list[Node] | Any"
    place: str
    """Where it was written, for messages."""
    written: str | None = None
    """A scalar as it was typed. YAML would make `no` false and `010` eight."""
    folder: str = ""
    """What a path in it is relative to."""

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        return [node.plain() for node in self.value] if isinstance(self.value, list) else self.value

    def wrong(self, message: str) -> UsageError:
        return UsageError(f"{self.place}: {message}")

    def mapping(self, what: str) -> dict[str, "Node"]:
        """Its entries, by keys spelt with dashes. A key with nothing after it has none."""
        if self.value is None:
            self.value = {}
        if not isinstance(self.value, dict):
            raise self.wrong(f"{what} must be lines of the form `key: value`.")
        entries: dict[str, Node] = {}
        for key, node in self.value.items():
            if entries.setdefault(with_dashes(key), node) is not node:
                raise node.wrong(f"{key} is given twice. Remove one.")
        self.value = entries
        return entries

    def items(self) -> list["Node"]:
        """Its items if it is a list, or else itself alone."""
        return self.value if isinstance(self.value, list) else [] if self.value is None else [self]


def with_dashes(key: str) -> str:
    return key.replace("_", "-").removeprefix("--")


def read(path: str, folder: str) -> Node:
    try:
        with open(path, "rb") as stream:
            return parse(stream.read(), path, folder)
    except OSError as error:
        raise VarprepError(f"{path}: {error.strerror}. Check the recipe's path.") from None


def parse(text: bytes | str, name: str, folder: str, *, with_lines: bool = True) -> Node:
    budget = _MOST_VALUES

    def build(node: yaml.Node, line: int) -> Node:
        nonlocal budget
        if (budget := budget - 1) < 0:
            raise RecursionError
        place = f"{name} line {line + 1}" if with_lines else name
        if isinstance(node, yaml.SequenceNode):
            return Node([build(item, item.start_mark.line) for item in node.value], place, folder=folder)
        if isinstance(node, yaml.ScalarNode):
            written = None if node.tag == _NULL else node.value
            value = loader.construct_object(node)
            return Node(value if isinstance(value, bool | int | float | None) else written, place, written, folder)
        entries: dict[str, Node] = {}
        merged = {}
        for key, value in node.value:
            child = build(value, key.start_mark.line)
            if key.tag == _MERGE:
                others = [other.value for other in child.items() if isinstance(other.value, dict)]
                if len(others) < len(child.items()):
                    raise child.wrong("<< must be lines of the form `key: value`.")
                # Keys keep their spelling, since those of `template-arg` are a template's variables.
                merged = {with_dashes(k): (k, v) for other in reversed(others) for k, v in other.items()}
            elif not isinstance(key.value, str):
                raise child.wrong("a key must be a name. Put a value that begins with { or [ in quotes.")
            elif entries.setdefault(key.value, child) is not child:
                raise child.wrong(f"{key.value} is given twice. Remove one.")
        inherited = dict(entry for key, entry in merged.items() if key not in map(with_dashes, entries))
        return Node(inherited | entries, place, folder=folder)

    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        return build(root, root.start_mark.line) if root else Node(None, name, folder=folder)
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark and with_lines else ""
        cause = " ".join(filter(None, [error.context, error.problem]))
        raise UsageError(f"{name}{line}: not valid YAML ({cause}). Check the indentation and the quotes.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{name}: not valid YAML ({str(error).splitlines()[0]}). Save it as UTF-8 text.") from None
    except RecursionError:
        raise UsageError(f"{name}: it nests or repeats itself without end. Check its anchors.") from None

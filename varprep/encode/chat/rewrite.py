"""Rewrites a template's syntax tree so that it records what each loop writes and pays for its work.

Python is spliced in as `InternalName` nodes, which the parser never makes from a template's own text.
"""

from collections.abc import Iterator
from itertools import count
from typing import cast

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

BUFFER = "<buffer>"
"""Stands for the list that output goes to at that place, which only the code generator knows."""

_LOOP_FIELDS = {
    "index0": "{index}",
    "index": "({index} + 1)",
    "first": "({index} == 0)",
    "last": "({index} == len({items}) - 1)",
    "length": "len({items})",
    "revindex": "(len({items}) - {index})",
    "revindex0": "(len({items}) - {index} - 1)",
}
_TAKES_WIDTH = {"batch", "center", "expandtabs", "indent", "ljust", "rjust", "round", "slice", "tojson", "zfill"}
_NEVER_GROWS = {"count", "default", "first", "items", "last", "length", "safe", "trim"}


def code(source: str, *parts: nodes.Node) -> nodes.Expr:
    """A Python expression, with each `{}` standing for one of `parts`."""
    name = object.__new__(nodes.InternalName)
    nodes.Node.__init__(name, source, lineno=1)
    return nodes.Call(name, list(parts), [], None, None, lineno=1)


def _statement(source: str, *parts: nodes.Node) -> nodes.Node:
    return nodes.ExprStmt(code(source, *parts), lineno=1)


def _load(name: str) -> nodes.Name:
    return nodes.Name(name, "load", lineno=1)


def _is_name(node: nodes.Node, name: str) -> bool:
    return isinstance(node, nodes.Name) and node.name == name


def _in_scope(body: list[nodes.Node]) -> Iterator[nodes.Node]:
    """The nodes in which `loop` means the loop that has this body."""
    for node in body:
        yield node
        yield from _in_scope(list(node.iter_child_nodes(exclude=("body",) if isinstance(node, nodes.For) else None)))


class Rewriter(NodeTransformer):
    """After a rewritten loop has run, `loops` holds (number, sink, marks) for each place that it writes to.

    A sink is the output's list of strings, or the string or list that the loop builds in a namespace. The marks are
    (item, the sink's length before it), and (None, the length after the loop). `tags` holds (sink, start, end) for each
    `generation` block.
    """

    def __init__(self) -> None:
        self._numbers = count()
        self._fields: dict[int, str] = {}

    def visit_For(self, node: nodes.For) -> list[nodes.Node]:
        number = next(self._numbers)
        index, items = f"index_{number}", f"items_{number}"
        counted = self._plan_loop_fields(node, index, items)
        item = None if node.recursive else _message_of(node)
        sinks = _sinks_of(node) if item else []
        self.generic_visit(node)
        node.iter = code("budget.loop({})", node.iter)
        if counted:
            node.target = nodes.Tuple([code(index), node.target], "store")
            node.iter = code(f"enumerate({items} := {{}})", node.iter)
        if node.recursive:
            node.body.insert(0, _statement("budget.spend(1)"))
        before, after = [], []
        for sink in sinks:
            assert item is not None
            trace = next(self._numbers)
            before.append(_statement(f"marks_{trace} = []"))
            node.body.insert(0, _statement(f"marks_{trace}.append(({{}}, len({{}})))", item, sink))
            after.append(_statement(f"marks_{trace}.append((None, len({{}})))", sink))
            after.append(_statement(f"loops.append(({trace}, {{}}, marks_{trace}))", sink))
        return [*before, node, *after]

    def _plan_loop_fields(self, node: nodes.For, index: str, items: str) -> bool:
        """Replace `loop.first` and its like by arithmetic, if the body uses `loop` for nothing else."""
        inside = list(_in_scope(node.body))
        fields = [
            use for use in inside if isinstance(use, nodes.Getattr) and _is_name(use.node, "loop")
            and use.attr in _LOOP_FIELDS
        ]  # fmt: skip
        if node.test or node.recursive or not fields or len(fields) != sum(_is_name(use, "loop") for use in inside):
            return False
        self._fields.update({id(use): _LOOP_FIELDS[use.attr].format(index=index, items=items) for use in fields})
        return True

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        field = self._fields.pop(id(node), None)
        return code(field) if field else self.generic_visit(node)

    def visit_Scope(self, node: nodes.Scope) -> list[nodes.Node]:
        start, buffer = f"start_{next(self._numbers)}", code(BUFFER)
        return [
            _statement(f"{start} = len({{}})", buffer),
            self.generic_visit(node),
            _statement(f"tags.append(({{}}, {start}, len({{}})))", buffer, buffer),
        ]

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        # Output is paid for as it is written.
        node.nodes = [self._visit_terms(child) for child in node.nodes]
        return node

    def _visit_terms(self, node: nodes.Expr) -> nodes.Expr:
        if isinstance(node, nodes.Add):
            node.left, node.right = self._visit_terms(node.left), self._visit_terms(node.right)
            return node
        return cast(nodes.Expr, self.generic_visit(node) if isinstance(node, nodes.Concat) else self.visit(node))

    def visit_Add(self, node: nodes.Add) -> nodes.Node:
        counts = isinstance(node.right, nodes.Const) and isinstance(node.right.value, int)
        return self._visit_terms(node) if counts else code("budget.built({})", self._visit_terms(node))

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return code("budget.built({})", self.generic_visit(node))

    def visit_List(self, node: nodes.List | nodes.Tuple | nodes.Dict) -> nodes.Node:
        is_fixed = getattr(node, "ctx", "load") != "load" or node.find(nodes.Name) is None
        return self.generic_visit(node) if is_fixed else code("budget.nested({})", self.generic_visit(node))

    visit_Tuple = visit_Dict = visit_List

    def visit_Mul(self, node: nodes.Mul) -> nodes.Node:
        return code("budget.times({}, {})", self.visit(node.left), self.visit(node.right))

    def visit_Pow(self, node: nodes.Pow) -> nodes.Node:
        return code("budget.power({}, {})", self.visit(node.left), self.visit(node.right))

    def visit_Mod(self, node: nodes.Mod) -> nodes.Node:
        return code("budget.modulo({}, {})", self.visit(node.left), self.visit(node.right))

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        self.generic_visit(node)
        _pay_for_widths(node, node.name)
        if node.name == "format" and node.node is not None:
            node.node = code("budget.pattern({})", node.node)
        # The filters of a `filter` or `set` block have no operand, and must stay filters.
        innermost: nodes.Node | None = node
        while isinstance(innermost, nodes.Filter):
            innermost = innermost.node
        return node if innermost is None or node.name in _NEVER_GROWS else code("budget.built({})", node)

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        self.generic_visit(node)
        if isinstance(node.node, nodes.Getattr):
            _pay_for_widths(node, node.node.attr)
            if node.node.attr == "format":
                node.node.node = code("budget.pattern({})", node.node.node)
        return node


def _pay_for_widths(node: nodes.Filter | nodes.Call, name: str) -> None:
    if name in _TAKES_WIDTH:
        node.args = [code("budget.width({})", argument) for argument in node.args]
        for keyword in node.kwargs:
            assert isinstance(keyword, nodes.Keyword)
            keyword.value = code("budget.width({})", keyword.value)


def _assigned_names(loop: nodes.For) -> set[str]:
    return {name.name for name in loop.find_all(nodes.Name) if name.ctx != "load"}


def _message_of(loop: nodes.For) -> nodes.Expr | None:
    """What one turn of the loop is about: its variable, or in a loop over a range, the first item that it indexes."""
    if not isinstance(loop.target, nodes.Name):
        return None
    variable = loop.target.name
    if not (isinstance(loop.iter, nodes.Call) and _is_name(loop.iter.node, "range")):
        return _load(variable)
    for use in loop.find_all(nodes.Getitem):
        if (
            _is_name(use.arg, variable)
            and isinstance(use.node, nodes.Name)
            and use.node.name not in _assigned_names(loop)
        ):
            return code("peek({}, {})", _load(use.node.name), _load(variable))
    return None


def _sinks_of(loop: nodes.For) -> list[nodes.Expr]:
    """The output, if the loop writes any, and each field of an outer namespace that it adds to."""
    grown = {
        (target.name, target.attr): None
        for assignment in loop.find_all((nodes.Assign, nodes.AssignBlock))
        for target in assignment.iter_child_nodes(only=("target",))
        if isinstance(target, nodes.NSRef)
        for use in assignment.find_all(nodes.Getattr)
        if _is_name(use.node, target.name) and use.attr == target.attr
    }
    local = _assigned_names(loop) if grown else set()
    sinks = [code("held({}, {})", _load(name), nodes.Const(field)) for name, field in grown if name not in local]
    writes = next(loop.find_all((nodes.Output, nodes.CallBlock)), None) is not None
    return [code(BUFFER), *sinks] if writes else sinks

"""Compiles a template to one Python function, through Jinja's own code generator.

Jinja's sandbox inspects every attribute and call at run time, which is most of the cost of a render. Here the cases
that it always allows (a key of a plain dict, a field of a namespace, a few methods of `str` and `dict` that change
nothing) are written inline behind a check of the exact type. Everything else still goes through the sandbox.
"""

from collections.abc import Callable
from functools import lru_cache
from io import StringIO
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.idtracking import VAR_LOAD_RESOLVE
from jinja2.runtime import missing  # type: ignore[attr-defined]

from varprep.base.frozen import frozen
from varprep.encode.chat.budget import Budget
from varprep.encode.chat.rewrite import BUFFER, Rewriter
from varprep.encode.chat.sandbox import ENVIRONMENT, helpers

Marks = list[tuple[Any, int]]
Loops = list[tuple[int, Any, Marks]]
Tags = list[tuple[list[str], int, int]]

_UNSUPPORTED = (nodes.Block, nodes.Extends, nodes.Include, nodes.Import, nodes.FromImport, nodes.EvalContextModifier)
_HARMLESS_METHODS = {
    **dict.fromkeys(("startswith", "endswith", "strip", "lstrip", "rstrip", "split", "lower", "upper"), "str"),
    **dict.fromkeys(("get", "items", "keys", "values"), "dict"),
}
_INLINE_TESTS = {
    "string": "isinstance({}, str)",
    "defined": "(not isinstance({}, Undefined))",
    "undefined": "isinstance({}, Undefined)",
}


@frozen
class Program:
    run: Callable[[dict[str, Any], Budget, Loops, Tags], list[str]]
    """Renders to a list of strings. The first argument must hold every key of `variables`."""
    variables: dict[str, Any]
    """The names that the template reads, each with its value when the caller gives none."""
    tagged: bool
    """Whether it has `generation` blocks, all of which write straight to the output."""
    words: frozenset[str]
    """Its strings and the attributes that it looks up. A key or a role that is not among them means nothing to it."""


@lru_cache(maxsize=16)
def compile_template(source: str) -> Program:
    """Raises jinja2.TemplateSyntaxError for a template that can't be compiled."""
    tree = ENVIRONMENT.parse(source)
    tagged = "endgeneration" in source and _tags_write_output(tree)
    words = _words(tree)
    stream = StringIO()
    generator = _Generator(stream)
    for node in tree.find_all(_UNSUPPORTED):
        generator.fail("block, extends, include, import and autoescape are not supported", node.lineno)
    generator.visit(Rewriter().visit(tree))
    scope = helpers()
    scope.update({constant: scope["absent"](key) for key, constant in generator.absent.items()})
    exec(compile(stream.getvalue(), "<chat template>", "exec"), scope)
    variables = {name: ENVIRONMENT.globals.get(name, missing) for name in generator.names}
    return Program(scope["run"], variables, tagged, words)


def _words(tree: nodes.Template) -> frozenset[str]:
    strings = (node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str))
    own = {"loop", *(target.name for target in tree.find_all(nodes.NSRef))}
    lookups = (node for node in tree.find_all(nodes.Getattr) if getattr(node.node, "name", None) not in own)
    return frozenset([*strings, *(node.attr for node in lookups)])


def _tags_write_output(tree: nodes.Template) -> bool:
    blocks = tree.find_all((nodes.Macro, nodes.AssignBlock, nodes.FilterBlock, nodes.CallBlock, nodes.For))
    buffered = (block for block in blocks if not isinstance(block, nodes.For) or block.recursive)
    return bool(tree.find(nodes.Scope)) and not any(block.find(nodes.Scope) for block in buffered)


class _Generator(CodeGenerator):
    def __init__(self, stream: StringIO) -> None:
        super().__init__(ENVIRONMENT, None, None, stream, optimized=False)
        self.names: list[str] = []
        self.absent: dict[str, str] = {}
        """For each key that is looked up inline, the global that holds its undefined value."""

    def _write(self, source: str, frame: Frame, *parts: nodes.Node) -> None:
        first, *rest = source.split("{}", len(parts))
        self.write(first)
        for part, after in zip(parts, rest, strict=True):
            self.visit(part, frame)
            self.write(after)

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        frame = Frame(nodes.EvalContext(ENVIRONMENT))
        frame.symbols.analyze_node(node)
        self.writeline("def run(variables, budget, loops, tags):")
        self.indent()
        self.writeline("resolve = variables.__getitem__")
        self.buffer(frame)
        self.enter_frame(frame)
        self.pull_dependencies(node.body)
        self.blockvisit(node.body, frame)
        self.writeline(f"return {frame.buffer}")
        self.outdent()

    def enter_frame(self, frame: Frame) -> None:
        self.names += [str(name) for action, name in frame.symbols.loads.values() if action == VAR_LOAD_RESOLVE]
        super().enter_frame(frame)

    def pop_assign_tracking(self, frame: Frame) -> None:
        # Jinja would copy each assignment to the context, for other templates to import.
        self._assign_stack.pop()

    def visit_Output(self, node: nodes.Output, frame: Frame) -> None:
        for child in node.nodes:
            self.writeline(f"{frame.buffer}.append(", child)
            if isinstance(child, nodes.TemplateData):
                self.write(repr(child.data))
            elif isinstance(child, nodes.Const):
                self.write(repr(str(child.value)))
            else:
                self._write("it if type(it := {}) is str and len(it) < 1024 else budget.text(it)", frame, child)
            self.write(")")

    def _absent(self, key: str) -> str:
        return self.absent.setdefault(key, f"absent_{len(self.absent)}")

    def _lookup(self, owner: nodes.Expr, key: str, sandboxed: str, frame: Frame) -> None:
        found = f"get({key!r}, {self._absent(key)})"
        self.write(f"(it.{found} if type(it := ")
        self.visit(owner, frame)
        self.write(f") is dict else it.__dict__.{found} if type(it) is Namespace")
        self.write(f" else environment.{sandboxed}(it, {key!r}))")

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if _is_only_a_key(node.attr):
            self._lookup(node.node, node.attr, "getattr", frame)
        else:
            super().visit_Getattr(node, frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.arg, nodes.Const) and _is_only_a_key(node.arg.value):
            self._lookup(node.node, node.arg.value, "getitem", frame)
        else:
            super().visit_Getitem(node, frame)

    def visit_NSRef(self, node: nodes.NSRef, frame: Frame) -> None:
        if node.attr.startswith("_"):
            self.fail(f"a namespace can't hold {node.attr!r}", node.lineno)
        self.writeline(f"fields_of({frame.symbols.ref(node.name)})[{node.attr!r}]")

    def visit_Test(self, node: nodes.Test, frame: Frame) -> None:
        if node.name in _INLINE_TESTS and not (node.args or node.kwargs or node.dyn_args or node.dyn_kwargs):
            self._write(_INLINE_TESTS[node.name], frame, node.node)
        else:
            super().visit_Test(node, frame)

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        callee = node.node
        positional = not (node.kwargs or node.dyn_args or node.dyn_kwargs or forward_caller)
        if isinstance(callee, nodes.InternalName):
            self._write(str(frame.buffer) if callee.name == BUFFER else callee.name, frame, *node.args)
        elif isinstance(callee, nodes.Getattr) and callee.attr in _HARMLESS_METHODS and positional:
            name, owner = callee.attr, _HARMLESS_METHODS[callee.attr]
            bound = f"(it.{name} if type(it := {{}}) is {owner} else method(budget, it, {name!r}))"
            self._write(f"{bound}({', '.join(['{}'] * len(node.args))})", frame, callee.node, *node.args)
        else:
            self._write("call(budget, {}", frame, callee)
            self.signature(node, frame, {"caller": "caller"} if forward_caller else None)
            self.write(")")


def _is_only_a_key(name: Any) -> bool:
    """Whether `x.name` and `x[name]` can mean nothing but the key, for a dict or a namespace."""
    return isinstance(name, str) and not name.startswith("_") and not hasattr(dict, name)

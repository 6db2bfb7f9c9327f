"""The Jinja environment that transformers gives a chat template, and the helpers that compiled templates call."""

import json
from functools import cache, partial
from typing import Any, NoReturn

from jinja2 import TemplateError, Undefined, nodes, runtime
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from varprep.encode.chat.budget import Budget, Namespace


def _namespace(*args: Any, **values: Any) -> Namespace:
    made = Namespace()
    made.__dict__ = dict(*args, **values) if args else values
    for name in made.__dict__:
        if str(name)[:1] == "_":
            raise SecurityError(f"a namespace can't hold {name!r}")
    return made


class _Dict:
    """A stand-in for `dict`, from which a template can't reach Python's types."""

    def __call__(self, /, *args: Any, **values: Any) -> dict[Any, Any]:
        return dict(*args, **values)

    def fromkeys(self, *args: Any) -> dict[Any, Any]:
        return dict.fromkeys(*args)


class _Generation(Extension):
    """Parses `{% generation %}` into a `Scope`, a node that no other tag here makes."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


_plain_json = json.JSONEncoder(ensure_ascii=False).encode


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    if indent is None and separators is None and not ensure_ascii and not sort_keys:
        return _plain_json(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[_Generation, loopcontrols]
)
ENVIRONMENT.filters["tojson"] = _tojson
ENVIRONMENT.globals.update(raise_exception=_raise_exception, namespace=_namespace, dict=_Dict())
# The same chat must give the same text.
del ENVIRONMENT.filters["random"], ENVIRONMENT.globals["lipsum"]

# Variables are arguments of the compiled function, so filters and calls can share one empty context.
_CONTEXT = runtime.new_context(ENVIRONMENT, None, {})


def _call(budget: Budget, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    budget.spend(1)
    if function is _namespace or type(function) is runtime.Macro:
        return function(*args, **kwargs)
    if type(function) is _Dict:
        return budget.nested(function(*args, **kwargs))
    return budget.built(ENVIRONMENT.call(_CONTEXT, function, *args, **kwargs))


def _method(budget: Budget, owner: Any, name: str) -> Any:
    return partial(_call, budget, ENVIRONMENT.getattr(owner, name))


def _fields_of(owner: Any) -> dict[str, Any]:
    if type(owner) is not Namespace:
        raise TemplateError("cannot assign attribute on non-namespace object")
    return owner.__dict__


def _namespace_value(owner: Any, name: str) -> Any:
    """The text or list in a namespace, or nothing."""
    value = owner.__dict__.get(name) if type(owner) is Namespace else None
    return value if isinstance(value, (str, list)) else ""


def _peek(items: Any, index: int) -> Any:
    return items[index] if type(items) is list and -len(items) <= index < len(items) else None


def helpers() -> dict[str, Any]:
    """The globals of a compiled template. No template can name them: its variables are renamed `l_DEPTH_NAME`."""
    undefined = cache(Undefined)
    return {
        **{name: getattr(runtime, name) for name in runtime.exported},
        "Namespace": Namespace,
        "environment": ENVIRONMENT,
        "context": _CONTEXT,
        "concat": "".join,
        "undefined": undefined,
        "cond_expr_undefined": undefined,
        "absent": partial(Undefined, None, {}),
        "call": _call,
        "method": _method,
        "fields_of": _fields_of,
        "held": _namespace_value,
        "peek": _peek,
    }

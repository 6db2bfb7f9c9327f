"""One template's source with its variables and its layout."""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any

from jinja2 import TemplateSyntaxError

from varprep.encode.chat.compiler import Program, compile_template
from varprep.encode.chat.dialect import Message
from varprep.encode.chat.layout import Layout
from varprep.encode.chat.losses import holds_tools
from varprep.encode.chat.probe import learn_layout
from varprep.encode.chat.samples import Unsure
from varprep.encode.chat.spans import find_spans
from varprep.encode.chat.tags import narrow_to_tags
from varprep.encode.chat.trace import Span, Trace
from varprep.errors import RecordError

_DEFAULTS = {"tools": None, "documents": None, "add_generation_prompt": False}
_LAYOUTS_KEPT = 256


class Renderer:
    """Raises Unsure if the template can't be compiled or probed. Threads may share one."""

    def __init__(
        self, source: str, given: Mapping[str, Any], added_tokens: Collection[str], date: str, tools: bool
    ) -> None:
        self._state = (source, dict(given), tuple(added_tokens), date, tools)
        self._compile()
        self.layout = self._learn({})

    def _compile(self) -> None:
        source, given, _, date, _ = self._state
        self._program = _compiled(source)
        moment = datetime.fromisoformat(date)
        # A function of our own, since a bound method would lead a template to the datetime.
        clock = {"strftime_now": lambda form: moment.strftime(form)}
        self._variables = self._program.variables | _DEFAULTS | clock | given
        self._layouts: dict[str, Layout] = {}

    def __getstate__(self) -> tuple[Any, Layout]:
        return self._state, self.layout

    def __setstate__(self, state: tuple[Any, Layout]) -> None:
        self._state, self.layout = state
        self._compile()

    def reads(self, variable: str) -> bool:
        return variable in self._program.variables

    def _learn(self, arguments: Mapping[str, Any]) -> Layout:
        _, _, added_tokens, _, tools = self._state
        return learn_layout(self._program, {**self._variables, **arguments}, added_tokens, tools)

    def _layout_with(self, arguments: Mapping[str, Any]) -> Layout:
        """A record's arguments can change the generation prompt, so each new set is probed."""
        key = repr(arguments)
        layout = self._layouts.get(key)
        if layout is None:
            try:
                layout = self._learn(arguments)
            except Unsure as error:
                raise RecordError("no reliable mask", f"with these chat_template_kwargs, {error}") from None
            if len(self._layouts) >= _LAYOUTS_KEPT:
                self._layouts.clear()
            self._layouts[key] = layout
        return layout

    def render(
        self, messages: list[Message], tools: list[Any] | None, arguments: Mapping[str, Any] | None
    ) -> tuple[str, list[Span], list[str]]:
        layout, program = self.layout, self._program
        variables = self._variables.copy()
        if arguments and (read := {key: value for key, value in arguments.items() if key in program.variables}):
            layout = self._layout_with(read)
            variables.update(read)
        variables["messages"] = layout.dialect.adapt(messages)
        if tools is not None:
            variables["tools"] = tools
        trace = Trace(program, variables)
        text, spans, lost = find_spans(trace, messages, layout)
        if tools and not holds_tools(text, tools, are_read="tools" in program.variables):
            lost.append("tool definitions")
        if layout.tagged:
            spans = narrow_to_tags(text, spans, trace.tagged(), layout.stops)
        return text, spans, lost


def _compiled(source: str) -> Program:
    try:
        return compile_template(source)
    except TemplateSyntaxError as error:
        raise Unsure(f"has an error on line {error.lineno}: {str(error.message).rstrip('.')}", "Mend it") from None
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise Unsure(f"can't be compiled: {getattr(error, 'msg', 'it is nested too deep')}", "Mend it") from None

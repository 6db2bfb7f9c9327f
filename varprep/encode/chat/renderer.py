"""One template's source with its variables and its markup."""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any

from jinja2 import TemplateSyntaxError

from varprep.encode.chat.compiler import Program, compile_template
from varprep.encode.chat.losses import VARIABLE, Loss, lost_from_tools, lost_variable
from varprep.encode.chat.markup import TurnMarkup
from varprep.encode.chat.probe import learn_markup
from varprep.encode.chat.samples import Unsure
from varprep.encode.chat.spans import find_spans
from varprep.encode.chat.tags import narrow_to_tags
from varprep.encode.chat.trace import Span, Trace
from varprep.encode.records.chats import DATE, Message
from varprep.errors import RecordError

_DEFAULTS = {"tools": None, "documents": None, "add_generation_prompt": False}
_MARKUPS_KEPT = 256


class Renderer:
    """Raises Unsure if the template can't be compiled or probed. Threads may share one."""

    def __init__(
        self, source: str, given: Mapping[str, Any], added_tokens: Collection[str], date: str, tools: bool
    ) -> None:
        self._state = (source, dict(given), tuple(added_tokens), date, tools)
        self._compile()
        self.markup = self._learn({})

    def _compile(self) -> None:
        source, given, _, date, _ = self._state
        self._program = _compile_template(source)
        self._variables = self._program.variables | _DEFAULTS | _clock(date) | given
        self._markups: dict[str, TurnMarkup] = {}

    def __getstate__(self) -> tuple[Any, TurnMarkup]:
        return self._state, self.markup

    def __setstate__(self, state: tuple[Any, TurnMarkup]) -> None:
        self._state, self.markup = state
        self._compile()

    def reads(self, variable: str) -> bool:
        return variable in self._program.variables

    @property
    def variables(self) -> frozenset[str]:
        return frozenset(self._program.variables)

    @property
    def words(self) -> frozenset[str]:
        return self._program.words

    def _learn(self, arguments: Mapping[str, Any]) -> TurnMarkup:
        _, _, added_tokens, _, tools = self._state
        return learn_markup(self._program, {**self._variables, **arguments}, added_tokens, tools)

    def _markup_with(self, arguments: Mapping[str, Any]) -> TurnMarkup:
        """A record's arguments can change the generation prompt, so each new set is probed."""
        key = repr(arguments)
        markup = self._markups.get(key)
        if markup is None:
            try:
                markup = self._learn(arguments)
            except Unsure as error:
                raise RecordError("no reliable mask", f"with these chat_template_kwargs, {error}") from None
            if len(self._markups) >= _MARKUPS_KEPT:
                self._markups.clear()
            self._markups[key] = markup
        return markup

    def _variables_for(
        self, messages: list[Message], tools: list[Any] | None, arguments: Mapping[str, Any] | None
    ) -> tuple[dict[str, Any], TurnMarkup]:
        markup, variables = self.markup, self._variables.copy()
        if arguments and (read := {key: value for key, value in arguments.items() if self.reads(key)}):
            markup = self._markup_with(read)
            variables.update(read)
        if arguments and DATE in arguments:
            variables.update(_clock(arguments[DATE]))
        variables["messages"] = markup.form.adapt(messages)
        if tools is not None:
            variables["tools"] = tools
        return variables, markup

    def render(
        self, messages: list[Message], tools: list[Any] | None, arguments: Mapping[str, Any] | None
    ) -> tuple[str, list[Span], list[Loss]]:
        variables, markup = self._variables_for(messages, tools, arguments)
        trace = Trace(self._program, variables)
        text, spans, lost = find_spans(trace, messages, markup)
        if tools:
            lost += lost_from_tools(text, tools, are_read=self.reads("tools"))
        if arguments:
            lost += [Loss(-1, VARIABLE, name) for name, value in arguments.items() if lost_variable(text, value)]
        if markup.tagged:
            spans = narrow_to_tags(text, spans, trace.tagged(), markup.stops)
        return text, spans, lost

    def prompt(self, messages: list[Message], tools: list[Any] | None, arguments: Mapping[str, Any] | None) -> str:
        variables = self._variables_for(messages, tools, arguments)[0]
        return Trace(self._program, variables | {"add_generation_prompt": True}).text


def _clock(date: str) -> dict[str, Any]:
    try:
        moment = datetime.fromisoformat(date)
    except (TypeError, ValueError):
        raise RecordError("wrong type", f"{DATE!r} is {str(date)[:40]!r}. Write it as 2025-06-28.") from None
    # A function of our own, since a bound method would lead a template to the datetime.
    return {"strftime_now": lambda form: moment.strftime(form)}


def _compile_template(source: str) -> Program:
    try:
        return compile_template(source)
    except TemplateSyntaxError as error:
        raise Unsure(f"has an error on line {error.lineno}: {str(error.message).rstrip('.')}", "Fix it") from None
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise Unsure(f"can't be compiled: {getattr(error, 'msg', 'it is nested too deep')}", "Fix it") from None

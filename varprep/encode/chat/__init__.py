"""Chat templates: the text that transformers renders, and the span of it that each assistant turn trains.

Jinja is imported only when a template is loaded.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from datetime import date, datetime, timezone
from typing import TYPE_CHECKING, Any, NamedTuple

from varprep.base import digests
from varprep.base.frozen import frozen
from varprep.encode.chat.habits import Habits, learn_habits
from varprep.encode.chat.losses import Loss
from varprep.encode.tokenizer.finding import template_sources
from varprep.errors import RecordError, UsageError, VarprepError

if TYPE_CHECKING:
    from varprep.encode.chat.renderer import Renderer

__all__ = ["Rendered", "Template", "has_template", "load_template"]


class Rendered(NamedTuple):
    text: str
    """What transformers renders, and a last stop token if the template ends turns only by opening the next."""
    spans: list[tuple[int, int, int]]
    """Message index, start and end in characters, rising. A turn has two if the template puts tool results inside it,
    and none if the template drops it or leaves it out of its `generation` blocks."""
    lost: Sequence[Loss]
    """What did not reach the text."""


@frozen(eq=False)
class Template:
    """A probed template. It can be pickled, and shared by threads."""

    digest: str
    """A hash of the template's source, its variables and the date."""
    date: str | None
    """The day that `strftime_now` gives, if the template calls it."""
    stop: str
    warnings: list[str]
    habits: Habits
    _default: "Renderer"
    _with_tools: "Renderer"

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[Any] | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> Rendered:
        """Raises RecordError if the template rejects the chat, or if a span can't be trusted."""
        if not messages:
            raise RecordError("empty chat", "the chat has no messages. Remove the record.")
        renderer = self._default if tools is None else self._with_tools
        text, spans, lost = renderer.render(messages, tools, arguments)
        return Rendered(text, spans, tuple(lost))

    def header(self, tools: list[Any] | None) -> str:
        """What it usually opens an answer with, before any thought. It may be empty."""
        return (self._default if tools is None else self._with_tools).markup.header

    @property
    def stop_tokens(self) -> tuple[str, ...]:
        """The tokens at which generating must stop, the usual one first.

        One that ends only a chat's earlier answers is not among them: gpt-oss also writes its <|end|> after reasoning.
        """
        found = [self.stop]
        for stops in (self._default.markup.stops, self._with_tools.markup.stops):
            found += [stops.usual, stops.after_call, *(opening.strip() for opening in stops.ahead)]
            found += stops.of_calls
            found += stops.results[:1] if stops.results else ()
        return tuple(dict.fromkeys(found))

    def prompt(
        self, messages: list[dict[str, Any]], tools: list[Any] | None, arguments: Mapping[str, Any] | None
    ) -> str:
        """What a model is given at inference, to answer these messages."""
        return (self._default if tools is None else self._with_tools).prompt(messages, tools, arguments)


def has_template(files: Mapping[str, bytes]) -> bool:
    try:
        return bool(template_sources(files, ""))
    except VarprepError:
        # There is one, and loading it will say what is wrong.
        return True


def load_template(
    files: Mapping[str, bytes],
    *,
    tokens: Mapping[str, str],
    added_tokens: Collection[str],
    arguments: Mapping[str, Any],
    name: str,
) -> Template:
    """Compile and probe the template among a tokenizer's `files`. Raises VarprepError unless its masks are reliable."""
    from varprep.encode.chat.renderer import Renderer
    from varprep.encode.chat.samples import Unsure

    sources = template_sources(files, name)
    if not sources:
        raise VarprepError(f"{name} has no chat template. Pass --chat-template chatml, a Jinja file or a chat model.")
    if "default" not in sources:
        raise VarprepError(
            f"{name} has the chat templates {', '.join(sorted(sources))} but no default. Pass one with --chat-template."
        )
    used = {key: sources[key] for key in ("default", "tool_use") if key in sources}
    given, today = {**tokens, **arguments}, _today()
    eos = tokens.get("eos_token")
    known = sorted({*added_tokens, eos} if eos else added_tokens)
    try:
        renderers = [Renderer(source, given, known, today, key == "tool_use") for key, source in used.items()]
    except Unsure as error:
        raise VarprepError(f"{name}: {error}") from None
    day = today if any(renderer.reads("strftime_now") for renderer in renderers) else None
    stop = renderers[0].markup.stops.usual
    habits, warnings = learn_habits(renderers, used.values(), arguments), []
    if stop != eos:
        warnings.append(
            f"{name}: the chat template ends an answer with {stop}, which is not the EOS token ({eos}). "
            f"Make {stop} a stop token when you generate."
        )
    return Template(digests.of_values(used, given, day), day, stop, warnings, habits, renderers[0], renderers[-1])


def _today() -> str:
    pinned = os.environ.get("SOURCE_DATE_EPOCH")
    if not pinned:
        return date.today().isoformat()
    try:
        return datetime.fromtimestamp(int(pinned), timezone.utc).date().isoformat()
    except (ValueError, OverflowError, OSError):
        raise UsageError(f"SOURCE_DATE_EPOCH is {pinned!r}. Set it to the seconds since 1970, or unset it.") from None

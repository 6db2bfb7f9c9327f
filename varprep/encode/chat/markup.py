"""How a template opens and closes its turns, as rendering sample chats shows."""

from collections.abc import Mapping

from varprep.base.frozen import frozen
from varprep.encode.chat.message_form import MessageForm


@frozen
class Stops:
    usual: str
    """The stop token of a chat's last answer."""
    after_call: str
    """The stop token to append to a last turn that calls tools."""
    endings: tuple[tuple[str, int], ...]
    """The ways a turn ends, from its stop token on, each with the number of characters after that token."""
    ahead: tuple[str, ...]
    """For a template that ends a turn only by opening the next: the openings, up to their first token."""
    continues: bool
    """Whether an assistant turn runs on into another with no stop token between them."""
    results: tuple[str, str] | None
    """The tokens around a tool's result, for a template that writes results inside the turn that asked for them."""
    of_calls: tuple[str, ...]
    """The tokens that end only turns with tool calls."""


@frozen
class TurnMarkup:
    form: MessageForm
    loops: frozenset[int]
    """The template's loops that write the turns."""
    headers: Mapping[str, tuple[str, ...]]
    """By the role of the message before: the ways an assistant turn starts that are not trained, longest first."""
    header: str
    """The usual one of those, without any thought that it opens."""
    stops: Stops
    tagged: bool
    """Whether `generation` blocks mark the answers."""

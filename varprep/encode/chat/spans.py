"""Cuts each assistant turn down to its trained span, and checks the result."""

from varprep.encode.chat.losses import CONTENT, Loss, holds, lost_from_turn, lost_keys
from varprep.encode.chat.markup import TurnMarkup
from varprep.encode.chat.trace import Span, Trace, unreliable_mask_error
from varprep.encode.records.chats import IMAGES, PARTS, Message


def find_spans(trace: Trace, messages: list[Message], markup: TurnMarkup) -> tuple[str, list[Span], list[Loss]]:
    """The text, its trained spans and what it lacks. Raises RecordError rather than guess."""
    text = trace.text
    spans: list[Span] = []
    lost: list[Loss] = []
    # Messages before `checked` have been found in text[:position].
    checked = position = 0
    for index, opening, end in trace.turns(markup.loops):
        if opening == end and not markup.stops.ahead:
            continue
        message = messages[index]
        content = message.get("content") or ""
        first = index
        while trace.joined and first > checked and messages[first - 1]["role"] == "assistant":
            first -= 1
        headers = markup.headers.get(messages[first - 1]["role"] if first else "") or markup.headers["user"]
        for header in headers:
            if text.startswith(header, opening, end):
                start = opening + len(header)
                break
        else:
            raise unreliable_mask_error(f"message {index + 1} doesn't start with the template's assistant header")
        if start < position:
            raise unreliable_mask_error("the template writes the turns out of order")
        for number in range(checked, first):
            other = messages[number]
            said = other.get("content")
            if not said or len(other) > 2 or text.find(said, position, start) < 0 or other["role"] == "assistant":
                lost += _lost_between(text, other, number, position, start)
        # It is usually right after the header, where comparing is much quicker than searching.
        is_held = text.startswith(content, start, end) or text.find(content, start, end) >= 0
        if len(message) > 2 or not is_held:
            if not headers[-1] and content.startswith(header):
                # What looked like a header is the content of a turn that has none.
                start = opening if text.startswith(content, opening) else start
            lost += _check_turn(text, message, index, opening, start, end)
        checked = index + 1
        if first < index:
            start = _split_joined(text, messages, first, index, start, end, spans, lost)
        if markup.stops.results and message.get("tool_calls") and _role(messages, checked) == "tool":
            while _role(messages, checked) == "tool":
                checked += 1
            called, resumed = _find_results(text, markup.stops.results, checked - index - 1, start, end)
            spans.append((index, start, called))
            for number in range(index + 1, checked):
                lost += _lost_between(text, messages[number], number, called, resumed)
            start = position = resumed
            if not text[start:end].strip():
                continue
        for ending, after in markup.stops.endings:
            if text.endswith(ending, start, end):
                end -= after
                break
        else:
            text, end = _stop_outside(text, messages, index, checked, end, markup)
        if start < end:
            spans.append((index, start, end))
        position = end
    for number in range(checked, len(messages)):
        lost += _lost_between(text, messages[number], number, position, len(text))
    return text, spans, lost


def _role(messages: list[Message], index: int) -> str | None:
    return messages[index]["role"] if index < len(messages) else None


def _split_joined(
    text: str, messages: list[Message], first: int, last: int, start: int, end: int, spans: list[Span], lost: list[Loss]
) -> int:
    """Give each joined message but the last its own span, and return where the last starts."""
    for index in range(first, last):
        said = (messages[index].get("content") or "").strip()
        at = text.find(said, start, end)
        if at < 0 or not said or messages[index].get("tool_calls"):
            raise unreliable_mask_error(f"the template joins message {index + 1} with the next")
        lost += lost_from_turn(text, messages[index], index, start, end)
        spans.append((index, start, at + len(said)))
        start = at + len(said)
    return start


def _check_turn(text: str, message: Message, index: int, opening: int, start: int, end: int) -> list[Loss]:
    lost = lost_from_turn(text, message, index, start, end)
    if lost:
        # The generation prompt may supply the first characters of the content, such as "<think>".
        lost = lost_from_turn(text, message, index, opening, end)
    if Loss(index, CONTENT) in lost and not message.get("tool_calls") and holds(text, message["content"], 0, len(text)):
        raise unreliable_mask_error(f"the content of message {index + 1} is not in its turn")
    return lost


def _lost_between(text: str, message: Message, index: int, start: int, end: int) -> list[Loss]:
    """What is lost from a message that has no span, and belongs in text[start:end]."""
    role, said = message["role"], message.get("content")
    if role == "assistant":
        if said and said.strip() and text.find(said.strip(), start, end) >= 0:
            raise unreliable_mask_error("the template writes an assistant turn outside its loop over the messages")
        return lost_from_turn(text, message, index, start, end)
    if role in ("system", "developer"):  # templates move these, as far as into the last user turn
        start, end = 0, len(text)
    lost = lost_keys(text, message, index, start, end) if len(message) > 2 else []
    if IMAGES in message:  # the template may write much between the texts
        is_held = all(holds(text, part["text"], start, end) for part in message[PARTS] if "text" in part)
        return lost if is_held else [*lost, Loss(index, CONTENT)]
    if not said or holds(text, said, start, end):
        return lost
    if role == "user" and said.strip() in text:
        raise unreliable_mask_error("a user's message is not between the turns around it")
    return [*lost, Loss(index, CONTENT)]


def _find_results(text: str, around: tuple[str, str], count: int, start: int, end: int) -> tuple[int, int]:
    """Where the model stops for the results inside its turn, and where it goes on."""
    opener, closer = around
    if text.count(opener, start, end) != count or text.count(closer, start, end) != count:
        raise unreliable_mask_error(f"a turn with {count} tool results has another number of {opener} or {closer}")
    return text.find(opener, start, end) + len(opener), text.rfind(closer, start, end) + len(closer)


def _stop_outside(
    text: str, messages: list[Message], index: int, following: int, end: int, markup: TurnMarkup
) -> tuple[str, int]:
    """The text and the end of a span whose turn holds no stop token."""
    for stop in markup.stops.ahead:
        if text.startswith(stop, end):
            return text, end + len(stop)
    if markup.stops.continues and _role(messages, following) == "assistant":
        return text, end
    if markup.stops.ahead and not text[end:].strip():
        text += markup.stops.after_call if messages[index].get("tool_calls") else markup.stops.usual
        return text, len(text)
    raise unreliable_mask_error(f"message {index + 1} doesn't end in a stop token")

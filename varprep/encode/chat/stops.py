"""Learns how assistant turns end."""

import re
from collections.abc import Collection

from varprep.encode.chat.markup import Stops
from varprep.encode.chat.samples import Probe, Unsure, words_of


def learn_stops(probes: list[Probe], added_tokens: Collection[str], eos: object) -> Stops:
    """Raises Unsure if an answer in the first probe, the plain chat, ends in no token."""
    everything = "".join(probe.text for probe in probes)
    used = sorted((token for token in added_tokens if token.strip() and token in everything), key=len, reverse=True)
    token = re.compile("|".join(map(re.escape, used)) or "(?!)")
    plain = probes[0]
    opening = plain.text.partition(plain.messages[0]["content"])[0]
    index, _, end = plain.turns[0]
    closes = token.search(_after(plain, index, end)) is not None
    usual = after_call = ""
    endings: dict[str, int] = {}
    ahead: list[str] = []
    of_calls: list[str] = []
    continues = False
    results = _learn_results(probes, token)
    for probe in probes:
        roles = [message["role"] for message in probe.messages] + [None]
        for index, start, end in probe.turns:
            calls = "tool_calls" in probe.messages[index]
            tail = _after(probe, index, end)
            if calls and probe.text.endswith(tuple(endings), start, end):
                continue
            if calls:
                # Where answers end in no token, the one that closes a call's markup is no stop token either.
                stop = _last_token(token, probe.text[start:end]) if closes else None
            else:
                stop = _first_stop(token, tail, opening, eos)
            if stop and not (results and stop[0] == results[1]):
                endings[stop[0] + stop.string[stop.end() :]] = len(stop.string) - stop.end()
                endings[stop[0]] = 0
                usual = stop[0] if probe is plain else usual
                if calls:
                    of_calls.append(stop[0])
            elif roles[index + 1] == "assistant":
                continues = True
            elif not closes and (calls or not tail.strip()):
                following = probe.text[end:]
                if stop := token.match(following, len(following) - len(following.lstrip())):
                    ahead.append(following[: stop.end()])
                    usual = usual or stop[0]
                    after_call = after_call or (stop[0] if calls else "")
            if probe is plain and not usual:
                raise _no_stop(tail.strip() or probe.text[end:].partition("Qz")[0].strip())
    # The whole ending is tried before the bare token, and the commonest first.
    openings = tuple(dict.fromkeys(ahead))
    return Stops(usual, after_call or usual, tuple(endings.items()), openings, continues, results, tuple(of_calls))


def _no_stop(marker: str) -> Unsure:
    if not marker:
        return Unsure("ends an assistant turn with no stop token", "Write {{ eos_token }} after each answer")
    return Unsure(
        f"ends an assistant turn with {marker[:40]!r}, which is not a token of this tokenizer, "
        "so the model would not learn to stop",
        "Add it to the tokenizer",
    )


def _after(probe: Probe, index: int, end: int) -> str:
    """The text that the template writes in a turn after the message's content."""
    _, found, tail = probe.text[:end].rpartition(words_of(probe.messages[index])[-1])
    return tail if found else ""


def _first_stop(token: re.Pattern[str], tail: str, opening: str, eos: object) -> re.Match[str] | None:
    """The last of the first run of tokens, short of EOS's successor and of what opens a user's turn."""
    stop = token.search(tail)
    while stop and stop[0] != eos and not opening.endswith(tail[stop.end() :]):
        following = token.match(tail, stop.end())
        if not following:
            break
        stop = following
    return stop


def _last_token(token: re.Pattern[str], turn: str) -> re.Match[str] | None:
    """The token that the turn ends in, white space aside."""
    return next((match for match in token.finditer(turn) if not turn[match.end() :].strip()), None)


def _learn_results(probes: list[Probe], token: re.Pattern[str]) -> tuple[str, str] | None:
    """A call with no result ends in the token that opens one, and a result inside the turn ends in its closer."""
    opener = closer = None
    for probe in probes:
        for index, start, end in probe.turns:
            message, turn = probe.messages[index], probe.text[start:end]
            if "content" in message:
                continue
            if index + 1 == len(probe.messages):
                opener = _last_token(token, turn)
            elif probe.messages[index + 1]["content"] in turn:
                closer = closer or _last_token(token, turn)
    return (opener[0], closer[0]) if opener and closer else None

"""Makes one turn of an answer that was logged in pieces, and puts each tool's result in the place of its call."""

from typing import Any

from varprep.encode.records.chats import METADATA, PARTS, UNKNOWN, WEIGHT, Message
from varprep.errors import RecordError


def with_whole_turns(messages: list[Message]) -> list[Message]:
    """The messages as a model would have seen and written them. Those given are never changed."""
    turns: list[Message] = []
    for message in messages:
        if turns and message["role"] == "assistant" == turns[-1]["role"] and _is_continued_by(turns[-1], message):
            turns[-1] = _join_answers(turns[-1], message)
        else:
            turns.append(message)
    for index, message in enumerate(turns):
        if "tool_calls" in message:
            end = index + 1
            while end < len(turns) and turns[end]["role"] == "tool":
                end += 1
            if end > index + 1:
                turns[index:end] = _with_results_in_call_order(
                    message, turns[index + 1 : end], index, is_last=end == len(turns)
                )
    return turns


def with_speakers(messages: list[Message]) -> list[Message]:
    """Where several speakers share a role, their names are a part of the chat, which the template must write."""
    named = [(message["role"], name) for message in messages if (name := _speaker(message))]
    roles = [role for role, _ in set(named)]
    if len(roles) == len(set(roles)):
        return messages
    marked = []
    for message in messages:
        name = _speaker(message)
        if name and roles.count(message["role"]) > 1 and not message["content"].lstrip("[*< ").startswith(name):
            message = message | {UNKNOWN: {**message.get(UNKNOWN, {}), "name": name}}
        marked.append(message)
    return marked


def _speaker(message: Message) -> str | None:
    name = message[METADATA].get("name") if METADATA in message else None
    return name if isinstance(name, str) and message["role"] in ("user", "assistant") else None


def check_first_result(messages: list[Message]) -> None:
    """Refuse a chat that has the result of a call before any answer."""
    for message in messages:
        if message["role"] == "assistant":
            return
        if "tool_call_id" in message:
            raise _unmatched_error("a tool's result comes before any call, so the start of the chat is missing")


def partly_trained() -> RecordError:
    return RecordError("wrong weight", "only a part of one turn is marked as trained. Give the whole turn one mark.")


def _is_continued_by(answer: Message, following: Message) -> bool:
    """A turn is reasoning, then text, then calls. Two texts are one turn only if they carry one id."""
    if all("is_chunk" in message.get(METADATA, {}) for message in (answer, following)):
        raise RecordError("two answers in a row", "an answer is in the chunks of a stream. Add them up with --map.")
    if not answer["content"] and "tool_calls" not in answer:
        return True
    if "tool_calls" in following and not following["content"] and "reasoning_content" not in following:
        return True
    own, other = (message.get(METADATA, {}).get("id") for message in (answer, following))
    return own is not None and own == other


def _join_answers(answer: Message, following: Message) -> Message:
    # In ms-swift, the first call's mark holds for all the calls.
    weight = answer.get(WEIGHT, 1)
    is_unmarked_thought = WEIGHT not in answer and not answer["content"] and "tool_calls" not in answer
    if following.get(WEIGHT, weight if "tool_calls" in answer else 1) != weight and not is_unmarked_thought:
        raise partly_trained()
    turn = answer | following
    for key, separator in (("content", "\n"), ("reasoning_content", "\n\n")):
        if key in turn:
            turn[key] = separator.join(filter(None, (answer.get(key), following.get(key))))
    if answer["content"] and following["content"]:
        turn.pop(PARTS, None)
    if "tool_calls" in turn:
        turn["tool_calls"] = answer.get("tool_calls", []) + following.get("tool_calls", [])
    if UNKNOWN in answer and UNKNOWN in following:
        first, second = answer[UNKNOWN], following[UNKNOWN]
        turn[UNKNOWN] = first | second | {key: [first[key], second[key]] for key in first.keys() & second.keys()}
    return turn


def _with_results_in_call_order(
    answer: Message, results: list[Message], number: int, *, is_last: bool
) -> list[Message]:
    """The answer and its results in the order of its calls, since most templates tie them by place, and with the
    same ids, since the others tie them by id."""
    calls: list[dict[str, Any]] = answer["tool_calls"]
    ids = [call.get("id") for call in calls]
    has_ids = None not in ids and len(set(map(str, ids))) == len(ids)
    if has_ids and ids == [result.get("tool_call_id") for result in results]:
        return [answer, *results]
    places = _call_of_each_result(calls, results, has_ids)
    if not is_last and (skipped := set(range(max(places))) - set(places)):
        name = calls[min(skipped)]["function"]["name"]
        raise _unmatched_error(
            f"the call of {name[:40]!r} has no result, so the next result would be taken for its own"
        )
    if not has_ids and (len(calls) > 1 or "tool_call_id" in results[0]):
        given = {place: result.get("tool_call_id") for place, result in zip(places, results, strict=True)}
        is_usable = None not in given.values() and len(set(given.values())) == len(calls)
        # Nine characters, as Mistral's templates demand.
        ids = [given[place] if is_usable else f"c{number:04}{place:04}" for place in range(len(calls))]
        answer = answer | {"tool_calls": [call | {"id": one} for call, one in zip(calls, ids, strict=True)]}
    ordered = sorted(zip(places, results, strict=True), key=lambda pair: pair[0])
    return [answer, *(one if ids[place] is None else one | {"tool_call_id": ids[place]} for place, one in ordered)]


def _call_of_each_result(calls: list[dict[str, Any]], results: list[Message], has_ids: bool) -> list[int]:
    """The call that each result answers: by its id, or else by its name, or else by its place."""
    by_id = {str(call["id"]): place for place, call in enumerate(calls)} if has_ids else {}
    found: dict[int, int] = {}
    for index, result in enumerate(results):
        if has_ids and (call_id := str(result.get("tool_call_id", ""))):
            if call_id not in by_id:
                raise _unmatched_error(f"a result has the id {call_id[:40]!r}, which no call just before it has")
            found[index] = by_id[call_id]
    taken = set(found.values())
    free = [place for place in range(len(calls)) if place not in taken]
    for index, result in enumerate(results):
        if index in found:
            continue
        if not free and len(calls) > 1:
            raise _unmatched_error(
                f"{len(results)} results follow {len(calls)} calls, and no id says which belongs to which"
            )
        name = result.get(METADATA, {}).get("name")
        found[index] = next((at for at in free if calls[at]["function"]["name"] == name), free[0] if free else 0)
        if free:
            free.remove(found[index])
    return [found[index] for index in range(len(results))]


def _unmatched_error(cause: str) -> RecordError:
    return RecordError("unmatched result", f"{cause}. Fix the record, or reshape it with --map.")

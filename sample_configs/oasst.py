"""Reads the conversation trees of OpenAssistant (OASST1 and OASST2, the `*.trees.jsonl.gz` files).

varprep tokenize trees.jsonl --map sample_configs/oasst.py:best_path --tokenizer MODEL -o chats
"""

ROLES = {"prompter": "user", "assistant": "assistant"}


def best_path(tree):
    """One chat for each tree: at every turn, the reply that the reviewers ranked best."""
    messages, node = [], tree["prompt"] if is_usable(tree["prompt"]) else None
    while node:
        messages.append({"role": ROLES[node["role"]], "content": node["text"]})
        node = min(replies(node), key=rank, default=None)
    if messages and messages[-1]["role"] == "user":
        messages.pop()
    return {"messages": messages} if messages else None


def best_and_worst(tree):
    """A preference pair for each question whose answers were ranked."""
    pairs, waiting = [], [([], tree["prompt"])] if is_usable(tree["prompt"]) else []
    while waiting:
        before, node = waiting.pop()
        prompt = [*before, {"role": ROLES[node["role"]], "content": node["text"]}]
        ranked = sorted((reply for reply in replies(node) if reply.get("rank") is not None), key=rank)
        if node["role"] == "prompter" and len(ranked) > 1:
            pairs.append({"prompt": prompt, "chosen": ranked[0]["text"], "rejected": ranked[-1]["text"]})
        waiting += [(prompt, reply) for reply in replies(node)]
    return pairs


def is_usable(message):
    return not message.get("deleted") and message.get("review_result") is not False


def replies(message):
    return [reply for reply in message.get("replies") or [] if is_usable(reply)]


def rank(message):
    """0 is the best. A reply without a rank comes last."""
    return float("inf") if message.get("rank") is None else message["rank"]

"""Small made-up datasets. Ids go in as they are, so a test knows every token that should come out."""

import functools
import json
import random
import re
import tempfile
from pathlib import Path

import pyarrow as pa

BOS, EOS, IGNORE = 1, 2, -100
SCORED_COLUMNS = {"token_column": ["top", "score"], "weight_column": "w"}
WORDS = [f"w{number}" for number in range(300)]
TEMPLATE = (
    "<s>{% for message in messages %}<{{ message.role }}> {{ message.content }} </s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


@functools.cache
def _tokenizer_home():
    home = tempfile.TemporaryDirectory()
    special = ["<unk>", "<s>", "</s>", "<system>", "<user>", "<assistant>"]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": token, "special": True, **flags} for i, token in enumerate(special)],
        "normalizer": None,
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, text],
            "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
        "decoder": None,
        "model": {"type": "WordLevel", "vocab": {t: i for i, t in enumerate(special + WORDS)}, "unk_token": "<unk>"},
    }
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    Path(home.name, "tokenizer.json").write_text(json.dumps(tokenizer))
    Path(home.name, "tokenizer_config.json").write_text(json.dumps(config))
    return home


def tiny_tokenizer():
    """A folder with a tokenizer that loads at once: word `wN` is id N + 6. It adds BOS, and pads with EOS."""
    return _tokenizer_home().name


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def sentence(rng, most):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))


def texts(count, most=40, seed=0):
    rng = random.Random(seed)
    return [{"text": sentence(rng, most), "level": rng.randint(0, 5)} for _ in range(count)]


def chats(count, most=8, seed=0):
    rng = random.Random(seed)
    roles = [["user", "assistant"] * rng.randint(1, 3) for _ in range(count)]
    return [{"messages": [{"role": role, "content": sentence(rng, most)} for role in chat]} for chat in roles]


def pairs(count, most=20, seed=0):
    rng = random.Random(seed)
    return [
        {
            "prompt": sentence(rng, most),
            "chosen": f" w0 {sentence(rng, most)}",
            "rejected": f" w1 {sentence(rng, most)}",
        }
        for _ in range(count)
    ]


def long_answers(count, most=4, seed=0):
    """Pairs whose answers have several turns. The assistant says words below w150, and the user the others."""
    rng = random.Random(seed)

    def turn(role, *first):
        words = rng.choices(WORDS[2:150] if role == "assistant" else WORDS[150:], k=rng.randint(1, most))
        return {"role": role, "content": " ".join([*first, *words])}

    def answer(first):
        return [turn("assistant", first), *map(turn, ["user", "assistant"] * rng.randint(0, 2))]

    return [{"prompt": [turn("user")], "chosen": answer("w0"), "rejected": answer("w1")} for _ in range(count)]


def long_completions(count, most=4, seed=0):
    return [
        {"prompt": pair["prompt"], "completion": pair["chosen"], "label": number % 3 > 0}
        for number, pair in enumerate(long_answers(count, most, seed))
    ]


def unpaired(count, most=20, seed=0):
    rng = random.Random(seed)
    return [
        {"prompt": sentence(rng, most), "completion": f" {sentence(rng, most)}", "label": rng.random() < 0.5}
        for _ in range(count)
    ]


CLASSES = ("negative", "neutral", "positive")


def classified(count, most=20, seed=0):
    """For the worked example of CONTRIBUTING.md. A text's class follows from the id of its first word."""
    return [{"text": one["text"], "label": CLASSES[ids_of(one["text"])[1] % 3]} for one in texts(count, most, seed)]


def scored(count, seed=0, masked=False):
    """Every value follows from its token's id, and the weight from any id of the example."""
    rng, records = random.Random(seed), []
    for _ in range(count):
        group = rng.randrange(3)
        ids = [6 + 3 * rng.randrange(90) + group for _ in range(rng.randint(4, 40))]
        record = {
            "input_ids": ids,
            "top": [[n, n + 1] for n in ids],
            "score": [-n / 4 for n in ids],
            "w": scored_weight(ids[0]),
        }
        records.append(record | ({"labels": [IGNORE] * 2 + ids[2:]} if masked else {}))
    return records


def scored_weight(token):
    return (0.1, 1, 7)[token % 3]


def ids_of(text):
    """What the tiny tokenizer makes of a text record."""
    return [BOS, *(int(word[1:]) + 6 for word in text.split()), EOS]


def table(folder, split="train"):
    """A split's shards, read with pyarrow alone."""
    return pa.concat_tables(pa.ipc.open_stream(path).read_all() for path in sorted(Path(folder, split).glob("*.arrow")))


def provenance(folder, split="train"):
    return table(Path(folder, ".provenance"), split)


def manifest(folder):
    return json.loads(Path(folder, "varprep.json").read_text())


def shard_bytes(folder):
    """The shards and their provenance, by path."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(Path(folder).rglob("*.arrow"))}


def snippets(page):
    """The language and the code of each shell or Python block on a page of the docs."""
    text = (Path(__file__).parents[1] / page).read_text()
    return re.findall(r"^```(sh|python)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def card_settings(folder):
    """The lines of a dataset's card that say how to train on it."""
    section = Path(folder, "README.md").read_text().split("## Training on it\n")[1].split("\n## ")[0]
    return [line.removeprefix("    ") for line in section.strip("\n").splitlines()]

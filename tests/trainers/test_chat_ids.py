"""Ids against transformers, and masks against the offsets of tokenizers 0.x and TRL's tagged templates."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import trl
from tokenizers import AddedToken, normalizers
from tokenizers import Tokenizer as Reference
from transformers import PreTrainedTokenizerFast

from varprep.encode.encoder import make_encoder
from varprep.encode.tokenizer.finding import find_tokenizer, with_template
from varprep.encode.tokenizer.loading import Tokenizer
from varprep.options.encoding import EncodeOptions

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = [
    "openai-community/gpt2",
    SMOL,
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
]
TEMPLATES = Path(trl.__file__).parent / "chat_templates"
WORDS = [
    "the",
    "Answer",
    "unbelievable",
    "é",
    "cafe\u0301",
    "你好",
    "🙂",
    "12",
    "it's",
    " ",
    "  ",
    "\n",
    "\n\n",
    ".",
    ":",
]


def texts(seed, count):
    rng = random.Random(seed)
    return ["So " + " ".join(rng.choices(WORDS, k=rng.randrange(12))) + rng.choice(WORDS[:9]) for _ in range(count)]


def examples(tokenizer, records, **options):
    encoded = make_encoder(records, tokenizer, EncodeOptions(tokenizer="x", **options)).encode(records)
    assert len(encoded.lengths) == len(records)
    labels = encoded.ids if encoded.labels is None else encoded.labels
    ends = np.cumsum(encoded.lengths)[:-1]
    both = zip(np.split(encoded.ids, ends), np.split(labels, ends), strict=True)
    return [(ids.tolist(), (own != -100).tolist()) for ids, own in both]


def reference_for(tokenizer):
    backend = Reference.from_str(tokenizer.files["tokenizer.json"].decode())
    return PreTrainedTokenizerFast(tokenizer_object=backend, **tokenizer.roles)


def smol_with(template, tokens=(), normalizer=None):
    files = find_tokenizer(SMOL)
    backend = Reference.from_str(files["tokenizer.json"].decode())
    backend.add_special_tokens([AddedToken(token, normalized=False, special=True) for token in tokens])
    if normalizer:
        backend.normalizer = normalizer
    files["tokenizer.json"] = backend.to_str().encode()
    return Tokenizer.from_files(with_template(files, {"chat_template.jinja": template.encode()}, SMOL), SMOL)


def chats(count):
    roles = ("user", "assistant")
    return [
        [{"role": roles[turn % 2], "content": text} for turn, text in enumerate(texts(seed, 2 + 2 * (seed % 3)))]
        for seed in range(count)
    ]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("accelerator", ["auto", "off"])
def test_text_ids_equal_transformers(model, accelerator):
    tokenizer = Tokenizer.from_files(find_tokenizer(model), model)
    eos, documents = tokenizer.facts["eos_id"], texts(0, 300)
    expected = [ids if ids[-1] == eos else [*ids, eos] for ids in reference_for(tokenizer)(documents)["input_ids"]]
    assert [
        ids for ids, _ in examples(tokenizer, [{"text": one} for one in documents], accelerator=accelerator)
    ] == expected


@pytest.mark.parametrize("model", MODELS)
def test_a_completion_starts_at_the_first_token_whose_offsets_reach_into_it(model):
    tokenizer = Tokenizer.from_files(find_tokenizer(model), model)
    backend = Reference.from_str(tokenizer.files["tokenizer.json"].decode())
    backend.post_processor = None
    joins = random.Random(0).choices([" ", "\n", "\n\n", ": "], k=300)
    records = [
        {"prompt": prompt + join, "completion": answer}
        for prompt, join, answer in zip(texts(1, 300), joins, texts(2, 300), strict=True)
    ]
    for record, (_, mask) in zip(records, examples(tokenizer, records), strict=True):
        offsets = backend.encode(record["prompt"] + record["completion"]).offsets
        assert mask.index(True) == len(tokenizer.opening) + sum(end <= len(record["prompt"]) for _, end in offsets)


@pytest.mark.parametrize("normalizer", [None, normalizers.NFC()])
@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("qwen2_5", ()),
        ("qwen3", ()),
        ("llama3", ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")),
        ("gemma", ("<start_of_turn>", "<end_of_turn>")),
        ("phi3", ("<|user|>", "<|assistant|>", "<|end|>")),
    ],
)
def test_chat_ids_equal_apply_chat_template_and_masks_the_tagged_twins(name, tokens, normalizer):
    tokenizer = smol_with((TEMPLATES / f"{name}.jinja").read_text(), tokens, normalizer)
    stock, tagged = ((TEMPLATES / f"{name}{suffix}.jinja").read_text() for suffix in ("", "_training"))
    reference, conversations = reference_for(tokenizer), chats(30)
    results = examples(tokenizer, [{"messages": messages} for messages in conversations], train_on="assistant")
    for messages, (ids, mask) in zip(conversations, results, strict=True):
        assert ids == reference.apply_chat_template(messages, chat_template=stock, return_dict=False)
        twin = reference.apply_chat_template(
            messages, chat_template=tagged, return_dict=True, return_assistant_tokens_mask=True
        )
        if twin["input_ids"] == ids:
            # The twins also train the newline after a stop token, and Phi-3's the EOS after the whole chat.
            twin["assistant_masks"][-1] &= name != "phi3"
            stops = {*map(reference.convert_tokens_to_ids, tokens[-1:] or ["<|im_end|>"])}
            assert mask == [
                bool(one) and ids[place - 1] not in stops for place, one in enumerate(twin["assistant_masks"])
            ]
        else:
            assert name == "qwen3" and len(messages) > 2


def test_tool_calls_equal_apply_chat_template_on_decoded_arguments():
    template = (TEMPLATES / "qwen3.jinja").read_text()
    tokenizer = smol_with(template)
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]

    def messages(arguments):
        call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
        return [
            {"role": "user", "content": "Add é"},
            {"role": "assistant", "content": "", "reasoning_content": "A tool.", "tool_calls": [call]},
            {"role": "tool", "content": "3"},
            {"role": "assistant", "content": "It is 3."},
        ]

    [(ids, _)] = examples(
        tokenizer, [{"messages": messages('{"a":1}'), "tools": json.dumps(tools)}], train_on="assistant"
    )
    expected = reference_for(tokenizer).apply_chat_template(
        messages({"a": 1}), tools=tools, chat_template=template, return_dict=False
    )
    assert ids == expected

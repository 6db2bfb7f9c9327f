import functools
import json

import numpy as np
import pytest

from varprep.encode.encoder import make_encoder
from varprep.encode.records import counted_warnings
from varprep.encode.tokenizer.finding import find_tokenizer, with_template
from varprep.encode.tokenizer.loading import Tokenizer
from varprep.model.sequences import Sequences
from varprep.options.encoding import EncodeOptions

MODELS = {
    "gpt2": "openai-community/gpt2",
    "smol": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "roberta": "FacebookAI/roberta-base",
    "xlm": "FacebookAI/xlm-roberta-base",
    "bert": "google-bert/bert-base-uncased",
    "t5": "google-t5/t5-small",
}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
PREPEND = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, SPACES]}
PIECES = {
    "first": {"pre_tokenizer": METASPACE},
    "prepend": {"normalizer": PREPEND},
    "unflagged": {"pre_tokenizer": METASPACE, "special": False},
    "rstrip": {"normalizer": PREPEND, "rstrip": True},
}


def pieces_files(normalizer=None, pre_tokenizer=None, rstrip=False, special=True):
    """A small SentencePiece-style BPE with byte fallback, whose post-processor adds BOS."""
    specials = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    merges = [["▁", "a"], ["▁", "b"], ["a", "b"], ["▁a", "b"], ["▁", "▁"], ["o", "k"], ["▁", "ok"]]
    letters = [chr(code) for code in range(33, 127)]
    tokens = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *letters, *map("".join, merges)]
    flags = {"single_word": False, "lstrip": False, "rstrip": rstrip, "normalized": False, "special": special}
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    decoders = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": token, **flags} for index, token in enumerate(specials)],
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [*decoders, {"type": "Fuse"}]},
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "byte_fallback": True,
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": merges,
        },
    }
    return {
        "tokenizer.json": json.dumps(definition).encode(),
        "tokenizer_config.json": b'{"bos_token": "<s>", "eos_token": "</s>"}',
        "chat_template.jinja": b"{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        b"{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    }


@functools.cache
def files_of(name):
    if name in PIECES:
        return pieces_files(**PIECES[name])
    if name == "nfc":
        definition = json.loads(files_of("smol")["tokenizer.json"]) | {"normalizer": {"type": "NFC"}}
        return files_of("smol") | {"tokenizer.json": json.dumps(definition).encode()}
    return find_tokenizer(MODELS[name])


@functools.cache
def named(name, template=None):
    files = files_of(name)
    return Tokenizer.from_files(
        with_template(files, {"chat_template.jinja": template.encode()}, name) if template else files, name
    )


class Result:
    """What some records became, example by example."""

    def __init__(self, records, name="smol", template=None, sample=None, **options):
        self.tokenizer = named(name, template)
        self.encoder = make_encoder(sample or records, self.tokenizer, EncodeOptions(tokenizer=name, **options))
        self.encoded = encoded = self.encoder.encode(records)
        accounted = [*set(encoded.records.tolist()), *(index for index, _, _ in encoded.bad), *encoded.empty]
        assert sorted(accounted) == list(range(len(records)))
        assert encoded.ids.dtype == np.int32 and encoded.lengths.sum() == len(encoded.ids)
        self.ids = self._split(encoded.ids)
        self.labels = self.ids if encoded.labels is None else self._split(encoded.labels)
        self.reasons = {index: reason for index, reason, _ in encoded.bad}
        self.errors = "\n".join(message for _, _, message in encoded.bad)
        self.warnings = "\n".join(self.encoder.warnings + counted_warnings.describe(encoded.counts))

    def _split(self, flat):
        return [part.tolist() for part in np.split(flat, np.cumsum(self.encoded.lengths))[:-1]]

    def text(self, example=0):
        return self.tokenizer.decode(self.ids[example])

    def trained(self, example=0):
        """The text of each run of trained tokens."""
        labels = np.array(self.labels[example])
        runs = np.split(labels, np.flatnonzero(np.diff(labels == -100)) + 1)
        return [self.tokenizer.decode(run) for run in runs if run[0] != -100]

    def all_trained(self):
        return [text for example in range(len(self.ids)) for text in self.trained(example)]

    def sides(self, example=0):
        """A pair's prompt, chosen answer and rejected answer."""
        ids, prompt = self.ids[example], self.encoded.prompt[example]
        middle = Sequences.of(self.encoded.segments).own[2 * example]
        return [self.tokenizer.decode(part) for part in (ids[:prompt], ids[prompt:middle], ids[middle:])]


@pytest.fixture(scope="session")
def encode():
    return Result


@pytest.fixture(scope="session")
def tokenizer_named():
    return named


@pytest.fixture(scope="session")
def chat():
    """Messages from their texts: the user and the assistant take turns."""
    return lambda *texts: [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


@pytest.fixture(scope="session")
def reference():
    """The ids that the tokenizers library gives for one text by itself."""
    import tokenizers

    @functools.cache
    def load(name):
        tokenizer = tokenizers.Tokenizer.from_str(files_of(name)["tokenizer.json"].decode())
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    return lambda name, text, post_process=True: load(name).encode(text, add_special_tokens=post_process).ids

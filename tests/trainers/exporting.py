"""What the tests of exports share."""

import logging
from logging.handlers import BufferingHandler
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

import varprep
from tests import samples

TEXTS = [f"{record['text']} Grüße aus Köln, 東京 и Москва {number}" for number, record in enumerate(samples.texts(90))]


@pytest.fixture(scope="module", params=[("openai-community/gpt2", 2), ("FacebookAI/xlm-roberta-base", 4)], ids=str)
def corpus(request, tmp_path_factory):
    """Examples with a validation split, and transformers' ids for them."""
    (name, size), home = request.param, tmp_path_factory.mktemp("corpus")
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = [
        row if row[-1] == tokenizer.eos_token_id else [*row, tokenizer.eos_token_id]
        for row in tokenizer(TEXTS).input_ids
    ]
    assert (max(map(max, ids)) > 65_535) == (size == 4)
    train, validation = (
        samples.write_jsonl(home / file, [{"text": text} for text in texts])
        for file, texts in (("first.jsonl", TEXTS[:80]), ("second.jsonl", TEXTS[80:]))
    )
    folder = varprep.tokenize(train, validation_input=validation, tokenizer=name, output=home / "examples")
    return SimpleNamespace(
        folder=folder, name=name, size=size, train=ids[:80], validation=ids[80:], tokenizer=tokenizer
    )


def exported(dataset, **options):
    """Export a dataset, and give the settings that its summary prints."""
    logger, handler = logging.getLogger("varprep"), BufferingHandler(1000)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        varprep.export(dataset, **options)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    lines = [record.getMessage() for record in handler.buffer if record.levelno == logging.INFO]
    return [line.strip() for line in lines[lines.index("train with:") + 1 :]]

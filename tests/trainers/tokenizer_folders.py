"""Edited copies of a tokenizer's folder: every way in which the other files add to tokenizer.json."""

import json
import random
from pathlib import Path

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

TOKENS = ["<s>", "</s>", "<plain>", "<new>", "<Img>", "<x>", "the"]
TEXTS = [f"The cat{gap}{token}{gap}sat on {token.lower()}s" for token in TOKENS for gap in ("", "  ")]
TEMPLATE = "{{ bos_token }}|{{ eos_token }}|{{ image_token }}|{{ audio_token }}"


def definition():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.ByteLevel(False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=TOKENS[:2], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(["the cat sat on a mat", "then a"], trainer)
    tokenizer.add_tokens(["<plain>"])
    return json.loads(tokenizer.to_str())


def edited_folder(folder: Path, written: dict, seed: int) -> Path:
    rng, size = random.Random(seed), len(written["model"]["vocab"]) + 1

    def saved(text, **more):
        return {
            "content": text,
            **{f: rng.random() < 0.4 for f in ("lstrip", "rstrip", "single_word", "normalized")},
            **more,
        }

    def some(choices):
        return dict(rng.sample(list(choices.items()), rng.randint(0, len(choices))))

    def pick():
        return rng.choice(TOKENS)

    decoder = {
        str(token["id"]): saved(token["content"], special=rng.random() < 0.7) for token in written["added_tokens"]
    }
    decoder |= {str(size + place): saved(text, special=rng.random() < 0.5) for place, text in enumerate(TOKENS[3:5])}
    config = {"eos_token": pick(), "chat_template": TEMPLATE} | some(
        {
            "added_tokens_decoder": some(decoder),
            "bos_token": rng.choice([pick(), saved(pick(), __type="AddedToken")]),
            "pad_token": pick(),
            "image_token": pick(),
            "additional_special_tokens": rng.sample(TOKENS, 2),
            "extra_special_tokens": rng.choice([rng.sample(TOKENS, 2), {"audio_token": pick()}, {}]),
            "add_prefix_space": rng.random() < 0.5,
            "add_bos_token": True,
            "add_eos_token": True,
        }
    )
    token_map = {"eos_token": saved(pick()), "image_token": pick(), "additional_special_tokens": rng.sample(TOKENS, 2)}
    token_map["extra_special_tokens"] = [pick()]
    older = {"special_tokens_map.json": some(token_map), "added_tokens.json": some({"<x>": size, "<new>": size + 1})}
    padding = {"strategy": "BatchLongest", "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": pick()}
    written = written | some({"padding": padding | {"pad_to_multiple_of": None}})
    folder.mkdir()
    for name, content in ({"tokenizer.json": written, "tokenizer_config.json": config} | some(older)).items():
        (folder / name).write_text(json.dumps(content))
    return folder

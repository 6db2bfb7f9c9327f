"""A tokenizer with new tokens or the ChatML format, for a base model that is to learn them."""

import dataclasses
from collections.abc import Mapping

from varprep.base import words
from varprep.encode.chat import load_template
from varprep.encode.tokenizer import overlay
from varprep.encode.tokenizer.engine import Added, load_engine
from varprep.encode.tokenizer.finding import CHATML, MODEL, TEMPLATE, TOKENIZER, Files, read_settings
from varprep.encode.tokenizer.loading import Tokenizer
from varprep.encode.tokenizer.model import text_model
from varprep.options.encoding import EncodeOptions

_CHATML_START, _CHATML_STOP = "<|im_start|>", "<|im_end|>"


def extended(files: Files, name: str, options: EncodeOptions) -> Tokenizer:
    """The tokenizer with `--add-tokens`. A `--chat-template`'s stop token becomes its EOS, unless one was chosen."""
    engine, is_chatml = load_engine(files[TOKENIZER]), files.get(TEMPLATE) == CHATML
    special = [_CHATML_START, _CHATML_STOP] if is_chatml else []
    present = {token.content for token in engine.added.values()}
    tokens = [
        overlay.added_token({"content": text, "normalized": False}, special=text in special)
        for text in dict.fromkeys([*special, *options.add_tokens])
        if text not in present
    ]
    files = overlay.with_tokens(files, engine, tokens)
    tokenizer = Tokenizer.from_files(files, name, options.eos_token, options.pad_token)
    names = {role: tokenizer.roles[role] for role in ("eos_token", "pad_token") if getattr(options, role)}
    if options.chat_template and not options.eos_token:
        stop = _CHATML_STOP if is_chatml else _stop_token(tokenizer, options)
        if stop != tokenizer.roles["eos_token"]:
            # The pad token stays what it was, since many collators mask every token that equals it.
            names = {"eos_token": stop, "pad_token": tokenizer.engine.vocabulary[tokenizer.facts["pad_id"]]}
    if is_chatml and tokenizer.opening == (tokenizer.facts["bos_id"],):
        names["bos_token"] = tokenizer.engine.vocabulary[tokenizer.opening[0]]
        files[TEMPLATE] = b"{{ bos_token }}" + CHATML
    # transformers makes every named token a special one.
    added: dict[str, Added] = {token.content: token for token in tokenizer.engine.added.values()}
    named = [added.get(text, overlay.added_token(text, special=True))._replace(special=True) for text in names.values()]
    files = overlay.with_tokens(files, tokenizer.engine, named)
    changed = Tokenizer.from_files(
        overlay.with_names(files, names, name), name, names.get("eos_token"), names.get("pad_token")
    )
    grown = changed.facts["vocab_size"] - len(engine.vocabulary)
    return dataclasses.replace(changed, warnings=(_how_to_load(changed, grown, getattr(options, "output", None)),))


def _stop_token(tokenizer: Tokenizer, options: EncodeOptions) -> str:
    return load_template(
        tokenizer.files,
        tokens=tokenizer.roles,
        added_tokens=[token.content for token in tokenizer.engine.added.values()],
        arguments=options.template_arg if isinstance(options.template_arg, Mapping) else {},
        name=str(options.chat_template),
    ).stop


def _how_to_load(tokenizer: Tokenizer, grown: int, output: str | None) -> str:
    model, size = read_settings(tokenizer.files, MODEL, tokenizer.name), tokenizer.facts["vocab_size"]
    rows = text_model(model).get("vocab_size")
    folder = f"{'DATASET' if output in (None, '-') else output}/.tokenizer"
    steps = [f"tokenizer = AutoTokenizer.from_pretrained({folder!r})"]
    if size > (rows if isinstance(rows, int) else size - grown):
        steps.append(f"model.resize_token_embeddings({size})")
    steps.append("model.generation_config.eos_token_id = tokenizer.eos_token_id")
    return (
        f"the dataset has its own tokenizer, with {words.counted(grown, 'new token')} and the EOS "
        f"{tokenizer.roles['eos_token']}. Train and save the model with it: {'; '.join(steps)}"
        + (". With LoRA, also train the embeddings and the output layer." if grown else "")
    )

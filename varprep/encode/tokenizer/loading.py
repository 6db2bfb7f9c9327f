"""A tokenizer: its files, the tokens that have a role, and the facts that later stages need."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from varprep.base import digests, words
from varprep.base.frozen import frozen
from varprep.encode.tokenizer import finding, overlay
from varprep.encode.tokenizer.classes import as_its_class_builds_it
from varprep.encode.tokenizer.engine import VERSION, Added, Engine, load_engine
from varprep.encode.tokenizer.model import architecture, text_model
from varprep.errors import UsageError, VarprepError
from varprep.options.encoding import EncodeOptions
from varprep.options.tokenizer import SavedTokenizer

if TYPE_CHECKING:
    from varprep.encode.chat import Template

_LONGEST_CONTEXT = 10**9
"""transformers writes 1e30 for a length that it doesn't know."""


_CHATML_START, _CHATML_STOP = "<|im_start|>", "<|im_end|>"


@frozen
class Tokenizer:
    name: str
    files: dict[str, bytes] = field(repr=False)
    """Enough to load the same tokenizer again, with the chosen EOS, pad token and template."""
    facts: dict[str, Any]
    roles: dict[str, str]
    """`bos_token`, `eos_token` and so on, as a chat template sees them."""
    opening: tuple[int, ...]
    """The ids that the post-processor puts before a text."""
    closing: tuple[int, ...]
    """The ids that the post-processor puts after a text, then EOS unless that is the last of them."""
    warnings: tuple[str, ...] = ()

    @classmethod
    def from_files(
        cls, files: dict[str, bytes], name: str = "", eos_token: str | None = None, pad_token: str | None = None
    ) -> "Tokenizer":
        place = name or "the tokenizer"
        engine = _compile(files, place)
        chosen = {role: token for role, token in (("eos_token", eos_token), ("pad_token", pad_token)) if token}
        chosen_ids = {}
        for role, token in chosen.items():
            if (number := engine.id_of(token)) is None:
                raise UsageError(f"--{role.replace('_', '-')} {token!r} is not a token of {place}. {_hint(engine)}")
            chosen_ids[role] = number
        files = overlay.with_special_ids(overlay.with_names(files, chosen, place), chosen_ids, place)
        settings, model = (finding.read_settings(files, file, place) for file in (finding.SETTINGS, finding.MODEL))
        opening, closing = _post_processing(engine, place)
        added = (("bos_token", opening[:1]), ("eos_token", closing[-1:]))
        roles = {role: engine.vocabulary[ids[0]] for role, ids in added if ids}
        roles |= named_tokens(files, engine.vocabulary, place)
        ids = {role: engine.id_of(token) for role, token in roles.items()}
        eos, pad = ids.get("eos_token"), ids.get("pad_token")
        if eos is None:
            raise UsageError(f"{place} names no EOS token that it has. Pass --eos-token. {_hint(engine)}")
        length = settings.get("model_max_length")
        facts = {
            "name": name,
            "digest": digests.of_bytes("\0".join(engine.vocabulary).encode()),
            "vocab_size": len(engine.vocabulary),
            "bos_id": ids.get("bos_token"),
            "eos_id": eos,
            "pad_id": eos if pad is None else pad,
            "model_max_length": int(length)
            if isinstance(length, int | float) and 0 < length < _LONGEST_CONTEXT
            else None,
            "architecture": architecture(model),
        }
        # In a template, transformers renders nothing for a token that the config sets to null.
        roles = {role: token for role, token in roles.items() if settings.get(role, True) or role == "eos_token"}
        return cls(name, files, facts, roles, opening, closing if closing[-1:] == (eos,) else (*closing, eos))

    @property
    def engine(self) -> Engine:
        return load_engine(self.files[finding.TOKENIZER])

    @property
    def specials(self) -> list[int]:
        """The ids of the special tokens, without the one that stands for unknown text."""
        engine = self.engine
        return [index for index, token in engine.added.items() if token.special and index not in engine.unknown_ids]

    def template(self, arguments: Mapping[str, Any], name: str) -> "Template":
        """Its chat template with these variables, compiled and probed. Errors call it by the `name`."""
        from varprep.encode.chat import load_template  # which plain text never needs

        added = [token.content for token in self.engine.added.values()]
        return load_template(self.files, tokens=self.roles, added_tokens=added, arguments=arguments, name=name)

    def setting(self, key: str) -> Any:
        return finding.read_settings(self.files, finding.SETTINGS, self.name).get(key)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of some ids, special tokens included."""
        return self.engine.decode(list(map(int, ids)))


def named_tokens(files: dict[str, bytes], vocabulary: Sequence[str], place: str) -> dict[str, str]:
    """The tokens that the files beside tokenizer.json give a role: by their text, or else by their id."""
    roles = overlay.token_names(files, place)
    for model in (finding.read_settings(files, file, place) for file in (finding.MODEL, finding.GENERATION)):
        for role in ("bos_token", "eos_token", "pad_token"):
            given = model.get(f"{role}_id")
            index = given[0] if isinstance(given, list) and given else given
            if type(index) is int and 0 <= index < len(vocabulary) and vocabulary[index]:
                roles.setdefault(role, vocabulary[index])
    return roles


def load_tokenizer(options: EncodeOptions) -> Tokenizer:
    """The tokenizer that the options name, with their added tokens, EOS, pad token and chat template."""
    name = os.fspath(options.tokenizer)
    files = files_as_loaded(name, options.revision)
    if options.chat_template is not None:
        files = finding.with_template(files, finding.find_template(os.fspath(options.chat_template)), name)
    if options.add_tokens or files.get(finding.TEMPLATE) == finding.CHATML:
        tokenizer = _extend_tokenizer(files, str(name), options)
    else:
        tokenizer = Tokenizer.from_files(files, str(name), options.eos_token, options.pad_token)
    return dataclasses.replace(tokenizer, warnings=(*tokenizer.warnings, *_prefix_space_warning(tokenizer)))


def _extend_tokenizer(files: finding.Files, name: str, options: EncodeOptions) -> Tokenizer:
    """The tokenizer with `--add-tokens`. A `--chat-template`'s stop token becomes its EOS, unless one was chosen."""
    engine, is_chatml = load_engine(files[finding.TOKENIZER]), files.get(finding.TEMPLATE) == finding.CHATML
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
        stop = _CHATML_STOP if is_chatml else chosen_template(tokenizer, options).stop
        if stop != tokenizer.roles["eos_token"]:
            # The pad token stays what it was, since many collators mask every token that equals it.
            names = {"eos_token": stop, "pad_token": tokenizer.engine.vocabulary[tokenizer.facts["pad_id"]]}
    if is_chatml and tokenizer.opening == (tokenizer.facts["bos_id"],):
        names["bos_token"] = tokenizer.engine.vocabulary[tokenizer.opening[0]]
        files[finding.TEMPLATE] = b"{{ bos_token }}" + finding.CHATML
    # transformers makes every named token a special one.
    added: dict[str, Added] = {token.content: token for token in tokenizer.engine.added.values()}
    named = [added.get(text, overlay.added_token(text, special=True))._replace(special=True) for text in names.values()]
    files = overlay.with_tokens(files, tokenizer.engine, named)
    changed = Tokenizer.from_files(
        overlay.with_names(files, names, name), name, names.get("eos_token"), names.get("pad_token")
    )
    grown = changed.facts["vocab_size"] - len(engine.vocabulary)
    return dataclasses.replace(changed, warnings=(_how_to_load(changed, grown, getattr(options, "output", None)),))


def chosen_template(tokenizer: Tokenizer, options: EncodeOptions) -> "Template":
    """The tokenizer's template with the variables of `--template-arg`."""
    arguments = options.template_arg if isinstance(options.template_arg, Mapping) else {}
    return tokenizer.template(arguments, str(options.chat_template or tokenizer.name))


def _how_to_load(tokenizer: Tokenizer, grown: int, output: str | None) -> str:
    model, size = finding.read_settings(tokenizer.files, finding.MODEL, tokenizer.name), tokenizer.facts["vocab_size"]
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


def files_as_loaded(name: str, revision: str | None = None) -> finding.Files:
    """A tokenizer's files, in which tokenizer.json alone gives the ids that transformers would."""
    files = finding.find_tokenizer(name, revision, meanwhile=_compile_ahead)
    if finding.TOKENIZER not in files:
        from varprep.encode.tokenizer.converting import convert_tokenizer

        files = convert_tokenizer(files, name, revision)
    engine = _compile(files, name)
    # An object has already been built, and may have been changed since.
    if not isinstance(name, SavedTokenizer) and (built := as_its_class_builds_it(files, name)) is not files:
        files, engine = built, _compile(built, name)
    return overlay.apply_overlay(files, engine, name)


def _compile_ahead(cached: Path) -> None:
    with contextlib.suppress(ValueError):
        load_engine((cached / finding.TOKENIZER).read_bytes())


def _prefix_space_warning(tokenizer: Tokenizer) -> list[str]:
    wanted, engine = tokenizer.setting("add_prefix_space"), tokenizer.engine
    if not isinstance(wanted, bool) or engine.id_of("Ġa") is engine.id_of("▁a") is None:
        return []
    if engine.vocabulary[engine.encode_one("a")[0]].startswith(("Ġ", "▁")) == wanted:
        return []
    return [
        f"{tokenizer.name}: {finding.SETTINGS} sets add_prefix_space to {str(wanted).lower()}, against "
        f"{finding.TOKENIZER}. The ids are those of PreTrainedTokenizerFast, which ignores it. For those of "
        "AutoTokenizer, which may obey it, save that tokenizer and give its folder."
    ]


def _compile(files: Mapping[str, bytes], place: str) -> Engine:
    definition = files.get(finding.TOKENIZER, b"")
    if definition.startswith(b"version https://git-lfs"):
        raise VarprepError(f"{place}: {finding.TOKENIZER} is a Git LFS pointer. Run `git lfs pull` there.")
    try:
        return load_engine(definition)
    except ValueError as error:
        raise VarprepError(
            f"{place}: tokenizers {VERSION} can't load it ({error}). Give a {finding.TOKENIZER}, or its folder."
        ) from None


def _hint(engine: Engine) -> str:
    specials = [token.content for token in engine.added.values() if token.special]
    return f"Its special tokens include {', '.join(specials[:6])}." if specials else "Choose one from its vocabulary."


def _post_processing(engine: Engine, place: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """What the post-processor puts before and after every text."""
    ordinary = (token for index, token in enumerate(engine.vocabulary) if token and index not in engine.added)
    for text in ordinary:
        with contextlib.suppress(Exception):  # a model with no unknown token rejects some texts
            bare, whole = engine.encode_one(text), engine.encode_one(text, post_process=True)
            starts = [start for start in range(len(whole)) if whole[start : start + len(bare)] == bare]
            if bare and len(starts) == 1:
                return tuple(whole[: starts[0]]), tuple(whole[starts[0] + len(bare) :])
    raise VarprepError(f"{place}: it encodes no text, or its post-processor repeats the text. Use another tokenizer.")

"""A tokenizer: its files, the tokens that have a role, and the facts that later stages need."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from varprep.base import digests
from varprep.encode.tokenizer import finding as stored
from varprep.encode.tokenizer.engine import VERSION, Engine, load_engine
from varprep.errors import UsageError, VarprepError
from varprep.options.encoding import EncodeOptions

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_ENCODERS = ("bert", "electra", "mpnet", "longformer", "funnel", "big_bird", "canine")
_LONGEST_CONTEXT = 10**9
"""transformers writes 1e30 for a length that it doesn't know."""


@dataclass(frozen=True)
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
        for role, token in chosen.items():
            if engine.id_of(token) is None:
                raise UsageError(f"--{role.replace('_', '-')} {token!r} is not a token of {place}. {_hint(engine)}")
        if chosen:
            files = stored.with_settings(files, stored.read_settings(files, stored.SETTINGS, place) | chosen)
        settings, token_map, model, generation = (
            stored.read_settings(files, file, place)
            for file in (stored.SETTINGS, stored.TOKEN_MAP, stored.MODEL, stored.GENERATION)
        )
        opening, closing = _post_processing(engine, place)
        roles = _named_roles(token_map) | _named_roles(settings)
        for role, added in (("bos_token", opening[:1]), ("eos_token", closing[-1:]), ("pad_token", ())):
            known = _first_token(engine, [model.get(f"{role}_id"), generation.get(f"{role}_id"), *added])
            if role not in roles and known:
                roles[role] = known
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
            "architecture": _architecture(model),
        }
        return cls(name, files, facts, roles, opening, closing if closing[-1:] == (eos,) else (*closing, eos))

    @property
    def engine(self) -> Engine:
        return load_engine(self.files[stored.TOKENIZER])

    @property
    def specials(self) -> list[int]:
        """The ids of the special tokens, without the one that stands for unknown text."""
        engine = self.engine
        return [index for index, token in engine.added.items() if token.special and index not in engine.unknown_ids]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of some ids, special tokens included."""
        return self.engine.decode(list(map(int, ids)))


def load_tokenizer(options: EncodeOptions) -> Tokenizer:
    """The tokenizer that the options name, with their EOS, pad token and chat template."""
    name = os.fspath(options.tokenizer)
    found = stored.find_tokenizer(name, options.revision, meanwhile=_compile_ahead)
    files, warnings = found.files, found.warnings
    if options.chat_template is not None:
        borrowed = stored.find_template(os.fspath(options.chat_template))
        files, warnings = stored.with_template(files, borrowed.files, name), warnings + borrowed.warnings
    tokenizer = Tokenizer.from_files(files, name, options.eos_token, options.pad_token)
    return dataclasses.replace(tokenizer, warnings=warnings)


def _compile_ahead(cached: Mapping[str, bytes]) -> None:
    with contextlib.suppress(KeyError, ValueError):
        load_engine(cached[stored.TOKENIZER])


def _compile(files: Mapping[str, bytes], place: str) -> Engine:
    definition = files.get(stored.TOKENIZER, b"")
    if definition.startswith(b"version https://git-lfs"):
        raise VarprepError(f"{place}: {stored.TOKENIZER} is a Git LFS pointer. Run `git lfs pull` there.")
    try:
        return load_engine(definition)
    except ValueError as error:
        raise VarprepError(
            f"{place}: tokenizers {VERSION} can't load it ({error}). Give a {stored.TOKENIZER}, or its folder."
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


def _named_roles(settings: Mapping[str, Any]) -> dict[str, str]:
    extra = settings.get("extra_special_tokens")
    written = {role: settings.get(role) for role in _ROLES} | (extra if isinstance(extra, dict) else {})
    tokens = {role: token.get("content") if isinstance(token, dict) else token for role, token in written.items()}
    return {role: token for role, token in tokens.items() if token and isinstance(token, str)}


def _first_token(engine: Engine, candidates: Iterable[Any]) -> str | None:
    for candidate in candidates:
        index = candidate[0] if isinstance(candidate, list) and candidate else candidate
        if type(index) is int and 0 <= index < len(engine.vocabulary):
            return engine.vocabulary[index]
    return None


def _architecture(model: Mapping[str, Any]) -> str | None:
    classes = str(model.get("architectures") or "")
    if model.get("is_encoder_decoder"):
        return "encoder-decoder"
    if model.get("is_decoder") or "CausalLM" in classes or "LMHeadModel" in classes:
        return "decoder"
    if "MaskedLM" in classes or any(family in str(model.get("model_type")) for family in _ENCODERS):
        return "encoder"
    return None

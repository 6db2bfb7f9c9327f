"""What transformers applies on top of tokenizer.json, written into that file, so that the file alone decides the ids.

This follows `PreTrainedTokenizerFast.from_pretrained` of transformers 5. Files that need no change keep their bytes.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from varprep.encode.tokenizer import finding
from varprep.encode.tokenizer.engine import Added, Engine
from varprep.encode.tokenizer.finding import ADDED_TOKENS, MODEL, SETTINGS, TOKEN_MAP, TOKENIZER, Files, read_settings
from varprep.errors import VarprepError

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_DECODER, _EXTRA, _OLD_EXTRA = "added_tokens_decoder", "extra_special_tokens", "additional_special_tokens"
_OWN, _SPECIAL = "model_specific_special_tokens", {"special": True}


def apply_overlay(files: Files, engine: Engine, name: str) -> Files:
    """`files`, with every token that they list in tokenizer.json, and every token's name in tokenizer_config.json."""
    settings = read_settings(files, SETTINGS, name)
    _refuse_unsupported(files, settings, engine, name)
    # A config that lists its added tokens replaces the two older files.
    token_map, older = (
        {} if _DECODER in settings else read_settings(files, file, name) for file in (TOKEN_MAP, ADDED_TOKENS)
    )
    try:
        named, unnamed, early = _special_tokens({"pad_token": engine.saved_pad_token} | settings, token_map)
        if _DECODER in settings:
            listed = {int(index): added_token(token) for index, token in settings[_DECODER].items()}
        else:
            listed = {index: added_token(text, special=text in early) for text, index in older.items()} | engine.added
        tokens = [token for _, token in sorted(listed.items())]
        known = {token.content for token in (*engine.added.values(), *tokens)}
        given = [*named.values(), *unnamed]
        new = [one for place, one in enumerate(given) if _text(one) not in known and one not in given[:place]]
        names = set(map(_text, named.values()))
        tokens += [added_token(one, special=isinstance(one, str) or _text(one) in names) for one in new]
    except (TypeError, ValueError, AttributeError, KeyError):
        raise VarprepError(
            f"{name}: a token in {SETTINGS}, {TOKEN_MAP} or {ADDED_TOKENS} is not written as transformers saves it. "
            "Fix it, or download the files again."
        ) from None
    # A token that comes twice keeps its first place and its last form.
    last = {token.content: token._replace(special=token.special or token.content in names) for token in tokens}
    files = with_tokens(files, engine, last.values())
    files.pop(ADDED_TOKENS, None)
    saved = token_names(files, name)
    return with_names(files, {role: _text(one) for role, one in named.items() if saved.get(role) != _text(one)}, name)


def added_token(written: Any, *, special: bool = False) -> Added:
    """A token from its text or its saved form, with the defaults of `tokenizers.AddedToken`."""
    given = {"content": written} if isinstance(written, str) else written
    special = special or bool(given.get("special"))
    flags = (bool(given.get(flag, flag == "normalized" and not special)) for flag in Added._fields[2:])
    return Added(given["content"] + "", special, *flags)


def token_names(files: Files, name: str) -> dict[str, str]:
    """The tokens that have a name, such as `eos_token` or `image_token`, once `applied` has settled them."""
    settings, token_map = (read_settings(files, file, name) for file in (SETTINGS, TOKEN_MAP))
    given = [(key, token_map.get(key)) for key in _ROLES] + list(_named_tokens(settings).items())
    groups = [group for key in (_OWN, _EXTRA) if isinstance(group := settings.get(key), dict)]
    texts = [(key, _text(token)) for key, token in (*given, *(item for group in groups for item in group.items()))]
    return {key: text for key, text in texts if text and isinstance(text, str)}


def with_tokens(files: Files, engine: Engine, tokens: Iterable[Added]) -> Files:
    """`files` with these added tokens. One that the vocabulary has keeps its id; the others get the next ids."""
    present = set(engine.added.values())
    if not (changed := [token for token in tokens if token.content and token not in present]):
        return dict(files)
    added, size = dict(engine.added), len(engine.vocabulary)
    for token in changed:
        index = engine.id_of(token.content)
        added[size if index is None else index] = token
        size += index is None
    written = {index: token._asdict() for index, token in sorted(added.items())}
    definition = json.loads(files[TOKENIZER]) | {"added_tokens": [{"id": i, **token} for i, token in written.items()]}
    files = files | {TOKENIZER: json.dumps(definition, separators=(",", ":")).encode()}
    settings = read_settings(files, SETTINGS, "")
    return finding.with_settings(files, settings | {_DECODER: written}) if _DECODER in settings else files


def with_names(files: Files, names: Mapping[str, str], name: str) -> Files:
    """`files` with these tokens named, in both files that transformers may take the name from."""
    for file in (SETTINGS, TOKEN_MAP):
        if names and (file == SETTINGS or file in files):
            files = finding.with_settings(files, read_settings(files, file, name) | dict(names), file)
    return files


def with_special_ids(files: Files, ids: Mapping[str, int], name: str) -> Files:
    """`files` with the ids of these roles in the model's configs. Generating stops at the old EOS too."""
    for file in (finding.MODEL, finding.GENERATION):
        if ids and file in files:
            settings = read_settings(files, file, name)
            changes: dict[str, Any] = {f"{role}_id": number for role, number in ids.items()}
            if file == finding.GENERATION and "eos_token" in ids and (old := settings.get("eos_token_id")) is not None:
                stops = [ids["eos_token"], *(old if isinstance(old, list) else [old])]
                changes["eos_token_id"] = list(dict.fromkeys(stops))
            files = finding.with_settings(files, settings | changes, file)
    return files


def _text(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: token for key, token in settings.items() if key.endswith("_token") and isinstance(token, str | dict)}


def _special_tokens(
    settings: dict[str, Any], token_map: Mapping[str, Any]
) -> tuple[dict[str, Any], list[Any], set[str]]:
    """The tokens with a name and those without, in the order of their new ids; and those that make an entry of
    added_tokens.json special. The steps are those of transformers, in its order."""
    if _OLD_EXTRA in settings and not settings.get(_EXTRA):
        settings[_EXTRA] = settings.pop(_OLD_EXTRA)
    own = {key: token for key, token in _named_tokens(settings).items() if key not in _ROLES and isinstance(token, str)}
    own |= settings.pop(_EXTRA) if isinstance(settings.get(_EXTRA), dict) else {}
    for key, value in token_map.items():
        if key == _EXTRA and isinstance(value, list):
            value = [*(settings.get(key) or ()), *(one | _SPECIAL if isinstance(one, dict) else one for one in value)]
        settings[key] = value | _SPECIAL if isinstance(value, dict) and key != _EXTRA else value
    own = (own or settings.get(_OWN) or {}) | (settings.pop(_EXTRA) if isinstance(settings.get(_EXTRA), dict) else {})
    others = {key: token for key, token in _named_tokens(settings).items() if key not in own or key in token_map}
    named = {key: token for key, token in (dict.fromkeys(_ROLES) | others | own).items() if token}
    early = {_text(token) for token in (*map(named.get, _ROLES), *(settings.get(_EXTRA) or ()))}
    return named, list(settings.get(_EXTRA, settings.get(_OLD_EXTRA)) or ()), early


def _refuse_unsupported(files: Files, settings: Mapping[str, Any], engine: Engine, name: str) -> None:
    key = "fast_tokenizer_files" if settings.get("fast_tokenizer_files") else None
    # transformers replaces the pattern that splits words, unless the model was saved by version 5.
    if settings.get("fix_mistral_regex") and len(engine.vocabulary) > 100_000 and MODEL in files:
        is_old = re.match(r"[0-4]\.", str(read_settings(files, MODEL, name).get("transformers_version", "4.")))
        key = "fix_mistral_regex" if is_old and rb"\\p{Lt}" not in files[TOKENIZER] else key
    if key:
        raise VarprepError(
            f"{name}: {SETTINGS} sets {key}, which changes the ids in a way that varprep can't apply. Load the "
            f"tokenizer with transformers, save it to a new folder, remove {key} there and give that folder."
        )

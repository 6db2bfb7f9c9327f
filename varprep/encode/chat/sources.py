"""Finds the chat templates among a tokenizer's files."""

import json
from collections.abc import Mapping

from varprep.errors import VarprepError

_FOLDER = "additional_chat_templates/"


def find_sources(files: Mapping[str, bytes], name: str) -> dict[str, str]:
    """Each template's source by its name. As in transformers, template files replace the config's templates."""
    found = {}
    for path, data in files.items():
        if path == "chat_template.jinja":
            found["default"] = _decode(data, path, name)
        elif path.startswith(_FOLDER) and path.endswith(".jinja"):
            found[path.removeprefix(_FOLDER).removesuffix(".jinja")] = _decode(data, path, name)
    return found or _from_config(files.get("tokenizer_config.json", b"{}"), name)


def _decode(data: bytes, path: str, name: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise VarprepError(f"{name}: {path} is not UTF-8. Save it as UTF-8, or pass --chat-template.") from None


def _from_config(data: bytes, name: str) -> dict[str, str]:
    try:
        entry = json.loads(data).get("chat_template") or {}
        if isinstance(entry, str):
            return {"default": entry}
        named = {item["name"]: item["template"] for item in entry} if isinstance(entry, list) else entry
        if all(isinstance(key, str) and isinstance(source, str) for key, source in named.items()):
            return dict(named)
    except (ValueError, AttributeError, LookupError, TypeError):
        pass
    raise VarprepError(f"{name}: can't read chat_template in tokenizer_config.json. Mend it, or pass --chat-template.")

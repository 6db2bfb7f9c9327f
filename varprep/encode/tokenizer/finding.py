"""The files of a tokenizer or a chat template, from a file, a folder or the Hub. Nothing heavy is imported here."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from varprep.encode.tokenizer.hub import Fetched, Files, fetch_model, is_model_name, read_folder
from varprep.errors import UsageError, VarprepError

TOKENIZER = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
TOKEN_MAP = "special_tokens_map.json"
MODEL = "config.json"
GENERATION = "generation_config.json"
TEMPLATE = "chat_template.jinja"
_NAMED_TEMPLATES = "additional_chat_templates/"
_TEMPLATE_FILES = (SETTINGS, TEMPLATE, _NAMED_TEMPLATES + "*.jinja")
_TOKENIZER_FILES = (TOKENIZER, TOKEN_MAP, MODEL, GENERATION, *_TEMPLATE_FILES)


def find_tokenizer(
    name: str, revision: str | None = None, meanwhile: Callable[[Files], object] | None = None
) -> Fetched:
    """tokenizer.json and the files beside it that matter, by relative name."""
    path = Path(name).expanduser()
    if revision and path.exists():
        raise UsageError(f"--revision is for a model on the Hub, but {name} is on this machine. Leave it out.")
    if path.is_file():
        # The files beside `other.json` may belong to another tokenizer.
        beside = read_folder(path.parent, _TOKENIZER_FILES) if _owns_folder(path) else {}
        return Fetched({**beside, TOKENIZER: path.read_bytes()})
    found = _find(name, revision, _TOKENIZER_FILES, meanwhile)
    if TOKENIZER not in found.files:
        raise VarprepError(
            f"{name}: found no {TOKENIZER}. Check the name. If the model has only an older format, "
            "load its tokenizer with transformers, call save_pretrained and give that folder."
        )
    return found


def find_template(name: str) -> Fetched:
    """The templates of a Jinja file or a model, as chat_template.jinja and additional_chat_templates/NAME.jinja."""
    path = Path(name).expanduser()
    if path.is_file():
        found = Fetched({SETTINGS if path.suffix.lower() == ".json" else TEMPLATE: path.read_bytes()})
    else:
        found = _find(name, None, _TEMPLATE_FILES)
    templates = {file: content for file, content in found.files.items() if file != SETTINGS}
    templates = templates or _templates_in(read_settings(found.files, SETTINGS, name))
    if not templates:
        raise VarprepError(f"{name}: found no chat template. Give --chat-template a Jinja file or a chat model.")
    return Fetched(templates, found.warnings)


def with_template(files: Files, templates: Files, name: str) -> Files:
    """A tokenizer's files, with `templates` in place of its own."""
    others = {file: content for file, content in files.items() if not file.endswith(".jinja")}
    settings = read_settings(files, SETTINGS, name)
    if settings.pop("chat_template", None) is not None:
        others = with_settings(others, settings)
    return {**others, **templates}


def with_settings(files: Files, settings: Mapping[str, Any]) -> Files:
    return {**files, SETTINGS: json.dumps(settings, indent=2).encode()}


def read_settings(files: Mapping[str, bytes], file: str, name: str) -> dict[str, Any]:
    """One of the JSON files beside a tokenizer. Empty if it is not there."""
    try:
        settings = json.loads(files.get(file, b"{}"))
    except ValueError as error:
        raise VarprepError(f"{name}: {file} is not valid JSON ({error}). Mend it, or download it again.") from None
    if not isinstance(settings, dict):
        raise VarprepError(f"{name}: {file} is not a JSON object. Mend it, or download it again.")
    return settings


def _owns_folder(path: Path) -> bool:
    return path.name == TOKENIZER or not path.with_name(TOKENIZER).exists()


def _find(
    name: str, revision: str | None, patterns: Sequence[str], meanwhile: Callable[[Files], object] | None = None
) -> Fetched:
    path = Path(name).expanduser()
    if path.is_dir():
        return Fetched(read_folder(path, patterns))
    if not is_model_name(name) or path.suffix.lower() in (".json", ".jinja", ".j2"):
        raise VarprepError(f"{name}: no such file or folder. Check the path, or name a model on the Hub.")
    return fetch_model(name, revision or "main", patterns, meanwhile)


def _templates_in(settings: Mapping[str, Any]) -> Files:
    written = settings.get("chat_template") or []
    entries = written if isinstance(written, list) else [{"name": "default", "template": written}]
    return {
        TEMPLATE if entry["name"] == "default" else f"{_NAMED_TEMPLATES}{entry['name']}.jinja": source.encode()
        for entry in entries
        if isinstance(entry, dict)
        and isinstance(source := entry.get("template"), str)
        and str(entry.get("name", "")).replace("-", "_").isidentifier()  # it becomes a file's name
    }

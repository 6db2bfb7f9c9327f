"""The files of a tokenizer or a chat template, from a file, a folder or the Hub. Nothing heavy is imported here."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from glob import glob
from pathlib import Path
from typing import Any

from varprep.errors import UsageError, VarprepError
from varprep.options.tokenizer import SavedTokenizer

Files = dict[str, bytes]

TOKENIZER = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
TOKEN_MAP = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
MODEL = "config.json"
GENERATION = "generation_config.json"
TEMPLATE = "chat_template.jinja"
PROCESSOR, IMAGE_PROCESSOR = "processor_config.json", "preprocessor_config.json"
PROCESSOR_TEMPLATE = "chat_template.json"
"""A processor prefers it to every other template, and a tokenizer ignores it."""
PROCESSOR_FILES = (PROCESSOR, IMAGE_PROCESSOR, "video_preprocessor_config.json", PROCESSOR_TEMPLATE)
_NAMED_TEMPLATES = "additional_chat_templates/"
_TEMPLATE_FILES = (SETTINGS, TEMPLATE, _NAMED_TEMPLATES + "*.jinja")
_TOKENIZER_FILES = (TOKENIZER, TOKEN_MAP, ADDED_TOKENS, MODEL, GENERATION, *_TEMPLATE_FILES, *PROCESSOR_FILES)
_OLDER_VOCABULARIES = (
    "*.model",
    "tokenizer.model.*",
    "*vocab*.json",
    "vocab.txt",
    "merges.txt",
    "*.tiktoken",
    "tekken.json",
)
CHATML = (
    b"{% for message in messages %}"
    b"{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    b"{% endfor %}"
    b"{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def find_tokenizer(name: str, revision: str | None = None, meanwhile: Callable[[Path], object] = id) -> Files:
    """tokenizer.json or else an older format, and the files beside it that matter, by relative name."""
    path = Path(name).expanduser()
    if revision and (path.exists() or isinstance(name, SavedTokenizer)):
        raise UsageError(f"--revision is for a model on the Hub, but {name} is on this machine. Leave it out.")
    if isinstance(name, SavedTokenizer):
        return {file: data for file, data in name.files.items() if any(map(Path(file).match, _TOKENIZER_FILES))}
    if path.is_file():
        if any(map(path.match, _OLDER_VOCABULARIES)) and b'"added_tokens"' not in path.read_bytes():
            raise UsageError(
                f"{name} is a vocabulary in an older format, not a {TOKENIZER}. Pass its folder, which is converted."
            )
        # The files beside `other.json` may belong to another tokenizer.
        owns_folder = path.name == TOKENIZER or not path.with_name(TOKENIZER).exists()
        beside = read_folder(path.parent) if owns_folder else {}
        return {**beside, TOKENIZER: path.read_bytes()}
    found = _find(name, revision, _TOKENIZER_FILES, meanwhile)
    if TOKENIZER in found:
        return found
    if not (older := _find(name, revision, _OLDER_VOCABULARIES)):
        raise VarprepError(f"{name}: found no {TOKENIZER}, nor a vocabulary in an older format. Check the name.")
    return found | older


def find_template(name: str) -> Files:
    """The templates of a Jinja file or a model, as chat_template.jinja and additional_chat_templates/NAME.jinja."""
    path = Path(name).expanduser()
    if path.is_file():
        found = {SETTINGS if path.suffix.lower() == ".json" else TEMPLATE: path.read_bytes()}
    elif name == "chatml":
        found = {TEMPLATE: CHATML}
    else:
        found = _find(name, None, _TEMPLATE_FILES)
    templates = {
        TEMPLATE if key == "default" else f"{_NAMED_TEMPLATES}{key}.jinja": source.encode()
        for key, source in template_sources(found, name).items()
        if key.replace("-", "_").isidentifier()  # it becomes a file's name
    }
    if not templates:
        raise VarprepError(
            f"{name}: found no chat template. Give --chat-template chatml, a Jinja file or a chat model."
        )
    return templates


def template_sources(files: Mapping[str, bytes], name: str) -> dict[str, str]:
    """Each chat template by its name. As in transformers, template files replace the config's templates."""
    try:
        found = {
            "default" if file == TEMPLATE else Path(file).stem: data.decode("utf-8-sig")
            for file, data in files.items()
            if file.endswith(".jinja")
        }
    except UnicodeDecodeError:
        raise VarprepError(
            f"{name}: a chat template is not UTF-8. Save it as UTF-8, or pass --chat-template."
        ) from None
    entry = found or read_settings(files, SETTINGS, name).get("chat_template") or {}
    with contextlib.suppress(AttributeError, LookupError, TypeError):
        named = {item["name"]: item["template"] for item in entry} if isinstance(entry, list) else entry
        named = {"default": entry} if isinstance(entry, str) else named
        if all(isinstance(key, str) and isinstance(source, str) for key, source in named.items()):
            return dict(named)
    raise VarprepError(f"{name}: can't read chat_template in {SETTINGS}. Fix it, or pass --chat-template.")


def processor_template(files: Mapping[str, bytes], name: str) -> str | None:
    """The template of the model's processor, if it is not the tokenizer's."""
    own = read_settings(files, PROCESSOR_TEMPLATE, name).get("chat_template")
    return own if isinstance(own, str) and own != template_sources(files, name).get("default") else None


def with_template(files: Files, templates: Files, name: str) -> Files:
    """A tokenizer's files, with `templates` in place of its own."""
    others = {file: content for file, content in files.items() if not file.endswith((".jinja", PROCESSOR_TEMPLATE))}
    settings = read_settings(files, SETTINGS, name)
    if settings.pop("chat_template", None) is not None:
        others = with_settings(others, settings)
    return {**others, **templates}


def has_processor(files: Mapping[str, bytes]) -> bool:
    """Whether a tokenizer's files have the settings of an image processor."""
    return any(b"image_processor" in files.get(file, b"") for file in (PROCESSOR, IMAGE_PROCESSOR))


def with_settings(files: Files, settings: Mapping[str, Any], file: str = SETTINGS) -> Files:
    return {**files, file: json.dumps(settings, indent=2).encode()}


def read_settings(files: Mapping[str, bytes], file: str, name: str) -> dict[str, Any]:
    """One of the JSON files beside a tokenizer. Empty if it is not there."""
    try:
        settings = json.loads(files.get(file, b"{}"))
    except ValueError as error:
        raise VarprepError(f"{name}: {file} is not valid JSON ({error}). Fix it, or download it again.") from None
    if not isinstance(settings, dict):
        raise VarprepError(f"{name}: {file} is not a JSON object. Fix it, or download it again.")
    return settings


def _find(name: str, revision: str | None, patterns: Sequence[str], meanwhile: Callable[[Path], object] = id) -> Files:
    path = Path(name).expanduser()
    if path.is_dir():
        return read_folder(path, patterns)
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) or path.suffix.lower() in (".json", ".jinja", ".j2"):
        raise VarprepError(f"{name}: no such file or folder. Check the path, or name a model on the Hub.")
    from varprep.encode.tokenizer.hub import fetch_model

    return read_folder(fetch_model(name, revision, patterns, meanwhile), patterns)


def read_folder(folder: Path, patterns: Sequence[str] = _TOKENIZER_FILES) -> Files:
    names = sorted(name for pattern in patterns for name in glob(pattern, root_dir=folder))
    return {Path(name).as_posix(): (folder / name).read_bytes() for name in names if (folder / name).is_file()}

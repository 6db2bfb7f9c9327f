"""Where a record has its images: in parts of its messages, or in a column whose places the messages mark."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from varprep.encode.records.chats import IMAGE_PART, IMAGES, PARTS, Chat, Message
from varprep.encode.records.field_values import Record, decode_json_string, wrong_type
from varprep.encode.records.keys import Fields, fields_of, is_blank, snake_case
from varprep.encode.records.unused_keys import Ignored, refuse_unread
from varprep.errors import RecordError

MARK = "<image>"
ImageSource = str | bytes
"""A path, a URL or the image itself."""

_COLUMN = re.compile(r"(image|img|picture|photo|screenshot)s?(_(path|url|uri|file|data|bytes|b64|base64)s?)?")
_IMAGE_FILE = re.compile(r"(?i)\.(jpe?g|png|webp|gif|bmp|tiff?|avif)\Z")
_OTHER_MARK = re.compile(r"(?i)<\|?(image|img|vision_start|start_of_image)([ _-]?\w{1,5})?\|?>")
_MISMATCH = "images and marks don't match"
_PART_KINDS = ("image", "image_url", "input_image")
_SOURCE_KEYS = (
    *("bytes", "data", "base64", "inline_data", "source", "image"),  # these come first, since `datasets` gives both
    *("path", "image_path", "url", "image_url", "file_data", "file_uri"),
)
_FORMAT_KEYS = ("type", "source_type", "mime_type", "media_type", "format", "detail")


@functools.lru_cache(maxsize=4096)
def names_images(key: object) -> bool:
    return bool(_COLUMN.fullmatch(snake_case(key)))


@functools.lru_cache(maxsize=4096)
def names_file(key: object) -> bool:
    return snake_case(key) in ("file_name", "filename", "file", "file_path", "filepath", "path")


def is_image_part(kind: str, fields: Fields) -> bool:
    if kind != "media":
        return snake_case(kind) in _PART_KINDS
    described = (fields_of(value) for value in fields.values() if isinstance(value, dict))
    return any(str(inner.get("mime_type")).startswith("image/") for inner in described)


def source_of_part(fields: Fields, ignored: Ignored) -> ImageSource | int | None:
    """The image of a part. If it stands for one of the record's column, then its index there or None."""
    index = fields.get("index")
    return _source_in(fields, ignored) or (index if type(index) is int else None)


def _source_in(value: Any, ignored: Ignored) -> ImageSource | None:
    if isinstance(value, bytes) or (isinstance(value, str) and not value.startswith("{")):
        return value.strip() or None if isinstance(value, str) else value
    if not isinstance(value := decode_json_string(value, "an image"), dict):
        raise wrong_type("an image", value, "a path, a data: URL or bytes")
    fields = fields_of(value)
    others = {key: item for key, item in fields.items() if key not in _SOURCE_KEYS and key not in _FORMAT_KEYS}
    if "file_id" in others:
        raise RecordError("missing image", "an image is only a provider's file_id. Give its path with --map.")
    refuse_unread(others, ignored, "an image")
    return next(filter(None, (_source_in(fields[key], ignored) for key in _SOURCE_KEYS if key in fields)), None)


def sources_in(value: Any, name: str, ignored: Ignored) -> list[ImageSource]:
    """The images of a column, or of a message's key: one, a list, or a list as a CSV cell spells it."""
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        value = decode_json_string(value, repr(name))
    items = value if isinstance(value, list) else [value]
    sources = [None if item is None else _source_in(item, ignored) for item in items]
    if not all(sources):
        raise RecordError("missing image", f"an entry of {name!r} is empty. Fill it in or remove it.")
    return list(filter(None, sources))


def image_column(record: Record) -> str | None:
    """The column that holds the record's images. Any second one is left to the rule for unused columns."""
    found = [key for key in record if names_images(key) and not _is_no_image(record[key])]
    if not found:  # such as the `file_name` of `datasets`' image folders
        found = [key for key in record if names_file(key) and _IMAGE_FILE.search(str(record[key])[-8:])]
    return min(found, key=lambda key: snake_case(key) not in ("images", "image"), default=None)


def _is_no_image(value: Any) -> bool:
    """An empty entry of a list is an image that is missing."""
    return not value if isinstance(value, list) else isinstance(value, int | float) or is_blank(value)


def speaks_of_images(chat: Chat) -> bool:
    """Whether it has an image part, or a mark at either end of a user's message, where one is hardly ever text."""
    for message in chat.messages:
        if IMAGES in message:
            return True
        said = message["content"].strip() if MARK in message["content"] and message["role"] == "user" else ""
        if said.startswith(MARK) or said.endswith(MARK):
            return True
    return False


def with_images_placed(chat: Chat, column: Sequence[ImageSource], *, needs_marks: bool) -> Chat:
    """The chat with the column's images in the places of its empty image parts and its marks.

    Without either, they open the first message of the user, unless the record `needs_marks`.
    """
    messages = [_with_marks_as_parts(message) for message in chat.messages]
    places = _places_for_column(messages)
    if column and not places and not needs_marks and not any(IMAGES in message for message in messages):
        if other := _OTHER_MARK.search(" ".join(one["content"] for one in messages if one["role"] != "assistant")):
            raise RecordError(_MISMATCH, f"it marks an image as {other[0]}. Rewrite its marks as {MARK} with --map.")
        first = next((at for at, message in enumerate(messages) if message["role"] == "user"), None)
        messages = [with_leading_images(one, column) if at == first else one for at, one in enumerate(messages)]
        if first is not None:
            return chat._replace(messages=messages)
    own = [source for message in messages for source in message.get(IMAGES, ())]
    if not places and list(map(_without_folder, own)) == list(map(_without_folder, column)):
        return chat  # the column only repeats what the parts say
    indexes = [place if isinstance(place, int) else number for number, place in enumerate(places)]
    if set(indexes) != set(range(len(column))):
        raise _count_error(len(places), len(column))
    sources = iter([column[index] for index in indexes])
    return chat._replace(messages=[_with_images(message, sources) for message in messages] if places else messages)


def _without_folder(source: ImageSource) -> ImageSource:
    return source.rpartition("/")[2] if isinstance(source, str) and _IMAGE_FILE.search(source[-8:]) else source


def _places_for_column(messages: Sequence[Message]) -> list[int | None]:
    return [one for message in messages for one in message.get(IMAGES, ()) if not isinstance(one, str | bytes)]


def _with_images(message: Message, sources: Any) -> Message:
    if IMAGES not in message:
        return message
    return message | {IMAGES: [one if isinstance(one, str | bytes) else next(sources) for one in message[IMAGES]]}


def _parts_of(message: Message) -> list[dict[str, str]]:
    return message.get(PARTS) or ([{"type": "text", "text": message["content"]}] if message["content"] else [])


def with_leading_images(message: Message, sources: Sequence[ImageSource]) -> Message:
    parts = [IMAGE_PART] * len(sources) + _parts_of(message)
    return message | {PARTS: parts, IMAGES: [*sources, *message.get(IMAGES, ())]}


def _with_marks_as_parts(message: Message) -> Message:
    if message["role"] == "assistant" or MARK not in message["content"]:
        return message
    parts, images, own = [], [], iter(message.get(IMAGES, ()))
    for part in _parts_of(message):
        if "text" not in part:
            parts.append(part)
            images.append(next(own))
            continue
        for number, text in enumerate(part["text"].split(MARK)):
            if number:
                parts.append(IMAGE_PART)
                images.append(None)
            if text:
                parts.append({"type": "text", "text": text})
    content = "\n".join(part["text"] for part in parts if "text" in part)
    return message | {"content": content, PARTS: parts, IMAGES: images}


def _count_error(places: int, images: int) -> RecordError:
    return RecordError(
        _MISMATCH,
        f"its prompts have {places} {MARK} {'mark or image part' if places == 1 else 'marks or image parts'}, and its "
        f"image column has {images} {'image' if images == 1 else 'images'}. Give each image one mark.",
    )

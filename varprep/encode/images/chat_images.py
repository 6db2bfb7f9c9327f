"""Images on their way through a chat template and the tokenizer.

The template writes one token for an image. That is replaced, as text, by what the processor would write, since its
edges may merge with the text around it. Only the long runs of image tokens are written once, and grow as ids.
"""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from varprep.encode.chat import Template
from varprep.encode.images.loading import ImageLoader
from varprep.encode.images.processor import LoadedProcessor, has_processor, load_for_counting
from varprep.encode.images.replacements import Replacement, Replacements
from varprep.encode.records.chats import IMAGE_PART, IMAGES, PARTS, Chat, Message
from varprep.encode.records.field_values import Record, keys_in
from varprep.encode.records.image_fields import (
    MARK,
    image_column,
    names_images,
    sources_in,
    speaks_of_images,
    with_images_placed,
)
from varprep.encode.records.keys import texts_in
from varprep.encode.records.prompts_and_answers import ChatReader
from varprep.encode.records.refusals import Refusal, Remedy
from varprep.encode.records.unused_columns import ColumnRule
from varprep.encode.records.unused_keys import Ignored, ignored_names
from varprep.encode.tokenizer import finding
from varprep.encode.tokenizer.loading import Tokenizer
from varprep.errors import RecordError, UsageError
from varprep.model.segments import Role
from varprep.options.encoding import EncodeOptions

MOST_IMAGES = 2000
_TWO_IMAGES: list[Message] = [
    {
        "role": "user",
        "content": "Qzasked",
        PARTS: [IMAGE_PART, IMAGE_PART, {"type": "text", "text": "Qzasked"}],
        IMAGES: [],
    },
    {"role": "assistant", "content": "Qzanswered"},
]


class ChatImage(NamedTuple):
    id: int
    replacement: Replacement


@dataclass(frozen=True)
class ImageRules:
    """How the images of some records are read, for a model that takes images. It loads nothing by itself."""

    tokenizer: Tokenizer
    template: Template
    arguments: Mapping[str, Any]
    are_expected: bool
    """The first records have some, or a flag says that some come."""
    is_other_template: bool
    """The processor would write a chat otherwise than this template does, so no image can be taken."""
    adds_bos: bool
    reads_marks: bool
    """A mark stands for an image even in a record that has none."""
    needs_marks: bool
    has_map: bool

    @classmethod
    def of(
        cls,
        sample: Sequence[Record],
        tokenizer: Tokenizer,
        template: Template | None,
        options: EncodeOptions,
        has_map: bool,
    ) -> "ImageRules | None":
        if not has_processor(tokenizer.files):
            if options.processor_arg or options.with_images:
                flag = "--with-images" if options.with_images else "--processor-arg"
                raise UsageError(f"{flag} is for a model that takes images, and {tokenizer.name} has no processor.")
            return None
        if template is None:
            return None
        with_column = [record for record in sample if image_column(record)]
        lacks_bos = _lacks_bos(tokenizer, template)
        return cls(
            tokenizer,
            template,
            options.processor_arg if isinstance(options.processor_arg, Mapping) else {},
            options.with_images,
            not options.with_images
            and (lacks_bos or bool(finding.processor_template(tokenizer.files, tokenizer.name))),
            options.with_images and lacks_bos,
            bool(with_column) or any(map(names_images, keys_in(sample))),
            any(MARK in text for record in with_column for text in texts_in(record)),
            has_map,
        )

    @property
    def facts(self) -> dict[str, Any]:
        """What decides a result besides the tokenizer and the options. Loading now lets all workers share that."""
        library = self.processor.library if self.are_expected else None
        marks = {"reads_marks": self.reads_marks, "needs_marks": self.needs_marks}
        return {**marks, "is_other_template": self.is_other_template, "library": library}

    @functools.cached_property
    def processor(self) -> LoadedProcessor:
        return load_for_counting(self.tokenizer.files, self.arguments, runs_user_code=self.has_map)

    @functools.cached_property
    def replacements(self) -> Replacements:
        return _replacements_of(self.processor, self.tokenizer.engine)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def wrapper(self) -> tuple[str, str] | None:
        """The tokens that the template writes before and after every image, such as <|vision_start|>.

        None if it doesn't write images.
        """
        with contextlib.suppress(RecordError, ValueError):
            before, between, after = self.template.render(_TWO_IMAGES).text.split(self.processor.image_token)
            added = [token.content for token in self.tokenizer.engine.added.values() if token.content.strip()]
            opening = max((one for one in added if before.endswith(one) and between.endswith(one)), key=len, default="")
            between = between.removesuffix(opening)
            closings = (one for one in added if between.startswith(one) and after.startswith(one))
            return opening, max(closings, key=len, default="")
        return None


_replacements_of = functools.lru_cache(maxsize=8)(Replacements)


def _lacks_bos(tokenizer: Tokenizer, template: Template) -> bool:
    """Whether the processor adds what the tokenizer opens a text with. It does unless the template writes the BOS."""
    if not tokenizer.opening:
        return False
    try:
        text = template.render([{"role": role, "content": "Hello"} for role in ("user", "assistant")]).text
    except RecordError:
        return False
    return not text.startswith(tokenizer.roles.get("bos_token", "\0"))


def expects_images(sample: Sequence[Record], rule: ColumnRule, options: EncodeOptions) -> bool:
    """Whether a flag says that images come, or one of these records has some."""
    if options.with_images or options.processor_arg or options.image_root:
        return True
    reader = ChatReader(rule, options.as_chat, options.system, ignored_names(options.ignore), takes_images=True)
    for record in sample if rule.schema.is_chat else ():
        with contextlib.suppress(RecordError, RecursionError):  # it will be a bad record
            if image_column(record) or any(IMAGES in one for chat in reader.read(record) for one in chat.messages):
                return True
    return False


def with_processor_template(tokenizer: Tokenizer) -> Tokenizer:
    if (template := finding.processor_template(tokenizer.files, tokenizer.name)) is None:
        return tokenizer
    files = finding.with_template(tokenizer.files, {finding.TEMPLATE: template.encode()}, tokenizer.name)
    return dataclasses.replace(tokenizer, files=files)


@dataclass(frozen=True)
class ChatImages:
    """Serves one block."""

    rules: ImageRules
    loader: ImageLoader
    ignored: Ignored
    _by_id: dict[int, ChatImage] = dataclasses.field(default_factory=dict)

    def take_column(self, record: Record) -> tuple[Record, list[str | bytes]]:
        """The record without its column of images, and those."""
        if (name := image_column(record)) is None:
            return record, []
        rest = {key: value for key, value in record.items() if key != name}
        return rest, sources_in(record[name], name, self.ignored)

    def load_chat(self, chat: Chat, column: Sequence[str | bytes]) -> Chat:
        """The chat with the id of each of its images. Raises RecordError."""
        rules = self.rules
        if not (column or rules.reads_marks or speaks_of_images(chat)):
            return chat
        if not column and any(map(names_images, self.ignored)) and not any(IMAGES in one for one in chat.messages):
            return chat  # its marks are those of the images that are left out
        chat = with_images_placed(chat, column, needs_marks=rules.needs_marks)
        if not (count := sum(len(message[IMAGES]) for message in chat.messages if IMAGES in message)):
            return chat
        if rules.is_other_template:
            cause = "this record has an image, and the first ones were written as the model's tokenizer writes text"
            raise Refusal("late image", cause, Remedy({"with_images": True}, "to write all as its processor does"))
        if rules.wrapper is None:
            cause = f"the chat template doesn't write {rules.processor.image_token} for each image"
            raise RecordError("images left out by the chat template", f"{cause}. Use the model's own template.")
        if count > MOST_IMAGES:
            raise RecordError("too many images", f"it has more than {MOST_IMAGES:,} images. Split it with --map.")
        if count > 1 and not rules.replacements.are_independent:
            name = rules.processor.settings.processor
            raise RecordError(
                "several images", f"{name} treats an image otherwise beside another. Give each record one image."
            )
        numbers = itertools.count(1)

        def with_images(message: Message) -> Message:
            if message["role"] == "assistant":
                raise RecordError(
                    "image in an answer", "an answer has an image, which no model can be taught. Remove it."
                )
            return message | {IMAGES: [self._load(source, next(numbers)) for source in message[IMAGES]]}

        return chat._replace(messages=[with_images(one) if IMAGES in one else one for one in chat.messages])

    def _load(self, source: str | bytes, number: int) -> int:
        image = self.loader.load(source, number)
        try:
            self._by_id[image.id] = ChatImage(image.id, self.rules.replacements.of(image.size))
        except RecordError as error:
            raise RecordError(error.reason, f"{image.label} {error.message}") from None
        return image.id

    def of_messages(self, messages: Sequence[Message]) -> list[ChatImage]:
        return [self._by_id[image] for message in messages if IMAGES in message for image in message[IMAGES]]

    def write_out(
        self, text: str, cuts: Sequence[int], roles: bytes | bytearray, images: Sequence[ChatImage]
    ) -> tuple[str, list[int], bytearray]:
        """A rendered text and its parts, as in `Draft`, with each image written out as a part of its own."""
        token, (opening, closing) = self.rules.processor.image_token, self.rules.wrapper or ("", "")
        places = [match.start() for match in re.finditer(re.escape(token), text)]
        if len(places) != len(images):
            raise RecordError(
                "images left out by the chat template",
                f"the chat template writes {token} {len(places)} times for {len(images)} images. Give images only to "
                "the user's messages, or pass a --chat-template that writes each of them once.",
            )
        parts = list(zip(cuts[0::2], cuts[1::2], roles, strict=True))
        for start, image in zip(reversed(places), reversed(images), strict=True):
            end, written = start + len(token), image.replacement.text
            before = opening if text.endswith(opening, 0, start) else ""
            after = closing if text.startswith(closing, end) else ""
            whole, growth = before + written + after, len(written) - len(token)
            low = start - len(before) + len(whole) - len(whole.lstrip())
            text = text[:start] + written + text[end:]
            parts = _around(parts, start - len(before), end + len(after), growth)
            bisect.insort(parts, (low, low + len(whole.strip()), Role.IMAGE), key=lambda part: part[0])
        return text, [cut for part in parts for cut in part[:2]], bytearray(part[2] for part in parts)


def _around(parts: list[tuple[int, int, int]], start: int, end: int, growth: int) -> list[tuple[int, int, int]]:
    """The parts without text[start:end], once that has grown."""
    kept = []
    for low, high, role in parts:
        if role == Role.ANSWER and low < end and high > start:
            raise RecordError("no reliable mask", "the chat template writes an image inside an answer. Use another.")
        if low < start or high <= start:
            kept.append((low, min(high, start), role))
        if high > end or low >= end:
            kept.append((max(low, end) + growth, high + growth, role))
    return kept

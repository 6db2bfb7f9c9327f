"""Images on their way through a chat template and the tokenizer.

The template writes one token for an image. That is replaced, as text, by what the processor would write, since its
edges may merge with the text around it. Only the long runs of image tokens are written once, and grow as ids.
"""

import bisect
import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

from varprep.base.frozen import frozen
from varprep.encode.encoded import Tally
from varprep.encode.images.image_rules import ImageRules
from varprep.encode.images.loading import ImageLoader, LoadedImage
from varprep.encode.images.replacements import Replacement
from varprep.encode.records.chats import IMAGES, Chat, Message
from varprep.encode.records.field_values import Record
from varprep.encode.records.image_fields import (
    ImageSource,
    image_column,
    names_images,
    sources_in,
    speaks_of_images,
    with_images_placed,
)
from varprep.encode.records.prompts_and_answers import ChatReader
from varprep.encode.records.refusals import Refusal, Remedy
from varprep.encode.records.unused_keys import Ignored
from varprep.errors import RecordError
from varprep.model.segments import Role

MOST_IMAGES = 2000


class ChatImage(NamedTuple):
    id: int
    replacement: Replacement


@frozen
class ChatImages:
    """Serves one block."""

    rules: ImageRules
    loader: ImageLoader
    ignored: Ignored
    _by_id: dict[int, ChatImage] = dataclasses.field(default_factory=dict)

    def read_block(self, records: Sequence[Record], reader: ChatReader, tally: Tally) -> dict[int, list[Chat]]:
        """The chats of each record that is not bad, with the id of each of their images.

        Each step is taken for all records before the next, so that the processor counts their images together.
        """
        good = [index for index in range(len(records)) if index not in tally.bad]
        chats = tally.attempt(lambda index: self._read(records[index], reader), good)
        loaded = tally.attempt(lambda index: [self._load(chat) for chat in chats[index]], chats)
        if self.loader.has_loaded:
            self.rules.replacements.expect(self.loader.sizes)
        return tally.attempt(lambda index: list(map(self._with_ids, chats[index], loaded[index])), loaded)

    def _read(self, record: Record, reader: ChatReader) -> list[Chat]:
        reader.rule.schema.check(record)
        column: list[ImageSource] = []
        if (name := image_column(record)) is not None:
            column = sources_in(record[name], name, self.ignored)
            record = {key: value for key, value in record.items() if key != name}
        return [self._with_sources(chat, column) for chat in reader.read(record)]

    def _with_sources(self, chat: Chat, column: Sequence[ImageSource]) -> Chat:
        """The chat with each image in its message, as the record gives it."""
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
        if any(IMAGES in message and message["role"] == "assistant" for message in chat.messages):
            raise RecordError("image in an answer", "an answer has an image, which no model can be taught. Remove it.")
        return chat

    def _load(self, chat: Chat) -> list[LoadedImage]:
        sources = [source for message in chat.messages if IMAGES in message for source in message[IMAGES]]
        return [self.loader.load(source, number) for number, source in enumerate(sources, 1)]

    def _with_ids(self, chat: Chat, images: list[LoadedImage]) -> Chat:
        if not images:
            return chat
        for image in images:
            try:
                self._by_id[image.id] = ChatImage(image.id, self.rules.replacements.of(image.size))
            except RecordError as error:
                raise RecordError(error.reason, f"{image.label} {error.message}") from None
        ids = (image.id for image in images)
        messages = [one | {IMAGES: [next(ids) for _ in one[IMAGES]]} if IMAGES in one else one for one in chat.messages]
        return chat._replace(messages=messages)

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

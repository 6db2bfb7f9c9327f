"""What the first records and the model decide about images, before any is read."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from varprep.base.frozen import frozen
from varprep.encode.chat import Template
from varprep.encode.images.processor import LoadedProcessor, load_for_counting
from varprep.encode.images.replacements import Replacements
from varprep.encode.records.chats import IMAGE_PART, IMAGES, PARTS, Message
from varprep.encode.records.field_values import Record, keys_in
from varprep.encode.records.image_fields import (
    MARK,
    image_column,
    names_images,
)
from varprep.encode.records.keys import texts_in
from varprep.encode.records.prompts_and_answers import ChatReader
from varprep.encode.records.unused_columns import ColumnRule
from varprep.encode.records.unused_keys import ignored_names
from varprep.encode.tokenizer import finding
from varprep.encode.tokenizer.loading import Tokenizer
from varprep.errors import RecordError, UsageError, VarprepError
from varprep.options.encoding import EncodeOptions

Result = TypeVar("Result")
_TWO_IMAGES: list[Message] = [
    {
        "role": "user",
        "content": "Qzasked",
        PARTS: [IMAGE_PART, IMAGE_PART, {"type": "text", "text": "Qzasked"}],
        IMAGES: [],
    },
    {"role": "assistant", "content": "Qzanswered"},
]


@frozen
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
    senders_library: str | None = None
    """On a cluster's worker, the version of transformers that the command has."""

    @classmethod
    def of(
        cls,
        sample: Sequence[Record],
        tokenizer: Tokenizer,
        template: Template | None,
        options: EncodeOptions,
        has_map: bool,
    ) -> "ImageRules | None":
        if not finding.has_processor(tokenizer.files):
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

    def load_beside(self, work: Callable[[], Result]) -> Result:
        """The result of `work`, done in a thread while the processor is loaded, if that is needed."""
        if not self.are_expected:
            return work()
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(work)
            self.processor  # noqa: B018
        return result.result()

    @property
    def facts(self) -> dict[str, Any]:
        """What decides a result besides the tokenizer and the options. Loading now lets all workers share that."""
        library = self.processor.library if self.are_expected else None
        marks = {"reads_marks": self.reads_marks, "needs_marks": self.needs_marks}
        return {**marks, "is_other_template": self.is_other_template, "library": library}

    @functools.cached_property
    def processor(self) -> LoadedProcessor:
        loaded = load_for_counting(self.tokenizer.files, self.arguments, runs_user_code=self.has_map)
        if self.senders_library not in (None, loaded.library):
            cause = f"a worker has {loaded.library}, not {self.senders_library}, and may count images otherwise"
            raise VarprepError(f"{cause}. Install the same versions on every worker.")
        return loaded

    @functools.cached_property
    def replacements(self) -> Replacements:
        return _replacements_of(self.processor, self.tokenizer.engine)

    def __getstate__(self) -> dict[str, Any]:
        state = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return state | {"senders_library": self.facts["library"]}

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

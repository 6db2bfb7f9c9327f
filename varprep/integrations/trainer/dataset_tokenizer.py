"""A dataset's tokenizer as a trained model needs it: with its chat template, and its stop tokens."""

import contextlib
import copy
import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from varprep.base.frozen import frozen
from varprep.encode.tokenizer.accelerator import AWKWARD_TEXTS
from varprep.encode.tokenizer.loading import Tokenizer
from varprep.errors import VarprepError
from varprep.integrations.images import saved_processor
from varprep.integrations.images.pixels import Pixels
from varprep.model.manifest import Manifest
from varprep.store.reader import Reader

_LOG = logging.getLogger("varprep")


@frozen
class DatasetTokenizer:
    tokenizer: Any
    """As transformers loads it. It pads as the rows do, and its template renders chats as they were trained."""
    stop_ids: list[int]
    """The tokens that the rows train a model to stop at."""
    stored_template: Any
    """That which rendered the rows' chats, without the defaults. None if they have none."""
    pixels: Pixels | None
    """For rows with images, whose model is saved with a processor."""

    @classmethod
    def of(cls, reader: Reader, pixels: Pixels | None) -> "DatasetTokenizer":
        files, manifest = reader._store.tokenizer_files(), reader._manifest
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        tokenizer.pad_token_id, stops = manifest.tokenizer.pad_id, []
        has_chats = any(source.encoder.get("template") for source in manifest.sources)
        stored_template = tokenizer.chat_template if has_chats else None
        if tokenizer.chat_template and manifest.kind != "text":  # records of ids may be chats too
            arguments = _shared_arguments(manifest)
            stops = tokenizer.convert_tokens_to_ids(_stop_tokens(files, arguments, manifest.tokenizer.name))
            tokenizer.chat_template = _with_defaults(tokenizer.chat_template, arguments)
        return cls(tokenizer, list(dict.fromkeys([*stops, manifest.tokenizer.eos_id])), stored_template, pixels)

    def to_save(self, given: Any) -> Any:
        """What a trainer saves in place of the `processing_class` that it was given: that, with the rows' template."""
        if self.pixels:
            self._check_ids(given, "Leave processing_class out, and the dataset's own is saved.")
            if not hasattr(given, "image_processor"):
                return saved_processor.with_tokenizer(self.pixels, self.tokenizer)
            self.pixels.check_processor(given)
        if given is None or given is self.tokenizer:
            return self.tokenizer
        self._check_ids(given, "Leave processing_class out, and the dataset's own is saved.")
        if self._splits_otherwise(given):
            _LOG.warning(
                "processing_class gives some texts other ids than the rows' tokenizer, which is saved instead."
            )
            own = copy.deepcopy(self.tokenizer)
            own.add_tokens([token for _, token in sorted(given.added_tokens_decoder.items())])
            return own
        if self.stored_template is None or getattr(given, "chat_template", None) == self.tokenizer.chat_template:
            return given
        _LOG.warning("processing_class has another chat template than the rows', so it is saved with theirs.")
        fitted = copy.deepcopy(given)
        inner = getattr(fitted, "tokenizer", fitted)  # a processor holds one
        fitted.chat_template = inner.chat_template = self.tokenizer.chat_template
        inner.eos_token = self.tokenizer.eos_token
        return fitted

    def check_saved(self, given: Any) -> None:
        """For a trainer that must stay as it is. One that has no `processing_class` saves none."""
        remedy = (
            "Load processing_class from the dataset's folder .tokenizer, or build the trainer from `trainer_inputs`."
        )
        self._check_ids(given, remedy)
        if self.pixels and given is not None:
            if not hasattr(given, "image_processor"):
                raise VarprepError(f"the trainer would save a model for images without its processor. {remedy}")
            self.pixels.check_processor(given)
        fitting = (self.stored_template, self.tokenizer.chat_template)
        if self.stored_template is not None and getattr(given, "chat_template", fitting[0]) not in fitting:
            raise VarprepError(f"the trainer would save a tokenizer without the rows' chat template. {remedy}")

    def _splits_otherwise(self, given: Any) -> bool:
        """`AutoTokenizer` builds some tokenizers anew, and not as their file says. A processor is left as it is."""
        with contextlib.suppress(Exception):  # a tokenizer with no unknown token rejects some texts
            return isinstance(given, transformers.PreTrainedTokenizerBase) and any(
                given.tokenize(text) != self.tokenizer.tokenize(text) for text in AWKWARD_TEXTS
            )
        return False

    def _check_ids(self, given: Any, remedy: str) -> None:
        inner = getattr(given, "tokenizer", given)
        if hasattr(inner, "get_vocab") and not self.tokenizer.get_vocab().items() <= inner.get_vocab().items():
            raise VarprepError(f"the trainer would save a tokenizer that lacks some of the dataset's ids. {remedy}")


def _shared_arguments(manifest: Manifest) -> dict[str, Any]:
    """The values of `--template-arg` that all chats were rendered with."""
    given = [source.options.get("template_arg") or {} for source in manifest.sources if source.encoder.get("template")]
    first = given[0] if given else {}
    return {name: value for name, value in first.items() if all(own.get(name) == value for own in given)}


def _stop_tokens(files: dict[str, bytes], arguments: Mapping[str, Any], name: str) -> list[str]:
    try:
        template = Tokenizer.from_files(files, name).template(arguments, name)
    except VarprepError as error:  # the rows may never have gone through it
        _LOG.warning(f"the model gets no stop token from the chat template. {error}")
        return []
    return list(template.stop_tokens)


def _with_defaults(template: Any, arguments: Mapping[str, Any]) -> Any:
    """The template, or each of several, with the values of `--template-arg` as its defaults."""
    if isinstance(template, Mapping):
        return {name: _with_defaults(source, arguments) for name, source in template.items()}
    lines = [f"{{% set {name} = {name} | default({value!r}) %}}\n" for name, value in arguments.items()]
    return "".join(lines) + template

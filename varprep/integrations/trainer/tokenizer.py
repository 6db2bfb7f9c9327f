"""A dataset's tokenizer, and whether a model can learn its ids."""

import logging
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from varprep.base import words
from varprep.encode.chat import load_template
from varprep.encode.tokenizer.loading import Tokenizer
from varprep.errors import VarprepError
from varprep.model.manifest import Manifest
from varprep.store.reader import Reader

_LOG = logging.getLogger("varprep")


@dataclass(frozen=True)
class DatasetTokenizer:
    tokenizer: Any
    """As transformers loads it. It pads as the rows do, and its template renders chats as they were trained."""
    stop_ids: list[int]
    """The tokens that the rows train a model to stop at."""

    @classmethod
    def of(cls, reader: Reader) -> "DatasetTokenizer":
        files, manifest = reader._store.tokenizer_files(), reader._manifest
        with tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        tokenizer.pad_token_id, stops = manifest.tokenizer.pad_id, []
        if tokenizer.chat_template and manifest.kind != "text":  # records of ids may be chats too
            arguments = _shared_arguments(manifest)
            stops = tokenizer.convert_tokens_to_ids(_stop_tokens(files, arguments, manifest.tokenizer.name))
            tokenizer.chat_template = _with_defaults(tokenizer.chat_template, arguments)
        return cls(tokenizer, list(dict.fromkeys([*stops, manifest.tokenizer.eos_id])))


def _shared_arguments(manifest: Manifest) -> dict[str, Any]:
    """The values of `--template-arg` that all chats were rendered with."""
    given = [source.options.get("template_arg") or {} for source in manifest.sources if source.encoder.get("template")]
    first = given[0] if given else {}
    return {name: value for name, value in first.items() if all(own.get(name) == value for own in given)}


def _stop_tokens(files: dict[str, bytes], arguments: Mapping[str, Any], name: str) -> list[str]:
    try:
        tokenizer = Tokenizer.from_files(files, name)
        added = [token.content for token in tokenizer.engine.added.values()]
        template = load_template(files, tokens=tokenizer.roles, added_tokens=added, arguments=arguments, name=name)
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


def own_vocabulary(model: Any) -> dict[int, str] | None:
    """That of the tokenizer beside the model's weights, if there is one."""
    name, revision = model.config.name_or_path, getattr(model.config, "_commit_hash", None)
    if not name:
        return None
    try:
        own = transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError):
        return None
    # In a folder without tokenizer files, transformers makes one up that has nothing but special tokens.
    return vocabulary(own) if len(own) > 2 * len(own.get_added_vocab()) else None


def vocabulary(tokenizer: Any) -> dict[int, str]:
    return {number: token for token, number in tokenizer.get_vocab().items()}


def check_meanings(own: Mapping[int, str], used: Mapping[int, str], whose: str, manifest: Manifest) -> None:
    """Every id that both vocabularies have must be the same token. Either may have more."""
    if differing := sorted(number for number in own.keys() & used.keys() if own[number] != used[number]):
        first = differing[0]
        raise VarprepError(
            f"{whose} gives other meanings to {words.counted(len(differing), 'id')} than the dataset's, "
            f"{manifest.tokenizer.name}: {first} is {own[first]!r} there, and {used[first]!r} in the rows. Tokenize "
            "with the model's tokenizer. If the model is to learn the new one, pass new_tokenizer=True."
        )


def check_new_tokens_train(model: Any, own: Mapping[int, str], used: Mapping[int, str]) -> None:
    """A token that is new to the model is learned only if its embedding is trained, and its row of the output layer."""
    new = [token for number, token in sorted(used.items()) if own.get(number) != token]
    layers = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]
    if new and not all(any(weight.requires_grad for weight in layer.parameters()) for layer in layers):
        names = [name.rpartition(".")[2] for name, module in model.named_modules() if module in layers]
        is_tied = len(layers) > 1 and model.config.get_text_config().tie_word_embeddings
        raise VarprepError(
            f"the model would never learn the dataset's {words.counted(len(new), 'new token')}, such as {new[0]}: "
            f"its embeddings or its output layer are frozen. With PEFT, set modules_to_save={names}"
            + (" and ensure_weight_tying=True." if is_tied else ".")
        )

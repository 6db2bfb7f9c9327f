"""Whether a model can learn a dataset's ids. Each check raises `VarprepError`."""

import logging
from collections.abc import Mapping
from typing import Any

import transformers

from varprep.base import words
from varprep.errors import VarprepError
from varprep.integrations.trainer import arguments
from varprep.model.manifest import Manifest

_LOG = logging.getLogger("varprep")
_REMEDY = "Tokenize with the model's tokenizer. If the model is to learn the new one, pass new_tokenizer=True."


def check_model(
    model: Any, args: Any, manifest: Manifest, tokenizer: Any, *, new_tokenizer: bool
) -> dict[int, str] | None:
    """`tokenizer` is the dataset's. Gives the vocabulary of the model's own, where that can be found."""
    if arguments.method_of(args) != "Reward" and not arguments.is_language_model(model):
        raise VarprepError(
            f"{type(model).__name__} is not a decoder-only language model, and these rows are for one. "
            "Load the model with AutoModelForCausalLM."
        )
    own, name = own_vocabulary(model), model.config.name_or_path
    if name and not new_tokenizer:
        if own is None:
            _check_eos(model, tokenizer, manifest)
        elif difference := describe_difference(own, vocabulary(tokenizer)):
            raise VarprepError(f"{name}'s tokenizer {difference}, which {manifest.tokenizer.name} made. {_REMEDY}")
    if (size := embedding_count(model)) < (needed := manifest.tokenizer.vocab_size):
        raise VarprepError(
            f"the model has {size:,} embeddings, and the dataset's tokenizer has {needed:,} tokens. "
            f"If that is this model's tokenizer, call model.resize_token_embeddings({needed}) first."
        )
    return own


def _check_eos(model: Any, tokenizer: Any, manifest: Manifest) -> None:
    """Where a stored model has no tokenizer, its config still says which ids end a text."""
    name, special = model.config.name_or_path, {*tokenizer.get_added_vocab().values(), manifest.tokenizer.eos_id}
    # A config that was written for a new model may have kept a default that is beyond its embeddings.
    ends = [number for number in eos_ids(model.config.get_text_config()) if 0 <= number < embedding_count(model)]
    if ends and special.isdisjoint(ends):
        raise VarprepError(
            f"{name} ends a text with the id {ends[0]}, which is no special token of the dataset's tokenizer, "
            f"{manifest.tokenizer.name}. {_REMEDY}"
        )
    _LOG.warning(f"{name} has no tokenizer that can be loaded, so only its size and its EOS id were compared.")


def eos_ids(config: Any) -> list[int]:
    ids = getattr(config, "eos_token_id", None)
    if ids is None:
        return []
    return [ids] if isinstance(ids, int) else list(ids)


def embedding_count(model: Any) -> int:
    table = model.get_input_embeddings().weight
    return int(getattr(table, "ds_shape", table.shape)[0])  # DeepSpeed keeps the whole shape of a shard in `ds_shape`


def load_tokenizer(name: str, revision: str | None) -> Any:
    """The tokenizer that is stored beside a model's weights, or None."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError):
        return None
    # In a folder without tokenizer files, transformers makes one up that has nothing but special tokens.
    return tokenizer if len(tokenizer) > 2 * len(tokenizer.get_added_vocab()) else None


def own_vocabulary(model: Any) -> dict[int, str] | None:
    name = model.config.name_or_path
    tokenizer = load_tokenizer(name, getattr(model.config, "_commit_hash", None)) if name else None
    return None if tokenizer is None else vocabulary(tokenizer)


def vocabulary(tokenizer: Any) -> dict[int, str]:
    return {number: token for token, number in tokenizer.get_vocab().items()}


def describe_difference(own: Mapping[int, str], of_rows: Mapping[int, str]) -> str | None:
    """None if every id that both vocabularies have is the same token. Either may have more."""
    differing = sorted(number for number in own.keys() & of_rows.keys() if own[number] != of_rows[number])
    if not differing:
        return None
    first = differing[0]
    return (
        f"gives other meanings to {words.counted(len(differing), 'id')}: {first} is {own[first]!r} there, and "
        f"{of_rows[first]!r} in the rows"
    )


def check_new_tokens_train(model: Any, own: Mapping[int, str], tokenizer: Any) -> None:
    """A token that is new to the model is learned only if its embedding is trained, and its row of the output layer."""
    new = [token for number, token in sorted(vocabulary(tokenizer).items()) if own.get(number) != token]
    layers = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]
    if new and not all(any(weight.requires_grad for weight in layer.parameters()) for layer in layers):
        names = [name.rpartition(".")[2] for name, module in model.named_modules() if module in layers]
        settings = f"modules_to_save={names}"
        if len(layers) > 1 and model.config.get_text_config().tie_word_embeddings:
            settings += " and ensure_weight_tying=True"
        raise VarprepError(
            f"the model would never learn the dataset's {words.counted(len(new), 'new token')}, such as {new[0]}: "
            f"its embeddings or its output layer are frozen. With PEFT, set {settings}."
        )

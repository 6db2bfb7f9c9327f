"""The frozen model that DPO and KTO compare the trained one with."""

import copy
import types
from typing import Any

from varprep.errors import VarprepError
from varprep.integrations.trainer import arguments, model_checks


def needs_copy(model: Any, args: Any, peft_config: Any) -> bool:
    """Whether TRL would load the reference by the model's name, and so without its new tokens or earlier training.

    With an adapter, or with scores that are computed before training, the model is its own reference.
    """
    if isinstance(model, str) or peft_config is not None or hasattr(model, "get_base_model"):
        return False
    return args is None or not args.precompute_ref_log_probs or arguments.uses_fsdp(args)


def copy_of(model: Any) -> Any:
    if any(hasattr(weight, "ds_tensor") for weight in model.parameters()):
        return _copy_of_shards(model)
    reference = copy.deepcopy(model)
    # An earlier trainer may have wrapped `forward`, and the wrapper's copy would still call the original model.
    if isinstance(vars(reference).get("forward"), types.MethodType):
        del reference.forward
    return reference


def _copy_of_shards(model: Any) -> Any:
    """Under ZeRO-3 a rank holds one shard of each weight, and transformers shards a new model in the same way."""
    reference = type(model)._from_config(copy.deepcopy(model.config), dtype=model.dtype)
    for copied, weight in zip(reference.parameters(), model.parameters(), strict=True):
        copied.ds_tensor.copy_(weight.ds_tensor)
    for copied, buffer in zip(reference.buffers(), model.buffers(), strict=True):
        copied.copy_(buffer)
    return reference.eval()


def check(reference: Any, model: Any, processing_class: Any) -> None:
    """A reference that the user gave must read the ids as the model does."""
    remedy = "Pass a ref_model with the model's tokenizer, or leave it out: the reference is then a copy of the model."
    model_vocabulary = None if isinstance(model, str) else model_checks.own_vocabulary(model)
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    used = model_vocabulary if tokenizer is None else model_checks.vocabulary(tokenizer)
    if not used:
        return
    own = model_checks.own_vocabulary(reference)
    # With `new_tokenizer=True`, both models may have begun with another tokenizer than the rows'.
    if own and own != model_vocabulary and (difference := model_checks.describe_difference(own, used)):
        raise VarprepError(f"the tokenizer of ref_model, {reference.config.name_or_path}, {difference}. {remedy}")
    size, needed = model_checks.embedding_count(reference), len(used)
    if not isinstance(model, str):
        needed = min(needed, model_checks.embedding_count(model))  # a tokenizer may have tokens that no row holds
    if size < needed:
        raise VarprepError(f"ref_model has {size:,} embeddings, and the rows need {needed:,}. {remedy}")

"""Makes every folder that a trainer saves a model that works: with the dataset's tokenizer, and its stop tokens."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import utils

from varprep.integrations.images import saved_processor
from varprep.integrations.trainer import adapter_base, hooks, model_checks
from varprep.integrations.trainer.dataset_tokenizer import DatasetTokenizer

_FULL_MODEL_FILES = (
    utils.CONFIG_NAME,
    utils.SAFE_WEIGHTS_NAME,
    utils.SAFE_WEIGHTS_INDEX_NAME,
    utils.WEIGHTS_NAME,
    utils.WEIGHTS_INDEX_NAME,
)
_LOG = logging.getLogger("varprep")


def save_whole_models(trainer: Any, tokenizer: DatasetTokenizer, *, new_tokenizer: bool) -> None:
    def set_stop_tokens() -> None:
        if (generation := getattr(trainer.model, "generation_config", None)) is not None:
            earlier = [] if new_tokenizer else model_checks.eos_ids(generation)
            generation.eos_token_id = list(dict.fromkeys([*tokenizer.stop_ids, *earlier]))

    base_copy = adapter_base.BaseCopy(tokenizer.stop_ids)

    def save(original: Callable[..., None], output_dir: str | None = None, **options: Any) -> None:
        folder = Path(output_dir or trainer.args.output_dir)
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        if trainer.args.should_save:
            _clear_earlier_model(folder, model, base_copy)
        with _unshared_adapter_tensors(model):
            original(output_dir, **options)
        if trainer.args.should_save and tokenizer.pixels:
            saved_processor.add_video_settings(folder, trainer.processing_class, tokenizer.pixels.files)
        if trainer.args.should_save and (folder / utils.ADAPTER_CONFIG_NAME).exists():
            base_copy.add_if_needed(folder, model, trainer.processing_class)

    use_dataset_tokenizer(trainer, tokenizer)
    set_stop_tokens()
    hooks.when_training_begins(trainer, set_stop_tokens)  # `model_init` makes another model by then
    hooks.wrap(trainer, "_save", save)


def use_dataset_tokenizer(trainer: Any, tokenizer: DatasetTokenizer) -> None:
    trainer.processing_class = trainer.callback_handler.processing_class = tokenizer.to_save(trainer.processing_class)


@contextlib.contextmanager
def _unshared_adapter_tensors(model: Any) -> Iterator[None]:
    """PEFT lists resized embeddings twice. transformers, for an adapter that it loaded, then refuses to save."""
    if not vars(model).get("_hf_peft_config_loaded"):
        yield
        return

    def cloned(original: Callable[..., Any], *given: Any, **options: Any) -> dict[str, Any]:
        return {name: tensor.clone() for name, tensor in original(*given, **options).items()}

    hooks.wrap(model, "get_adapter_state_dict", cloned)
    try:
        yield
    finally:
        del model.get_adapter_state_dict


def _clear_earlier_model(folder: Path, model: Any, base_copy: adapter_base.BaseCopy) -> None:
    """transformers would load an earlier adapter onto the model that is saved now, or this adapter onto that model."""
    has_adapter = adapter_base.has_adapter(model)
    if has_adapter and base_copy.is_base_folder(folder, model):
        return
    adapter_base.remove_copy(folder)
    names = _FULL_MODEL_FILES if has_adapter else (utils.ADAPTER_CONFIG_NAME,)
    for name in names:
        if (folder / name).exists():
            (folder / name).replace(folder / f"{name}.replaced")
            _LOG.warning(f"{folder} held another model, whose {name} is now {name}.replaced.")

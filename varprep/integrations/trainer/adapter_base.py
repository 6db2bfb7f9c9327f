"""The copy of its base model that a saved adapter gets, if the stored base would not serve it.

transformers loads an adapter onto its base as that is stored: with that one's sizes, stop tokens, tokenizer and chat
template. It prefers the adapter's own folder for all of them only if that holds a whole model.
"""

import contextlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from varprep.integrations.trainer import leaks, model_checks

_VARIANT, _WEIGHTS = "base", "model.base.safetensors"
"""Under the usual name, a trainer would resume from these weights and not from the adapter's."""
_WEIGHTS_KEY = "transformers_weights"
_LOG = logging.getLogger("varprep")


def has_adapter(model: Any) -> bool:
    """PEFT wraps a model. transformers, when it loads or adds an adapter itself, only marks it."""
    return hasattr(model, "get_base_model") or getattr(model, "_hf_peft_config_loaded", False)


def remove_copy(folder: Path) -> None:
    if _config_of_copy(folder):
        (folder / CONFIG_NAME).unlink()
    (folder / _WEIGHTS).unlink(missing_ok=True)


def _config_of_copy(folder: Path) -> dict[str, Any] | None:
    with contextlib.suppress(OSError, ValueError):
        config: dict[str, Any] = json.loads((folder / CONFIG_NAME).read_text())
        if config.get(_WEIGHTS_KEY) == _WEIGHTS:
            return config
    return None


class BaseCopy:
    """Writes the copy once for all of a trainer's folders, and links it into the later ones."""

    def __init__(self, stop_ids: list[int]) -> None:
        self._stop_ids = stop_ids
        self._latest: Path | None = None
        self._written_at = 0

    def is_base_folder(self, folder: Path, model: Any) -> bool:
        """Whether the model that this folder holds is the adapter's base."""
        names = [model.config.name_or_path, *(each.base_model_name_or_path for each in model.peft_config.values())]
        bases = [Path(name) for name in names if name]
        if latest := self._latest_copy():
            bases.append(latest)
        return folder.resolve() in (base.resolve() for base in bases)

    def add_if_needed(self, folder: Path, model: Any, processing_class: Any) -> None:
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        if base.can_generate():
            base.generation_config.save_pretrained(folder)
        adapter = json.loads((folder / ADAPTER_CONFIG_NAME).read_text())
        name = adapter.get("base_model_name_or_path")
        if not name or "num_virtual_tokens" in adapter:  # only PEFT loads a learned prompt, and it ignores the copy
            return
        revision = getattr(base.config, "_commit_hash", None) if name == base.config.name_or_path else None
        try:
            if source := self._existing_copy(base):
                _link_copy(source, folder)
            elif self._differs(base, name, revision) or _tokenizer_differs(processing_class, name, revision):
                _LOG.warning(f"{name} as it is stored doesn't fit this adapter's tokenizer, so {folder} gets a copy.")
                with leaks.preserving_state(base), _without_deepspeed():
                    _write_copy(base, name, revision, folder)
            else:
                return
        except OSError as error:  # the adapter itself is saved, so training goes on
            _LOG.warning(f"{folder} has only the adapter, since its base model could not be copied: {error}")
        else:
            self._latest, self._written_at = folder, (folder / _WEIGHTS).stat().st_mtime_ns

    def _latest_copy(self) -> Path | None:
        """The trainer deletes old checkpoints, and another trainer may have saved over the folder."""
        if self._latest is None or not (weights := self._latest / _WEIGHTS).exists():
            return None
        return self._latest if weights.stat().st_mtime_ns == self._written_at else None

    def _existing_copy(self, base: Any) -> Path | None:
        """The folder of the last copy, or of the one that the model was loaded from."""
        if latest := self._latest_copy():
            return latest
        folder = Path(base.config.name_or_path)
        if _config_of_copy(folder) and (folder / _WEIGHTS).exists():
            stored = type(base.config).from_pretrained(folder)
            if stored.get_text_config().vocab_size == base.config.get_text_config().vocab_size:
                return folder
        return None

    def _differs(self, base: Any, name: str, revision: str | None) -> bool:
        stored = type(base.config).from_pretrained(name, revision=revision)
        stored_text, running_text = stored.get_text_config(), base.config.get_text_config()
        if stored_text.vocab_size != running_text.vocab_size:
            return True
        if not base.can_generate():  # a reward model finds the end of a text by the pad id
            return bool(
                stored.num_labels != base.config.num_labels or stored_text.pad_token_id != running_text.pad_token_id
            )
        with contextlib.suppress(OSError):  # without that file, the config names the stop tokens
            stored = transformers.GenerationConfig.from_pretrained(name, revision=revision)
        return not set(self._stop_ids) <= set(model_checks.eos_ids(stored))


def _tokenizer_differs(processing_class: Any, name: str, revision: str | None) -> bool:
    saved, stored = (
        getattr(processing_class, "tokenizer", processing_class),
        model_checks.load_tokenizer(name, revision),
    )
    if not hasattr(saved, "get_vocab"):
        return False
    if stored is None or not saved.get_vocab().items() <= stored.get_vocab().items():
        return True
    return bool(saved.chat_template) and saved.chat_template != stored.chat_template


@contextlib.contextmanager
def _without_deepspeed() -> Iterator[None]:
    """Under ZeRO-3, transformers would shard any model that it loads, and wait for the other ranks."""
    deepspeed = transformers.integrations.deepspeed
    config = deepspeed._hf_deepspeed_config_weak_ref
    deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = config


def _write_copy(base: Any, name: str, revision: str | None, folder: Path) -> None:
    """The stored base model, with the running one's sizes. The running one's weights may be sharded or quantized."""
    config = base.config.get_text_config()
    options = {} if base.can_generate() else {"num_labels": base.config.num_labels}
    stored = type(base).from_pretrained(name, revision=revision, **options)
    stored.resize_token_embeddings(config.vocab_size, mean_resizing=False)  # the adapter holds the new tokens' rows
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        setattr(stored.config.get_text_config(), key, getattr(config, key, None))
    if base.can_generate():
        stored.generation_config = base.generation_config
    remove_copy(folder)  # other folders may share its files
    stored.save_pretrained(folder, variant=_VARIANT, max_shard_size=2**62)
    path = folder / CONFIG_NAME
    path.write_text(json.dumps(json.loads(path.read_text()) | {_WEIGHTS_KEY: _WEIGHTS}, indent=2))


def _link_copy(source: Path, folder: Path) -> None:
    if source.samefile(folder):
        return
    for name in (_WEIGHTS, CONFIG_NAME):
        (folder / name).unlink(missing_ok=True)
        try:
            os.link(source / name, folder / name)
        except OSError:  # another file system, or one without links
            shutil.copyfile(source / name, folder / name)

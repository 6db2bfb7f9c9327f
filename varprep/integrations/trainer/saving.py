"""Makes every folder that a trainer saves a model that works: with the dataset's tokenizer, and its stop tokens."""

import contextlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import transformers

from varprep.integrations.trainer import leaks, running
from varprep.integrations.trainer.tokenizer import DatasetTokenizer

_BASE_VARIANT, _BASE_WEIGHTS = "base", "model.base.safetensors"
"""Under the usual name, a trainer would resume from these weights and not from the adapter's."""
_LOG = logging.getLogger("varprep")


def complete(trainer: Any, used: DatasetTokenizer, *, new_tokenizer: bool) -> None:
    if trainer.processing_class is None:  # or else it is the user's own, or TRL's trainer has this one already
        trainer.processing_class = trainer.callback_handler.processing_class = used.tokenizer
    if (generation := getattr(trainer.model, "generation_config", None)) is not None:
        earlier = [] if new_tokenizer else _stop_ids(generation)
        generation.eos_token_id = list(dict.fromkeys([*used.stop_ids, *earlier]))
    running.wrap(trainer, "_save", _AdapterBase(trainer, used.stop_ids).save)


def _stop_ids(config: Any) -> list[int]:
    ids = getattr(config, "eos_token_id", None)
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)


class _AdapterBase:
    """transformers loads an adapter onto its base model as that is stored, with that one's sizes and stop tokens.

    Where training has changed those, the folder gets a base model of its own, which transformers then prefers.
    """

    def __init__(self, trainer: Any, stop_ids: list[int]) -> None:
        self._trainer, self._stop_ids = trainer, stop_ids
        self._latest: Path | None = None

    def save(self, original: Callable[..., None], output_dir: str | None = None, **options: Any) -> None:
        original(output_dir, **options)
        folder = Path(output_dir or self._trainer.args.output_dir)
        if not self._trainer.args.should_save or not (folder / transformers.utils.ADAPTER_CONFIG_NAME).exists():
            return
        model = self._trainer.accelerator.unwrap_model(self._trainer.model, keep_torch_compile=False)
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        if base.can_generate():
            base.generation_config.save_pretrained(folder)
        try:
            if base.config.name_or_path and (self._latest or self._has_changed(base)):
                self._add_base(base, folder)
        except OSError as error:  # the adapter itself is saved, so training goes on
            _LOG.warning(f"{folder} has only the adapter, since its base model could not be copied: {error}")

    def _has_changed(self, base: Any) -> bool:
        name, revision = base.config.name_or_path, getattr(base.config, "_commit_hash", None)
        stored = type(base.config).from_pretrained(name, revision=revision)
        if stored.get_text_config().vocab_size != base.config.get_text_config().vocab_size:
            return True
        if not base.can_generate():  # a reward model finds the end of a text by the pad id
            padding = (config.get_text_config().pad_token_id for config in (stored, base.config))
            return stored.num_labels != base.config.num_labels or len(set(padding)) > 1
        with contextlib.suppress(OSError):  # without that file, the config names the stop tokens
            stored = transformers.GenerationConfig.from_pretrained(name, revision=revision)
        return not set(self._stop_ids) <= set(_stop_ids(stored))

    def _add_base(self, base: Any, folder: Path) -> None:
        if self._latest and (self._latest / _BASE_WEIGHTS).exists():
            if not self._latest.samefile(folder):
                for name in (_BASE_WEIGHTS, transformers.CONFIG_NAME):
                    _link(self._latest / name, folder / name)
        else:
            _LOG.warning(f"the adapter's base model has changed with the dataset's tokenizer, so {folder} gets a copy.")
            with leaks.undisturbed(base), _without_deepspeed():
                _write_base(base, folder)
        self._latest = folder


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


def _write_base(base: Any, folder: Path) -> None:
    """The stored base model, with the running one's sizes. The running one's weights may be sharded or quantized."""
    config = base.config.get_text_config()
    options = {} if base.can_generate() else {"num_labels": base.config.num_labels}
    revision = getattr(base.config, "_commit_hash", None)
    stored = type(base).from_pretrained(base.config.name_or_path, revision=revision, **options)
    stored.resize_token_embeddings(config.vocab_size, mean_resizing=False)  # the adapter holds the new tokens' rows
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        setattr(stored.config.get_text_config(), name, getattr(config, name, None))
    if base.can_generate():
        stored.generation_config = base.generation_config
    (folder / _BASE_WEIGHTS).unlink(missing_ok=True)  # other folders may share it
    stored.save_pretrained(folder, variant=_BASE_VARIANT, max_shard_size=2**62)
    path = folder / transformers.CONFIG_NAME
    path.write_text(json.dumps(json.loads(path.read_text()) | {"transformers_weights": _BASE_WEIGHTS}, indent=2))


def _link(source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:  # another file system, or one without links
        shutil.copyfile(source, target)

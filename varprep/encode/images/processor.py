"""The model's own processor, from the files that a dataset keeps. transformers is imported when one is first loaded."""

import contextlib
import functools
import inspect
import json
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from varprep.base import digests, machine, words
from varprep.base.frozen import frozen
from varprep.base.image_bytes import needs_extra
from varprep.encode.tokenizer import finding
from varprep.errors import UsageError, VarprepError
from varprep.model.manifest import ImageSettings

_PARTS = ["image_processor", "tokenizer"]
_SOONER = {"do_rescale": False, "do_normalize": False, "resample": 0}
_TORCH = ("torch", "torchvision", "torchaudio")
_loaded: dict[str, "LoadedProcessor"] = {}


@frozen(eq=False)
class LoadedProcessor:
    processor: Any
    settings: ImageSettings
    call_arguments: Mapping[str, Any]
    """To be given in every call, since a processor's class may have defaults that beat its saved settings."""

    @property
    def counting_arguments(self) -> dict[str, Any]:
        """`call_arguments`, and those that give the same tokens sooner but other pixels."""
        known = self.processor.image_processor.valid_kwargs.__annotations__
        return {**self.call_arguments, **{key: value for key, value in _SOONER.items() if key in known}}

    @property
    def library(self) -> str:
        from importlib.metadata import version  # slow to import, and text doesn't need it

        return f"transformers {version('transformers')}"

    @property
    def image_token(self) -> str:
        """What the chat template writes for an image."""
        return str(self.processor.image_token)


def load_processor(
    files: Mapping[str, bytes], arguments: Mapping[str, Any], backend: str | None = None
) -> LoadedProcessor:
    """`files` are a tokenizer's, and `arguments` those of `--processor-arg`. A process loads each processor once."""
    key = digests.of_values({name: digests.of_bytes(data) for name, data in files.items()}, arguments, backend)
    if key not in _loaded:
        with quietly():
            _loaded[key] = _load(files, dict(arguments), backend)
    return _loaded[key]


def load_for_counting(
    files: Mapping[str, bytes], arguments: Mapping[str, Any], *, runs_user_code: bool
) -> LoadedProcessor:
    """With the backend that starts none of torch's threads, which don't survive a fork.

    transformers imports torch if it finds it, and that takes as long as counting 10,000 images. So a process that does
    nothing else hides torch, unless the processor turns out to need it.
    """
    if machine.is_command and not runs_user_code and sys.modules.keys().isdisjoint([*_TORCH, "transformers"]):
        sys.modules.update(dict.fromkeys(_TORCH))  # type: ignore[arg-type]
    try:
        return _try_on_an_image(load_processor(files, arguments, backend="pil"))
    except VarprepError as error:
        if isinstance(error, UsageError) or sys.modules.get("torch", "not hidden") is not None:
            raise
    for name in [name for name in list(sys.modules) if name.partition(".")[0] in (*_TORCH, "transformers")]:
        del sys.modules[name]
    _loaded.clear()
    return _try_on_an_image(load_processor(files, arguments, backend="pil"))


@functools.cache
def _try_on_an_image(loaded: LoadedProcessor) -> LoadedProcessor:
    """So that a fault of the processor's own is not taken for one of every record."""
    from PIL import Image

    arguments = {**getattr(loaded.processor, "images_kwargs", {}), **loaded.counting_arguments}
    try:
        with quietly():
            loaded.processor.image_processor([[Image.new("RGB", (224, 224))]], **arguments)
    except Exception as error:
        remedy = "Check --processor-arg" if loaded.settings.arguments else "Install what it needs"
        raise VarprepError(f"{loaded.settings.processor} fails on any image ({cause_of(error)}). {remedy}.") from error
    return loaded


def _load(files: Mapping[str, bytes], arguments: dict[str, Any], backend: str | None) -> LoadedProcessor:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            (Path(folder) / name).parent.mkdir(exist_ok=True)
            (Path(folder) / name).write_bytes(data)
        try:
            processor = _from_folder(folder, files, arguments | ({"backend": backend} if backend else {}))
        except (VarprepError, MemoryError):
            raise
        except Exception as error:  # a processor is a program, and can fail in any way
            cause = cause_of(error).replace(folder, "the model's folder")
            remedy = "Check --processor-arg" if arguments else "Check that `AutoProcessor` loads the model"
            raise VarprepError(f"transformers can't load the image processor ({cause}). {remedy}.") from error
    name = type(processor).__name__
    token_ids = tuple(token for token in getattr(processor, "image_token_ids", ()) if token is not None)
    if not (getattr(processor, "image_token", None) and token_ids and hasattr(processor, "image_processor")):
        raise VarprepError(f"{name} writes no tokens for an image, so its images can't be planned. Use another model.")
    of_images = set(getattr(processor.image_processor.valid_kwargs, "__annotations__", ()))
    known = of_images | set(inspect.signature(type(processor)).parameters)
    known -= {*_PARTS, "video_processor", "chat_template", "kwargs", "return_tensors"}
    if unknown := sorted(arguments.keys() - known):
        raise UsageError(
            f"--processor-arg {unknown[0]}: {name} has no such setting. Choose {words.either(sorted(known))}."
        )
    own = {file: json.loads(files[file]) for file in (finding.PROCESSOR, finding.IMAGE_PROCESSOR) if file in files}
    settings = ImageSettings(name, arguments, token_ids, digests.of_values(own, arguments))
    overridden = of_images & set(getattr(type(processor), "images_kwargs", ()))
    return LoadedProcessor(processor, settings, {key: arguments[key] for key in arguments if key in overridden})


def _from_folder(folder: str, files: Mapping[str, bytes], arguments: Mapping[str, Any]) -> Any:
    try:
        import PIL  # noqa: F401
        import transformers
    except ImportError as error:
        raise needs_extra(f"Pillow and transformers ({cause_of(error)})") from None
    places = (finding.PROCESSOR, finding.IMAGE_PROCESSOR, finding.SETTINGS)
    names = (finding.read_settings(files, file, "the model").get("processor_class") for file in places)
    named = getattr(transformers, next(filter(None, names), ""), None)
    # Its part for videos needs torchvision, and images don't.
    if named and "video_processor" in named.get_attributes() and not transformers.utils.is_torchvision_available():
        for_images = {"get_attributes": classmethod(lambda cls: list(_PARTS))}
        without_video: Any = type(named.__name__, (named,), for_images)
        return without_video.from_pretrained(folder, trust_remote_code=False, **arguments)
    return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False, **arguments)


def cause_of(error: BaseException) -> str:
    return " ".join(str(error).split()).rstrip(".")[:200] or type(error).__name__


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' advice, which is about models, videos and its own future."""
    name = "TRANSFORMERS_NO_ADVISORY_WARNINGS"
    was_set = name in os.environ
    os.environ.setdefault(name, "1")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        if not was_set:
            os.environ.pop(name, None)

"""The processor that is saved with a model which was trained on images."""

import copy
import inspect
import json
from pathlib import Path
from typing import Any

from varprep.encode.tokenizer import finding
from varprep.integrations.images.pixels import Pixels

_VIDEO = "video_processor"


def with_tokenizer(pixels: Pixels, tokenizer: Any) -> Any:
    """The dataset's processor, with its settings. It has the chat template and the pad token of `tokenizer`."""
    processor = copy.deepcopy(pixels.loaded.processor)
    processor.chat_template = processor.tokenizer.chat_template = tokenizer.chat_template
    processor.tokenizer.pad_token = tokenizer.pad_token
    return processor


def add_video_settings(folder: Path, processor: Any, files: dict[str, bytes]) -> None:
    """Without torchvision, a processor was loaded without its part for videos. `AutoProcessor` insists on that."""
    path = folder / finding.PROCESSOR
    if _VIDEO not in inspect.signature(type(processor)).parameters or hasattr(processor, _VIDEO) or not path.exists():
        return
    stored = {name: json.loads(files[name]) for name in finding.PROCESSOR_FILES if name in files}
    settings = (  # where transformers looks for them, in its order
        stored.get(finding.PROCESSOR, {}).get(_VIDEO)
        or stored.get("video_preprocessor_config.json")
        or stored.get(finding.IMAGE_PROCESSOR)
    )
    if settings:
        path.write_text(json.dumps(json.loads(path.read_text()) | {_VIDEO: settings}, indent=2))

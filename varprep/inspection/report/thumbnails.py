"""Small copies of a few images, which a page holds within itself."""

import base64
import io

from varprep.base import image_bytes
from varprep.base.frozen import frozen
from varprep.errors import RecordError, VarprepError
from varprep.inspection.shown_rows import ShownRow, image_caption
from varprep.model.images import Images

_SIDE = 128
_IN_SAMPLES = 24


@frozen
class Thumbnail:
    caption: str
    url: str = ""
    fault: str = ""
    """Why it has no `url`."""


def thumbnails(images: Images, gallery: list[int], samples: list[ShownRow]) -> dict[int, Thumbnail]:
    """By id: of the gallery's images, and of the first in the samples."""
    stretches = (stretch for sample in samples for sequence in sample.sequences for stretch in sequence.stretches)
    in_samples = [stretch.image for stretch in stretches if stretch.image][:_IN_SAMPLES]
    return {image: _thumbnail(images, image) for image in dict.fromkeys([*gallery, *in_samples])}


def _thumbnail(images: Images, image: int) -> Thumbnail:
    caption, data = image_caption(images, image), images.read(image)
    try:
        picture = image_bytes.decode(data)
    except RecordError as error:
        return Thumbnail(caption, fault=error.reason)
    except VarprepError as error:  # Pillow is not installed
        return Thumbnail(caption, fault=str(error))
    picture.thumbnail((_SIDE, _SIDE))
    picture.info.clear()  # or the copy would keep the file's comment
    picture.save(encoded := io.BytesIO(), "JPEG")
    return Thumbnail(caption, "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode())

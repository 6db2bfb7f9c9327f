"""The bytes of an image file: the size in its header, and its pixels. Pillow is imported when one is first read."""

import contextlib
import functools
import io
import re
import warnings
from collections.abc import Iterator
from typing import Any

from varprep.base.jpeg_header import whole_jpeg
from varprep.errors import RecordError, VarprepError

MOST_PIXELS = 89_000_000
"""Just under the size at which Pillow suspects a decompression bomb."""
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
"""Not every format that Pillow knows: it reads some by running another program."""
_JPEG = ("JPEG", "MPO")
_DEEP_MODES = ("I", "F")
_LOST_PIXELS = re.compile(r"Corrupt JPEG data: (?!\d+ extraneous bytes)|Premature end")
"""libjpeg's other warnings are about oddities of whole files, as many cameras write them."""
_ORIENTATION, _ON_ITS_SIDE = 0x0112, (5, 6, 7, 8)
_JPEG_START = 256  # bytes of compressed pixels, enough to make the decoder use its tables
_MOST_TABLES = 1000
_decodable_tables: set[bytes] = set()
_PNG_ORIENTATION_MARKS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")


def needs_extra(package: str) -> VarprepError:
    return VarprepError(f"images need {package}. Install varprep with its [images] extra.")


def decode(data: bytes) -> Any:
    """The upright RGB image, on white where it is transparent, as transformers' processors and vLLM make it.

    Raises RecordError, whose message lacks only its subject.
    """
    with _open_image(data) as image:
        return _upright_rgb(image)


def _upright_rgb(image: Any) -> Any:
    from PIL import ImageOps

    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        image = _pillow().alpha_composite(_pillow().new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def checked_size(data: bytes) -> tuple[int, int]:
    """The size that `decode` gives, from all the pixels. Raises RecordError also if they don't show the picture."""
    with _open_image(data) as image:
        rgb = _upright_rgb(image)
        if image.format in _JPEG:
            _check_jpeg(data)
        if image.has_transparency_data and rgb.getcolors(1) and not image.convert("RGBA").getcolors(1):
            raise RecordError("blank image", "is white on transparent, which a model sees as blank. Give it a ground.")
        return rgb.width, rgb.height


def _check_jpeg(data: bytes) -> None:
    """Where compressed pixels end early or are damaged, libjpeg warns and paints grey. Pillow drops the warning."""
    try:
        import simplejpeg
    except ImportError:
        raise needs_extra("simplejpeg") from None
    try:
        simplejpeg.decode_jpeg(data, min_height=1, min_width=1, strict=True)  # at the least scale
    except ValueError as error:
        if _LOST_PIXELS.search(str(error)):
            raise


def to_file_bytes(image: Any) -> bytes:
    """A PIL image as a file: the one that it was opened from if its pixels are still unread, and otherwise a PNG."""
    if (
        getattr(image, "tile", None)
        and (stream := getattr(image, "fp", None))
        and not (image.tell() or image.decoderconfig)
    ):
        stream.seek(0)
        return bytes(stream.read())
    saved = io.BytesIO()
    if image.mode.startswith(_DEEP_MODES):  # to be refused as its record's fault
        image.save(saved, "TIFF")
    else:
        _upright_rgb(image).save(saved, "PNG", compress_level=1)
    return saved.getvalue()


def is_image(data: bytes) -> bool:
    """Whether it begins as the usual kinds of image file do."""
    return data.startswith((b"\xff\xd8", b"\x89PNG", b"GIF8", b"RIFF", b"BM", b"II*", b"MM\0*")) or data[4:8] == b"ftyp"


def upright_size(data: bytes) -> tuple[int, int]:
    """The width and the height that `decode` gives. Of a JPEG or a PNG it checks the structure and not the pixels."""
    jpeg = whole_jpeg(data)
    if jpeg and jpeg.tables in _decodable_tables and not jpeg.has_metadata and jpeg.width * jpeg.height <= MOST_PIXELS:
        return jpeg.width, jpeg.height
    with _open_image(data) as image:
        width, height = image.size
        if image.format == "PNG" and not any(mark in data for mark in _PNG_ORIENTATION_MARKS):
            image.verify()
            return width, height
        if image.format in _JPEG:
            if jpeg is None and data.rfind(b"\xff\xd9") < image.fp.tell():  # Pillow would decode a tail of zeros
                raise OSError("the file is truncated")
            image.draft(None, (1, 1))  # the least scale
            if jpeg is None:
                image.load()
            elif jpeg.tables not in _decodable_tables:
                _decode_start(image)
                if len(_decodable_tables) < _MOST_TABLES:
                    _decodable_tables.add(jpeg.tables)
            return (height, width) if image.getexif().get(_ORIENTATION) in _ON_ITS_SIDE else (width, height)
    return checked_size(data)


def _decode_start(image: Any) -> None:
    """Decode enough of a JPEG to try its tables."""
    image.fp.truncate(image.fp.tell() + _JPEG_START)
    try:
        image.load()
    except OSError as error:
        if "truncated" not in str(error):
            raise


@functools.cache
def _pillow() -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise needs_extra("Pillow") from None
    warnings.filterwarnings("ignore", module=r"PIL\.")  # about odd metadata, or a size that is refused here
    return Image


@contextlib.contextmanager
def _open_image(data: bytes) -> Iterator[Any]:
    pillow = _pillow()
    too_large = f"has more than {MOST_PIXELS:,} pixels. Scale it down."
    try:
        with pillow.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise RecordError("image too large", too_large)
            if image.mode.startswith(_DEEP_MODES):
                message = "is grey in over 8 bits, and a processor makes all levels from 255 white. Scale it to 8 bits."
                raise RecordError("image of over 8 bits", message)
            yield image
    except (VarprepError, MemoryError):
        raise
    except pillow.DecompressionBombError:
        raise RecordError("image too large", too_large) from None
    except pillow.UnidentifiedImageError:
        message = "is damaged, or is no JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF file. Replace or convert it."
        raise RecordError("unreadable image", message) from None
    except Exception as error:  # Pillow's readers raise many kinds
        cause = " ".join(str(error).split())[:100] or type(error).__name__
        raise RecordError("unreadable image", f"can't be decoded ({cause}). Replace it.") from None

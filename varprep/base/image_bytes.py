"""The bytes of an image file: the size in its header, and its pixels. Pillow is imported when one is first read."""

import contextlib
import functools
import io
import warnings
from collections.abc import Iterator
from typing import Any

from varprep.base.jpeg_header import whole_jpeg
from varprep.errors import RecordError, VarprepError

MOST_PIXELS = 89_000_000
"""Just under the size at which Pillow suspects a decompression bomb."""
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
"""Not every format that Pillow knows: it reads some by running another program."""
_ORIENTATION, _ON_ITS_SIDE = 0x0112, (5, 6, 7, 8)
_JPEG_START = 256  # bytes of compressed pixels, enough to make the decoder use its tables
_MOST_TABLES = 1000
_decodable_tables: set[bytes] = set()
_PNG_ORIENTATION_MARKS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")


def needs_extra(package: str) -> VarprepError:
    return VarprepError(f"images need {package}. Install varprep with its [images] extra.")


def decode(data: bytes) -> Any:
    """The upright RGB image, as transformers loads one. Raises RecordError, whose message lacks only its subject."""
    with _open_image(data) as image:
        from PIL import ImageOps

        return _in_rgb(ImageOps.exif_transpose(image))


def _in_rgb(image: Any) -> Any:
    """As transformers converts it, unless that would leave nothing to see."""
    if image.mode.startswith("I") and image.getextrema()[1] > 255:  # of 16 bits, which would be cut off at 255
        image = image.convert("I").point(lambda value: value * (1 / 257))
    rgb = image.convert("RGB")
    if image.has_transparency_data and (colours := rgb.getcolors(1)):  # drawn by its opacity alone
        ground = _pillow().new("RGBA", image.size, "black" if min(colours[0][1]) > 200 else "white")
        return _pillow().alpha_composite(ground, image.convert("RGBA")).convert("RGB")
    return rgb


def to_file_bytes(image: Any) -> bytes:
    """A PIL image as a file: the one that it was opened from if its pixels are still unread, and otherwise a PNG."""
    from PIL import ImageOps

    if (
        getattr(image, "tile", None)
        and (stream := getattr(image, "fp", None))
        and not (image.tell() or image.decoderconfig)
    ):
        stream.seek(0)
        return bytes(stream.read())
    _in_rgb(ImageOps.exif_transpose(image)).save(saved := io.BytesIO(), "PNG", compress_level=1)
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
        if image.format in ("JPEG", "MPO"):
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
    width, height = decode(data).size
    return width, height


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
            yield image
    except (RecordError, MemoryError):
        raise
    except pillow.DecompressionBombError:
        raise RecordError("image too large", too_large) from None
    except pillow.UnidentifiedImageError:
        message = "is damaged, or is no JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF file. Replace or convert it."
        raise RecordError("unreadable image", message) from None
    except Exception as error:  # Pillow's readers raise many kinds
        cause = " ".join(str(error).split())[:100] or type(error).__name__
        raise RecordError("unreadable image", f"can't be decoded ({cause}). Replace it.") from None

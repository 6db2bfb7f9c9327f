"""The size of a JPEG, in a tenth of the time that Pillow takes to open one. What is unusual is left to Pillow."""

from typing import NamedTuple

import numpy as np

_BASELINE, _END, _SCAN, _METADATA = 0xC0, 0xD9, 0xDA, 0xE1
_WITHIN_A_SCAN = bytes([*range(0xD0, 0xD8), 0xFF])  # restart marks, and filling
_TABLES = (0xC4, 0xDB, 0xDD, 0xEE)  # Huffman, quantization, restart interval, Adobe's colour space
_PASSED_OVER = (0xE0, 0xFE)  # JFIF, a comment
_LONGEST_SIDE = 65_500  # libjpeg's


class JpegHeader(NamedTuple):
    width: int
    height: int
    tables: bytes
    """All else that the decoder takes from the header. Most encoders write the same in every file."""
    has_metadata: bool
    """Such as EXIF, which may turn the image."""


def whole_jpeg(data: bytes) -> JpegHeader | None:
    """The header of a baseline JPEG that has one scan and then ends. Only a marker stops a decoder that has begun."""
    if not data.startswith(b"\xff\xd8"):
        return None
    place, tables, width, height, has_metadata, kind = 2, list[bytes](), 0, 0, False, 0
    while kind != _SCAN:
        if len(head := data[place : place + 9]) < 9 or head[0] != 0xFF:
            return None
        kind, end = head[1], place + 2 + (head[2] << 8 | head[3])
        if kind == _BASELINE:
            height, width = head[5] << 8 | head[6], head[7] << 8 | head[8]
            tables += head[:5], data[place + 9 : end]
        elif kind in _TABLES or kind == _SCAN:
            tables.append(data[place:end])
        elif kind in _PASSED_OVER or _METADATA <= kind <= 0xEF:
            has_metadata |= kind not in _PASSED_OVER or end - place < 4 or (kind == 0xE0 and end - place != 18)
        else:
            return None
        place = end
    if not (_next_marker(data, place) == _END and 0 < min(width, height) <= max(width, height) <= _LONGEST_SIDE):
        return None
    return JpegHeader(width, height, b"".join(tables), has_metadata)


def _next_marker(data: bytes, start: int) -> int | None:
    """The kind of the marker that ends the scan. In compressed pixels, a byte 0xFF is followed by a zero."""
    scan = np.frombuffer(data, np.uint8)[start:]
    is_marker = scan[:-1] == 0xFF
    is_marker &= scan[1:] != 0
    first = is_marker.argmax() if len(is_marker) else 0  # most files have one, at their end, and this is quick
    kinds = scan[1 + first :][is_marker[first:]].tobytes().lstrip(_WITHIN_A_SCAN)
    return kinds[0] if kinds else None

"""Text in any encoding, as UTF-8 with no byte-order mark."""

import codecs
import json
import re
from collections.abc import Iterator

from varprep.errors import RecordError, VarprepError

_REMEDY = "Name the file's encoding with --encoding, such as cp1252 or gb18030."


def with_lf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data


def encoding_of(head: bytes, named: str | None) -> str:
    """The encoding of a file that starts with `head`. A byte-order mark outranks `named`."""
    if (marked := json.detect_encoding(head)) in ("utf-8-sig", "utf-16", "utf-32"):
        return marked
    # Without a mark, that call and charset-normalizer both take some UTF-8 that holds a NUL for UTF-16. In real UTF-16,
    # spaces, digits and Latin letters put a zero in every other place.
    even, odd = head[:4096:2].count(0), head[1:4096:2].count(0)
    order = "be" if even > odd else "le"
    if named:
        return f"{named}-{order}" if named in ("utf-16", "utf-32") else named.removesuffix("-sig")
    many = max(even, odd) > max(2, 8 * min(even, odd), len(head[:4096]) // 32)
    is_text = many and not re.search("[\0-\x08\x0e-\x1a\ufffd]", head[:4096].decode(f"utf-16-{order}", "replace")[:-1])
    return f"utf-16-{order}" if is_text else "utf-8"


def to_utf8(chunks: Iterator[bytes], encoding: str, name: str) -> Iterator[bytes]:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    try:
        for chunk in chunks:
            data = decoder.decode(chunk).encode(errors="surrogatepass")
            line += data.count(b"\n")
            yield data
        yield decoder.decode(b"", final=True).encode()
    except UnicodeDecodeError as error:
        line += error.object[: error.start].decode(encoding, "replace").count("\n")
        raise VarprepError(f"{name} line {line}: this is not {encoding} text. {_REMEDY}") from None


def is_utf8(data: bytes) -> bool:
    """Whether `data` is UTF-8, but for a character that its end may cut."""
    try:
        codecs.utf_8_decode(data, "strict", False)
    except UnicodeDecodeError:
        return False
    return True


def is_binary(head: bytes) -> bool:
    return b"\0" in head and encoding_of(head, None) == "utf-8" and (not is_utf8(head) or b"\0" * 3 in head[:64])


def require_utf8(head: bytes, name: str) -> None:
    """Refuse a file in another encoding. A stray line among UTF-8 ones is left to be a bad record."""
    if is_utf8(head):
        return
    lines = head.split(b"\n")
    beyond_ascii = [(number, line) for number, line in enumerate(lines, 1) if not line.isascii()]
    wrong = [number for number, line in beyond_ascii if not is_utf8(line + b"\n" * (number < len(lines)))]
    if 2 * len(wrong) > max(4, len(beyond_ascii)) or 2 * len(wrong) > sum(map(bool, lines)):
        raise VarprepError(f"{name} line {wrong[0]}: the file is not UTF-8. {_REMEDY}")


def undecodable(error: UnicodeDecodeError) -> RecordError:
    return RecordError("not UTF-8", f"byte 0x{error.object[error.start]:02x} is not UTF-8. {_REMEDY}")

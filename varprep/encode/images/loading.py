"""From the way a record gives an image to its checked bytes: a path, a `data:` URL, base64, or the bytes themselves."""

import binascii
import os
import re
import stat
import urllib.parse
from typing import Any, NamedTuple

from varprep.base import files, words
from varprep.base.image_bytes import upright_size
from varprep.errors import RecordError
from varprep.model.images import ImageWriter, image_id, read_start

MOST_BYTES = 200_000_000
_BASE64 = re.compile(r"[A-Za-z0-9+/\s]{64,}=*\s*")
_SIGNATURES_IN_BASE64 = ("/9j/", "iVBORw0KGgo", "R0lGOD", "UklGR", "Qk", "SUkq", "TU0A", "AAAA")


class LoadedImage(NamedTuple):
    id: int
    size: tuple[int, int]
    label: str
    """What messages call it."""


def file_stamp(path: str) -> Any:
    """A JSON value that changes when an image's file does. None if it is not there."""
    try:
        return files.digest(path) if files.is_url(path) else _stamp_of(os.stat(path))
    except (OSError, ValueError):
        return None


def _stamp_of(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class ImageLoader:
    """Loads the images of one block. Each distinct one is given to `writer`, and none stays in memory."""

    def __init__(self, root: str, writer: ImageWriter | None = None) -> None:
        self.root, self._writer = root, writer
        self._is_remote = files.is_url(root)
        self._sizes: dict[int, tuple[int, int]] = {}
        self._by_path: dict[str, LoadedImage] = {}
        self.stamps: dict[str, Any] = {}
        """The `file_stamp` of every path that a record has named, as it was before the file was read."""

    @property
    def sizes(self) -> set[tuple[int, int]]:
        return set(self._sizes.values())

    @property
    def has_loaded(self) -> bool:
        return bool(self._sizes)

    def load(self, given: str | bytes, number: int) -> LoadedImage:
        """`number` counts the record's images from 1. Raises RecordError."""
        if isinstance(given, str) and given in self._by_path:
            return self._by_path[given]
        label = f"image {number}"
        try:
            if (data := _held_in(given)) is not None:
                return self._measure(data, "", label, None)
            assert isinstance(given, str)
            label = f"the image {_public_path(given)!r}"
            path = self._path_of(given)
            name, local = given.replace("\\", "/").rpartition("/")[2], None if self._is_remote else path
            loaded = self._measure(self._read(path, is_absolute=given.startswith("/")), name, label, local)
        except RecordError as error:
            raise RecordError(error.reason, f"{label} {error.message}") from None
        return self._by_path.setdefault(given, loaded)

    def _measure(self, data: bytes, name: str, label: str, path: str | None) -> LoadedImage:
        if (image := image_id(data)) not in self._sizes:
            self._sizes[image] = upright_size(data)
            if self._writer:
                self._writer.add_one(image, data, self._sizes[image], name, path)
        return LoadedImage(image, self._sizes[image], label)

    def _read(self, path: str, *, is_absolute: bool) -> bytes:
        self.stamps[path] = file_stamp(path) if self._is_remote else None
        try:
            data = files.read(path, 0, MOST_BYTES + 1) if self._is_remote else self._read_local(path)
            if len(data) > MOST_BYTES:
                raise RecordError("image too large", f"takes more than {words.size(MOST_BYTES)}. Scale it down.")
            return data
        except (FileNotFoundError, NotADirectoryError, ValueError):
            remedy = "Fix the path" if is_absolute else "Pass --image-root with the folder where the path starts"
            raise RecordError("missing image", f"was not found. {remedy}.") from None
        except OSError as error:
            raise RecordError("missing image", f"can't be read ({error.strerror}). Fix the file or the path.") from None

    def _read_local(self, path: str) -> bytes:
        self.stamps[path] = _stamp_of(status := os.stat(path))
        if not stat.S_ISREG(status.st_mode):
            raise RecordError("missing image", "is no file. Fix the path.")
        return read_start(path, min(status.st_size, MOST_BYTES + 1))

    def _path_of(self, given: str) -> str:
        if given.startswith("file://"):
            given = urllib.parse.unquote(given.removeprefix("file://"))
        if not self._is_remote and not files.is_url(given):
            path = os.path.join(self.root, os.path.expanduser(given))
            return path.replace("\\", "/") if "\\" in path and not os.path.lexists(path) else path
        # Records that lie in an object store may name images in the same bucket, and nothing else.
        bucket = "/".join(self.root.split("/")[:3]) + "/"
        if self._is_remote and "::" not in given and (path := files.resolve(self.root, given)).startswith(bucket):
            return path
        raise RecordError(
            "image elsewhere",
            "is an address, and varprep fetches none that a record names. Download it, and give its path with --map.",
        )


def _held_in(given: str | bytes) -> bytes | None:
    """The bytes, unless `given` only names them."""
    if isinstance(given, bytes):
        return given
    if given[:5].lower() == "data:":
        head, _, body = given.partition(",")
        if not head.lower().endswith(";base64"):
            return urllib.parse.unquote_to_bytes(body)
    elif given.startswith(_SIGNATURES_IN_BASE64) and _BASE64.fullmatch(given):
        body = given
    else:
        return None
    try:
        return binascii.a2b_base64(urllib.parse.unquote(body).translate({45: "+", 95: "/"}) + "==")
    except ValueError:
        raise RecordError("unreadable image", "is not valid base64. Encode it again.") from None


def _public_path(given: str) -> str:
    """Skipped records are listed in the dataset, which keeps no absolute path."""
    return (
        os.path.basename(given)
        if given.startswith(("/", "file://"))
        else files.redact(given)
        if "://" in given
        else given
    )[-120:]

"""Files by path or by URL. Only a URL imports fsspec."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from typing import IO, Any

from varprep import digests
from varprep.errors import UsageError, VarprepError

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def redact(text: str) -> str:
    """`text` without the user, password and query of any URL in it: that is where credentials travel."""
    text = re.sub(r"(://)[^\s/@:]*:[^\s@]*@", r"\1", text)
    text = re.sub(r"(://)[^\s/@]*@", r"\1", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*=[^\s'\"]*", r"\1", text)


def join(folder: str, *names: str) -> str:
    return "/".join([folder.rstrip("/"), *names]) if is_url(folder) else os.path.join(folder, *names)


def filesystem(url: str) -> tuple[Any, str]:
    """The fsspec file system of `url`, and the path within it. Listings are never served from a cache."""
    import fsspec

    scheme = url.partition("://")[0]
    try:
        system, path = fsspec.core.url_to_fs(url)
    except ImportError as error:
        remedy = f"Install varprep with its [{_EXTRAS[scheme]}] extra." if scheme in _EXTRAS else str(error)
        raise VarprepError(f"{redact(url)}: {scheme}:// needs another package. {remedy}") from error
    except ValueError as error:
        raise UsageError(f"{redact(url)}: unknown kind of URL. Use a path, or s3://, gs:// or hf://.") from error
    system.invalidate_cache()
    return system, path


@contextlib.contextmanager
def reaching(path: str) -> Iterator[None]:
    """Turn whatever a remote store raises into one line. A missing file stays a `FileNotFoundError`."""
    try:
        yield
    except (VarprepError, FileNotFoundError, BrokenPipeError, MemoryError):
        raise
    except Exception as error:
        if not is_url(path):
            raise
        cause = " ".join(str(error).split()) or type(error).__name__
        raise VarprepError(redact(f"{path}: {cause}. Check the address and your access, then run again.")) from error


def open_read(path: str) -> IO[bytes]:
    if not is_url(path):
        return open(path, "rb")
    with reaching(path):
        system, key = filesystem(path)
        stream: IO[bytes] = system.open(key, "rb", block_size=16 << 20)
        return stream


def read(path: str, start: int = 0, stop: int | None = None) -> bytes:
    if is_url(path):
        with reaching(path):
            system, key = filesystem(path)
            return bytes(system.cat_file(key, start=start or None, end=stop))
    with open(path, "rb") as stream:
        stream.seek(start)
        return stream.read(-1 if stop is None else stop - start)


@contextlib.contextmanager
def creating(path: str) -> Iterator[IO[bytes]]:
    """Write a file that appears whole or not at all."""
    if is_url(path):
        with reaching(path):
            system, key = filesystem(path)
            if "file" in system.protocol:  # object stores have no folders to make
                system.makedirs(key.rpartition("/")[0], exist_ok=True)
            upload = system.open(key, "wb", autocommit=False)
            try:
                yield upload
                upload.close()
                upload.commit()
            except BaseException:
                with contextlib.suppress(Exception):
                    upload.discard()
                upload.closed = True  # or closing it, when it is collected, would publish the part that was written
                raise
        return
    folder, name = os.path.split(path)
    os.makedirs(folder or ".", exist_ok=True)
    unfinished = os.path.join(folder, f".{name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with open(unfinished, "wb") as stream:
            yield stream
        os.replace(unfinished, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(unfinished)
        if isinstance(error, OSError) and error.filename in (None, unfinished):
            error.filename = path
        raise


def write(path: str, data: bytes) -> None:
    with creating(path) as stream:
        stream.write(data)


def size(path: str) -> int | None:
    """A file's size in bytes, or None if it is not there."""
    try:
        if not is_url(path):
            return os.path.getsize(path)
        with reaching(path):
            system, key = filesystem(path)
            return int(system.size(key))
    except (FileNotFoundError, NotADirectoryError):
        return None


def listing(folder: str) -> list[str]:
    """Every file below `folder`, hidden ones too, as sorted relative paths with forward slashes."""
    if is_url(folder):
        with reaching(folder):
            system, key = filesystem(folder)
            prefix = key.rstrip("/") + "/"
            return sorted(name[len(prefix) :] for name in system.find(key) if name.startswith(prefix))
    found = (os.path.join(root, name) for root, _, names in os.walk(folder) for name in names)
    return sorted(os.path.relpath(path, folder).replace(os.sep, "/") for path in found)


def remove(path: str) -> None:
    """Delete a file or a folder, if it is there."""
    with contextlib.suppress(FileNotFoundError), reaching(path):
        if is_url(path):
            system, key = filesystem(path)
            system.rm(key, recursive=True)
        elif os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)


def digest(path: str) -> str:
    """A value that changes whenever the file's content does: its hash, or a remote store's own checksum of it."""
    with reaching(path):
        if is_url(path):
            system, key = filesystem(path)
            info = system.info(key)
            tags = [info[name] for name in ("ETag", "md5Hash", "crc32c", "blob_id") if info.get(name)]
            if tags:
                return digests.of_values(info["size"], tags)
        with open_read(path) as stream:
            return digests.of_stream(stream)

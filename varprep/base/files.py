"""Files by path or by URL. Only a URL imports fsspec."""

import contextlib
import glob
import os
import posixpath
import re
import shutil
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import IO, Any

from varprep.base import digests
from varprep.errors import UsageError, VarprepError

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN")
_UNFINISHED = re.compile(r"\..+\.[0-9a-f]{8}\.tmp")
_BLOCK = 16 << 20
_REQUESTS = 16
CONNECTIONS = 64

# A fork that let its parent's file systems be collected would close connections that the parent still uses.
_in_use: dict[int, Any] = {}


def _forget_event_loop() -> None:
    """A fork lacks the thread that runs fsspec's loop. The fsspec that `datasets` 4.0 pins would wait for it."""
    if fsspec_async := sys.modules.get("fsspec.asyn"):
        fsspec_async.loop[0] = fsspec_async.iothread[0] = None


os.register_at_fork(after_in_child=_forget_event_loop)


class StoreError(VarprepError):
    """A request to a remote store failed. What the finished tasks wrote is still good."""


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def redact(text: str) -> str:
    """`text` without the user, password and query of any URL in it: that is where credentials travel."""
    text = re.sub(r"(://)[^\s/@:]*:[^\s@]*@", r"\1", text)
    text = re.sub(r"(://)[^\s/@]*@", r"\1", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*=[^\s'\"]*", r"\1", text)


def without_secrets(text: str, url: str) -> str:
    """A library's message about `url`. It may quote a credential on its own, outside any URL."""
    found = re.search(r"://(?:([^/@:]*:[^@]*|[^/@]*)@)?[^?]*(?:\?(.*=.*))?", url)
    user, query = found.groups("") if found else ("", "")
    secrets = [user, query, *re.split("[:/]", user), *(os.environ.get(name, "") for name in _SECRET_VARIABLES)]
    text = redact(text)
    for secret in map(str.strip, secrets):
        text = text.replace(secret, "***") if len(secret) >= 6 else text
    return text


def join(folder: str, *names: str) -> str:
    return "/".join([folder.rstrip("/"), *names]) if is_url(folder) else os.path.join(folder, *names)


def resolve(folder: str, path: str) -> str:
    """The absolute path or the URL that `path` leads to from `folder`."""
    if is_url(path):
        return path
    if not is_url(folder):
        return os.path.realpath(os.path.join(os.path.realpath(folder), path))
    scheme, _, key = folder.partition("://")
    return f"{scheme}://{posixpath.normpath(posixpath.join(key, path))}"


def filesystem(url: str, *, fresh: bool = True) -> tuple[Any, str]:
    """The fsspec file system of `url`, and the path within it. If `fresh`, it has forgotten what it had looked up."""
    import fsspec

    scheme = url.partition("://")[0]
    if _EXTRAS.get(scheme) == "gcs":  # otherwise gcsfs also speaks gRPC, whose channels don't survive a fork
        os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    settings = {}
    if _EXTRAS.get(scheme) == "s3":  # botocore would keep to ten connections
        configured = fsspec.config.conf.get(scheme, {}).get("config_kwargs", {})
        settings["config_kwargs"] = {"max_pool_connections": CONNECTIONS, **configured}
    try:
        system, path = fsspec.core.url_to_fs(url, **settings)
    except ImportError as error:
        remedy = f"Install varprep with its [{_EXTRAS[scheme]}] extra." if scheme in _EXTRAS else str(error)
        raise VarprepError(f"{redact(url)}: {scheme}:// needs another package. {remedy}") from error
    except ValueError as error:
        raise UsageError(f"{redact(url)}: unknown kind of URL. Use a path, or s3://, gs:// or hf://.") from error
    if system.cachable and system.async_impl:
        _in_use[id(system)] = system
    if fresh:
        system.invalidate_cache()
    return system, path


@contextlib.contextmanager
def remote_errors(path: str) -> Iterator[None]:
    """Turn whatever a remote store raises into one line. A missing file stays a `FileNotFoundError`."""
    try:
        yield
    except (VarprepError, FileNotFoundError, BrokenPipeError, MemoryError):
        raise
    except Exception as error:
        if not is_url(path):
            raise
        said = without_secrets(str(error), path)
        cause = " ".join(said.split()).rstrip(".")[:400] or type(error).__name__
        failure = StoreError(f"{redact(path)}: {cause}. Check the address and your access, then run again.")
        raise failure from (error if said == str(error) else None)


def open_read(path: str) -> IO[bytes]:
    if not is_url(path):
        return open(path, "rb")
    with remote_errors(path):
        system, key = filesystem(path)
        stream: IO[bytes] = system.open(key, "rb", block_size=_BLOCK)
        return stream


def read(path: str, start: int = 0, stop: int | None = None) -> bytes:
    if is_url(path):
        with remote_errors(path):
            # A file has many ranges, and the Hub limits how often one may ask whether its repository exists.
            system, key = filesystem(path, fresh=stop is None)
            return bytes(system.cat_file(key, start=start or None, end=stop))
    with open(path, "rb") as stream:
        stream.seek(start)
        return stream.read(-1 if stop is None else stop - start)


def prefetch(path: str, starts: list[int], sizes: list[int]) -> None:
    """Have the system start reading these ranges of a local file."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as stream:
            for start, size in zip(starts, sizes, strict=True):
                os.posix_fadvise(stream.fileno(), start, size, os.POSIX_FADV_WILLNEED)


@contextlib.contextmanager
def atomic_writer(path: str) -> Iterator[IO[bytes]]:
    """Write a file that appears whole or not at all."""
    if is_url(path):
        with remote_errors(path), _upload_stream(path) as upload:
            yield upload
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


@contextlib.contextmanager
def _upload_stream(url: str) -> Iterator[IO[bytes]]:
    system, key = _writable(url)
    # These stores show an object only once it is closed, and then take a small one in a single request.
    is_atomic = url.partition("://")[0] in _EXTRAS
    upload = system.open(key, "wb", block_size=_BLOCK, autocommit=is_atomic)
    try:
        yield upload
        upload.close()
        if not is_atomic:
            upload.commit()
    except BaseException:
        with contextlib.suppress(Exception):
            upload.discard()
        with contextlib.suppress(AttributeError):
            upload.closed = True  # or closing it, when it is collected, would publish the part that was written
        raise


def _writable(url: str) -> tuple[Any, str]:
    system, key = filesystem(url)
    if not system.async_impl:  # those are the object stores, which have no folders and would make a bucket
        system.makedirs(key.rpartition("/")[0], exist_ok=True)
    return system, key


def copy(source: str, target: str) -> None:
    """Copy an object within one remote store, which does the work itself."""
    with remote_errors(target):
        system, key = _writable(target)
        system.cp_file(filesystem(source)[1], key)


def sweep(folder: str, *, older_than: float = 0) -> None:
    """Delete what writers left below `folder` when they were killed: temporary files, or S3's unfinished uploads.

    Where others may be writing right now, spare what is younger than `older_than` seconds.
    """
    latest = time.time() - older_than
    if folder.startswith(("s3://", "s3a://")):
        with contextlib.suppress(Exception):  # listing uploads takes a permission that few policies give
            system, key = filesystem(folder)
            bucket, _, prefix = (key.rstrip("/") + "/").partition("/")
            for upload in system.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix).get("Uploads", []):
                if not older_than or upload["Initiated"].timestamp() < latest:
                    system.abort_mpu(bucket, upload["Key"], upload["UploadId"])
    for root, _, names in () if is_url(folder) else os.walk(folder):
        for path in (os.path.join(root, name) for name in names if _UNFINISHED.fullmatch(name)):
            with contextlib.suppress(OSError):
                if not older_than or os.path.getmtime(path) < latest:
                    os.unlink(path)


def write(path: str, data: bytes) -> None:
    with atomic_writer(path) as stream:
        stream.write(data)


def uncache(path: str) -> None:
    """Have the system start writing a file to its disk, and forget the part that is already there."""
    if is_url(path) or not hasattr(os, "posix_fadvise"):
        return
    with contextlib.suppress(OSError), open(path, "rb") as stream:
        os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def size(path: str) -> int | None:
    """A file's size in bytes, or None if it is not there."""
    try:
        if not is_url(path):
            return os.path.getsize(path)
        with remote_errors(path):
            system, key = filesystem(path)
            return int(system.size(key))
    except (FileNotFoundError, NotADirectoryError):
        return None


def list_files(folder: str) -> list[str]:
    """Every file below `folder`, hidden ones too, as sorted relative paths with forward slashes."""
    if is_url(folder):
        with remote_errors(folder):
            system, key = filesystem(folder)
            prefix = key.rstrip("/") + "/"
            return sorted(name[len(prefix) :] for name in system.find(key) if name.startswith(prefix))
    found = (os.path.join(root, name) for root, _, names in os.walk(folder) for name in names)
    return sorted(os.path.relpath(path, folder).replace(os.sep, "/") for path in found)


def glob_files(pattern: str) -> list[str]:
    if not is_url(pattern):
        return glob.glob(pattern)
    with remote_errors(pattern):
        system, key = filesystem(pattern)
        return [system.unstrip_protocol(name) for name in system.glob(key)]


def remove(path: str) -> None:
    """Delete a file or a folder, if it is there."""
    with contextlib.suppress(FileNotFoundError), remote_errors(path):
        if is_url(path):
            system, key = filesystem(path)
            system.rm(key, recursive=True)
        elif os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)


def clear(folder: str) -> None:
    """Delete a scratch folder, and with it the unfinished uploads that no listing shows."""
    if is_url(folder):
        sweep(folder)
    remove(folder)


def stamps(paths: Sequence[str | None]) -> list[object]:
    """For each file on disk or in an object store, a value that changes when it is written. For others, None."""
    from concurrent.futures import ThreadPoolExecutor

    def stamp(path: str | None) -> object:
        if not path or is_url(path):
            return None
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns

    objects = [path for path in paths if path and path.partition("://")[0] in _EXTRAS and is_url(path)]
    with ThreadPoolExecutor(_REQUESTS) as pool:
        tags = dict(zip(objects, pool.map(digest, objects), strict=True))
    return [tags.get(path or "") or stamp(path) for path in paths]


def digest(path: str) -> str:
    """A value that changes whenever the file's content does: its hash, or a remote store's own checksum of it."""
    with remote_errors(path):
        if is_url(path):
            system, key = filesystem(path)
            info = system.info(key)
            tags = [info[name] for name in ("ETag", "md5Hash", "crc32c", "blob_id") if info.get(name)]
            if tags:
                return digests.of_values(info["size"], tags)
        with open_read(path) as stream:
            return digests.of_stream(stream)

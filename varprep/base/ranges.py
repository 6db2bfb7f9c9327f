"""Byte ranges of a remote file. A request that fails or stalls is made again, so that a long run outlives it."""

import contextlib
import functools
import os
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple, TypeVar

from varprep.base import files

_PAUSES = (0.1, 0.5, 2, 5, 10, 20, 30)  # seconds, between tries that bring nothing
_STALL = 10.0  # seconds without an answer, after which a request is given up
_SLOWEST = 50_000  # bytes a second, for clients whose only time limit is on a whole request
_SIGNED_FOR = 600  # seconds
_TAGS = ("ETag", "md5Hash", "crc32c", "blob_id", "xet_hash", "mtime", "Last-Modified")
"""What the stores call a value that changes whenever a file is written."""

_Result = TypeVar("_Result")


class Version(NamedTuple):
    """Tells a file from another that took its place."""

    size: int | None
    tag: str | None


def read(url: str, starts: list[int], stops: list[int]) -> list[bytes]:
    """The bytes of each range. One that reaches past the end of the file gives fewer."""
    answers: dict[int, bytes] = {}

    def missing() -> dict[int, tuple[int, int]]:
        return {index: span for index, span in enumerate(zip(starts, stops, strict=True)) if index not in answers}

    def attempt() -> None:
        if url.startswith("s3://"):
            answers.update(_read_signed(url, missing()))
        pool, (system, key) = _threads(os.getpid()), _client(url)
        requests = {pool.submit(_read_one, system, key, *span): index for index, span in missing().items()}
        try:
            for request in as_completed(requests):
                answers[requests[request]] = request.result()
        finally:
            for request in requests:
                request.cancel()

    _with_retries(url, attempt, answers)
    return [answers[index] for index in range(len(starts))]


def version(url: str) -> Version | None:
    """The file as it is now, or None if it is not there."""

    def attempt() -> Version:
        system, key = files.filesystem(url, fresh=False)
        system.invalidate_cache(key)
        return _version_in(system.info(key, **_time_limit(system)))

    try:
        return _with_retries(url, attempt)
    except FileNotFoundError:
        return None


def versions(urls: Sequence[str]) -> list[Version | None]:
    """The versions of files in one folder. A listing gives a thousand at once, but not everyone may ask for one."""
    listed: dict[str, Version] = {}
    with contextlib.suppress(files.StoreError, FileNotFoundError), files.remote_errors(urls[0]):
        system, folder = files.filesystem(urls[0].rpartition("/")[0])
        for entry in system.ls(folder, detail=True, **_time_limit(system)):
            listed[entry["name"].rpartition("/")[2]] = _version_in(entry)

    def version_of(url: str) -> Version | None:
        found = listed.get(url.rpartition("/")[2])
        return found if found and found.tag else version(url)

    return list(_threads(os.getpid()).map(version_of, urls))


def _version_in(entry: Mapping[str, Any]) -> Version:
    return Version(entry["size"], next((str(entry[name]).strip('"') for name in _TAGS if entry.get(name)), None))


def _with_retries(url: str, attempt: Callable[[], _Result], answers: Sized = ()) -> _Result:
    """Give up only when a whole series of tries has added nothing to `answers`."""
    failures = 0
    while True:
        before = len(answers)
        try:
            with files.remote_errors(url):
                return attempt()
        except files.StoreError:
            failures = 0 if len(answers) > before else failures + 1
            if failures == len(_PAUSES):
                raise
        time.sleep(_PAUSES[failures])


def _client(url: str) -> tuple[Any, str]:
    if url.startswith(("http://", "https://")):
        return _web(os.getpid(), _STALL, encoded=False), url
    return files.filesystem(url, fresh=False)


def _read_one(system: Any, key: str, start: int, stop: int) -> bytes:
    # A client that is not asynchronous reads through a file object, which would fetch megabytes ahead.
    options = _time_limit(system, stop - start) if system.async_impl else {"cache_type": "none"}
    return bytes(system.cat_file(key, start=start, end=stop, **options))[: stop - start]


def _time_limit(system: Any, size: int = 0) -> dict[str, float]:
    """fsspec can stop the requests of asynchronous clients. The others, such as the Hub's, have limits of their own."""
    return {"timeout": 2 * _STALL + size / _SLOWEST} if system.async_impl else {}


def _read_signed(url: str, spans: Mapping[int, tuple[int, int]]) -> dict[int, bytes]:
    """The ranges that S3 gives through one signed URL. Its own client, which follows regions, gets the others.

    botocore takes milliseconds of processor time to build and sign each request, which would hold a reader to a few
    hundred pieces a second. So the file's URL is signed once, and its ranges are plain HTTP requests.
    """
    signed, proxy = _sign_url(url, int(time.time()) // _SIGNED_FOR)
    starts, stops = [start for start, _ in spans.values()], [stop for _, stop in spans.values()]
    web = _web(os.getpid(), _STALL, encoded=True)
    answers = web.cat_ranges([signed] * len(spans), starts, stops, on_error="return", proxy=proxy)
    return {
        index: answer[: stop - start]
        for index, answer, start, stop in zip(spans, answers, starts, stops, strict=True)
        if isinstance(answer, bytes)
    }


@functools.lru_cache(8192)
def _sign_url(url: str, period: int) -> tuple[str, str | None]:
    system, key = files.filesystem(url, fresh=False)
    signed = system.sign(key, expiration=2 * _SIGNED_FOR)
    parts = urllib.parse.urlsplit(signed)
    return signed, None if urllib.request.proxy_bypass(parts.netloc) else urllib.request.getproxies().get(parts.scheme)


@functools.cache
def _web(process: int, stall: float, *, encoded: bool) -> Any:
    """A process's HTTP client. A fork keeps its parent's too: collecting that would close the parent's connections."""
    import aiohttp
    import fsspec

    timeout = aiohttp.ClientTimeout(total=None, sock_connect=stall, sock_read=stall)
    return fsspec.filesystem("http", encoded=encoded, timeout=timeout, raise_for_status=_require_range)


async def _require_range(response: Any) -> None:
    """fsspec raises for a status of 400 or more, and takes any other body for data, such as a redirect's."""
    from_start = response.request_info.headers["Range"].startswith("bytes=0-")
    if response.status < 400 and response.status != 206 and not (response.status == 200 and from_start):
        response.close()
        raise OSError(f"a request for a range of bytes was answered with the status {response.status}")


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """A fork has none of its parent's threads, so each process has a pool of its own."""
    return ThreadPoolExecutor(files.CONNECTIONS)

"""Byte ranges of a remote file, asked for together, and again if a request fails."""

import contextlib
import functools
import os
import time
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from varprep.base import files

_PAUSES = (0.1, 0.5, 2.0)  # seconds, before each further try
_SIGNED_FOR = 600  # seconds
_SMALL = 100_000  # bytes


def read(url: str, starts: list[int], stops: list[int]) -> list[bytes]:
    answers: list[bytes | None] = [None] * len(starts)
    if url.startswith("s3://") and (len(starts) > 1 or stops[0] - starts[0] < _SMALL):
        answers = _read_signed(url, starts, stops)
    with files.reaching(url):
        system, key = files.filesystem(url, fresh=False)

    def fetch(start: int, stop: int) -> bytes:
        for pause in _PAUSES:
            with contextlib.suppress(files.StoreError), files.reaching(url):
                return bytes(system.cat_file(key, start=start, end=stop))
            time.sleep(pause)
        with files.reaching(url):
            return bytes(system.cat_file(key, start=start, end=stop))

    pool = _threads(os.getpid())
    again = {i: pool.submit(fetch, starts[i], stops[i]) for i, answer in enumerate(answers) if answer is None}
    try:
        return [again[index].result() if answer is None else answer for index, answer in enumerate(answers)]
    finally:
        for request in again.values():
            request.cancel()


def _read_signed(url: str, starts: list[int], stops: list[int]) -> list[bytes | None]:
    """Read ranges from S3 through one signed URL. A range that fails gives None, and is retried by the caller.

    botocore takes milliseconds of processor time to build and sign each request, which would hold a reader to a few
    hundred pieces a second. So the file's URL is signed once, and its ranges are plain HTTP requests.
    """
    import fsspec

    signed, proxy = _signed(url, int(time.time()) // _SIGNED_FOR)
    web = fsspec.filesystem("http", encoded=True)
    answers = web.cat_ranges([signed] * len(starts), starts, stops, on_error="return", proxy=proxy, timeout=15)
    return [
        answer if isinstance(answer, bytes) and 0 < len(answer) <= stop - start else None
        for answer, start, stop in zip(answers, starts, stops, strict=True)
    ]


@functools.lru_cache(8192)
def _signed(url: str, period: int) -> tuple[str, str | None]:
    with files.reaching(url):
        system, key = files.filesystem(url, fresh=False)
        signed = system.sign(key, expiration=2 * _SIGNED_FOR)
    parts = urllib.parse.urlsplit(signed)
    return signed, None if urllib.request.proxy_bypass(parts.netloc) else urllib.request.getproxies().get(parts.scheme)


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """A fork has none of its parent's threads, so each process has a pool of its own."""
    return ThreadPoolExecutor(files.CONNECTIONS)

"""Content hashes: 128-bit XXH3, as 32 hex digits. They find damage and change, and are no defence against forgery."""

import json
from collections.abc import Iterable
from typing import IO, Any

import xxhash

_JSON = json.JSONEncoder(sort_keys=True, default=str)


def of_bytes(*parts: Any) -> str:
    """The digest of some buffers, end to end."""
    return of_parts(parts)


def of_parts(parts: Iterable[Any]) -> str:
    hasher = xxhash.xxh3_128()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()


def of_values(*values: Any) -> str:
    """The digest of JSON values. The order of a mapping's keys doesn't count."""
    return of_bytes(_JSON.encode(values).encode())


def of_stream(stream: IO[bytes]) -> str:
    hasher = xxhash.xxh3_128()
    while chunk := stream.read(1 << 20):
        hasher.update(chunk)
    return hasher.hexdigest()

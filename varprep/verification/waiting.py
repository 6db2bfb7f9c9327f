"""Workers read shards faster than their findings are taken in. In a large dataset, those wait in scratch files."""

import pickle
from collections.abc import Sequence

from varprep.base import files
from varprep.verification.found import Found, Visits


def write(path: str, found: Sequence[Found], visits: Sequence[Visits]) -> None:
    with files.creating(path) as stream:
        pickle.dump((found, visits), stream, pickle.HIGHEST_PROTOCOL)


def take(path: str) -> tuple[list[Found], list[Visits]]:
    """Read back what `write` stored, and delete the file."""
    with files.open_read(path) as stream:
        found, visits = pickle.load(stream)
    files.remove(path)
    return found, visits

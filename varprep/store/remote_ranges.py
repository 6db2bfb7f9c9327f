"""Many small byte ranges of a remote file, in few and concurrent requests."""

import os
import threading
from collections import OrderedDict

import numpy as np

from varprep.base import files
from varprep.base.arrays import Ints, starts_of, take_spans, total
from varprep.base.ranges import read
from varprep.model.manifest import StoredFile
from varprep.store.listed_files import damage_error

_WIDEST_GAP = 16 << 10  # bytes that are fetched for nothing, rather than make one more request
_PAGE, _MOST_PAGES = 16 << 10, 4096

_pages: OrderedDict[tuple[str, int], bytes] = OrderedDict()
_lock = threading.Lock()
# A fork made while another thread held the lock would wait for it for ever.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def ranges(url: str, lows: Ints, highs: Ints) -> tuple[Ints, Ints]:
    """Bytes that hold these ranges of a file, none of which lies within another, and where each starts in them."""
    from fsspec.utils import merge_offset_ranges

    urls, starts, stops = merge_offset_ranges([url] * len(lows), lows.tolist(), highs.tolist())
    # Gaps below the mean size of a range add less than the bytes that are wanted.
    gap = min(_WIDEST_GAP, int(0.9 * (sum(stops) - sum(starts)) / len(urls)))
    starts, stops = map(np.array, merge_offset_ranges(urls, starts, stops, max_gap=gap)[1:])
    try:
        data = np.frombuffer(b"".join(read(url, starts.tolist(), stops.tolist())), np.uint8)
    except FileNotFoundError:
        raise damage_error(url, "is missing") from None
    if len(data) != total(stops - starts):
        raise damage_error(url, "is cut short")
    holder = np.searchsorted(starts, lows, side="right") - 1
    return data, starts_of(stops - starts)[holder] + lows - starts[holder]


def read_cached(location: str, stored: StoredFile, starts: Ints, size: int) -> Ints:
    """The `size` bytes at each of these places, end to end. The pages around them are kept, up to 64 MiB in all."""
    numbers, page_of = np.unique(starts // _PAGE, return_inverse=True)
    keys = [(stored.checksum, number) for number in numbers.tolist()]
    with _lock:
        found = {key: _pages.pop(key) for key in keys if key in _pages}
        _pages.update(found)
    if missing := [key for key in keys if key not in found]:
        lows = np.array([number for _, number in missing]) * _PAGE
        data, places = ranges(files.join(location, stored.path), lows, np.minimum(lows + _PAGE, stored.size))
        for key, place in zip(missing, places.tolist(), strict=True):
            found[key] = data[place : place + _PAGE].tobytes().ljust(_PAGE)
        with _lock:
            _pages.update(found)
            while len(_pages) > _MOST_PAGES:
                _pages.popitem(last=False)
    pages = np.frombuffer(b"".join(map(found.__getitem__, keys)), np.uint8)
    return take_spans(pages, page_of * _PAGE + starts % _PAGE, np.full(len(starts), size))

"""Many small byte ranges of a remote file, in few and concurrent requests."""

import threading
from collections import OrderedDict

import numpy as np

from varprep.base import files
from varprep.base.arrays import Ints, merge_ranges, starts_of, take_spans, total
from varprep.base.ranges import read
from varprep.data.manifest import StoredFile
from varprep.formats import folder

_FREE_GAP = 2 << 10  # bytes: about what a request's own headers take
_MOST_EXTRA = 0.25  # of the wanted bytes, fetched besides them to save requests
_PAGE, _MOST_PAGES = 16 << 10, 4096

_pages: OrderedDict[tuple[str, int], bytes] = OrderedDict()
_lock = threading.Lock()


def ranges(url: str, lows: Ints, highs: Ints) -> tuple[Ints, Ints]:
    """Bytes that hold these ranges of a file, and where each range starts in them."""
    starts, stops = merge_ranges(lows, highs, _FREE_GAP)
    gaps = np.sort(starts[1:] - stops[:-1])
    if bridged := int(np.searchsorted(np.cumsum(gaps), _MOST_EXTRA * total(stops - starts), side="right")):
        starts, stops = merge_ranges(starts, stops, int(gaps[bridged - 1]) - 1)
    try:
        data = np.frombuffer(b"".join(read(url, starts.tolist(), stops.tolist())), np.uint8)
    except FileNotFoundError:
        raise folder.damaged(url, "is missing") from None
    if len(data) != total(stops - starts):
        raise folder.damaged(url, "is cut short")
    holder = np.searchsorted(starts, lows, side="right") - 1
    return data, starts_of(stops - starts)[holder] + lows - starts[holder]


def cached(location: str, stored: StoredFile, starts: Ints, size: int) -> Ints:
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

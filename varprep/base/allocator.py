"""How the C library's allocator treats freed memory. Only varprep's own processes change that, never a caller's."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LEAST_KEPT, _MOST_KEPT = 64 << 20, 512 << 20  # bytes


def keep_freed_buffers(memory: int = 0) -> None:
    """Every block and shard needs the same large buffers. If glibc gave them back, each page would fault again.

    A process that may use much `memory` keeps more: the buffers for one document of 10 MB take some 200 MB.
    """
    libc, kept = ctypes.CDLL(None), min(max(memory // 8, _LEAST_KEPT), _MOST_KEPT)
    if hasattr(libc, "mallopt"):
        if not libc.mallopt(_M_MMAP_THRESHOLD, kept // 2):
            libc.mallopt(_M_MMAP_THRESHOLD, _LEAST_KEPT // 2)  # the most that an older glibc takes
        libc.mallopt(_M_TRIM_THRESHOLD, kept)

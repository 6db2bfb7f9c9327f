"""What a call allocates. `tracemalloc` sees NumPy's arrays, and no mapped file."""

import tracemalloc


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

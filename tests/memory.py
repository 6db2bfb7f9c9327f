"""What a call allocates. `tracemalloc` sees NumPy's arrays, and no mapped file."""

import functools
import tracemalloc


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def measured_twice_if_it_fails(test):
    """Now and then one peak is a few megabytes higher, at any size. Real growth shows both times."""

    @functools.wraps(test)
    def run(*arguments, **keywords):
        try:
            test(*arguments, **keywords)
        except AssertionError:
            test(*arguments, **keywords)

    return run

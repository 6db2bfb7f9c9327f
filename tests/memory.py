"""What a call allocates. `tracemalloc` sees NumPy's arrays, and no mapped file."""

import functools
import sys
import tracemalloc


@functools.cache
def _enlarge_interned_strings():
    """Short-lived names use up Python's table of interned strings, and each new table takes megabytes.

    With this many held, the table has room for several hundred thousand more before it is made anew.
    """
    return [sys.intern(f"spare{number}") for number in range(700_000)]


def peak_bytes(call):
    _enlarge_interned_strings()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def measured_twice_if_it_fails(test):
    """Now and then a peak includes a new table of interned strings. Real growth shows both times."""

    @functools.wraps(test)
    def run(*arguments, **keywords):
        try:
            test(*arguments, **keywords)
        except AssertionError:
            test(*arguments, **keywords)

    return run

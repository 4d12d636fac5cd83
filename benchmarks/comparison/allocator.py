"""The malloc settings that make Triton fastest on large messages: freed pages are kept, never refaulted."""

import ctypes

# The variable, mallopt's number for it, and the value. A trim threshold of -1 is the largest size_t.
_SETTINGS = (("MALLOC_ARENA_MAX", -8, 1), ("MALLOC_MMAP_MAX_", -4, 0), ("MALLOC_TRIM_THRESHOLD_", -1, -1))

ENVIRONMENT = {name: str(16 << 30 if value < 0 else value) for name, _, value in _SETTINGS}


def tune_this_process() -> None:
    for _, number, value in _SETTINGS:
        ctypes.CDLL(None).mallopt(number, value)

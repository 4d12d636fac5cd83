"""Tunes glibc's malloc for a process whose messages are megabytes long."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8


def keep_freed_pages() -> None:
    """By default each large message gets fresh pages, and faulting them in costs more than the copy."""
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc allows
    mallopt(_M_TRIM_THRESHOLD, 256 << 20)
    mallopt(_M_TOP_PAD, 64 << 20)  # or a thread's arena unmaps each of its heaps as it empties
    mallopt(_M_ARENA_MAX, 4)  # each arena keeps its own free pages


def return_free_pages() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)

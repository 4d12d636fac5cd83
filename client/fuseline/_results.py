"""Memory for results. The first touch of fresh pages costs more than the copy that fills them."""

import contextlib
import threading
import time
import weakref
from collections import deque
from typing import Any

import numpy as np

from fuseline._codec import Array

SMALLEST_POOLED = 1 << 20
"""In elements."""
_LARGEST_POOLED = 512 << 20
_MOST_BUFFERS = 4
_IDLE_SECONDS = 5.0


class ResultPool:
    """Hands out arrays whose memory comes back here when the last view of them dies.

    That can happen inside the garbage collector on any thread, so there is no lock: only deque's
    atomic operations are used.
    """

    def __init__(self) -> None:
        self._free: deque[tuple[float, Array]] = deque(maxlen=_MOST_BUFFERS)
        self._trimming, self._closed = False, threading.Event()

    def take(self, shape: tuple[int, int], dtype: np.dtype[Any]) -> Array:
        size = shape[0] * shape[1] * dtype.itemsize
        if size > _LARGEST_POOLED:
            return np.empty(shape, dtype)
        buffer = self._remove(size)
        if buffer is None:
            buffer = np.empty(size, np.uint8)
        # NumPy makes every view refer to the first array over a foreign buffer, which is this one.
        root = np.frombuffer(buffer.data, np.uint8)
        weakref.finalize(root, self._give_back, buffer).atexit = False
        if not self._trimming:
            threading.Thread(target=self._trim, name="fuseline-trim", daemon=True).start()
            self._trimming = True
        return root.view(dtype).reshape(shape)

    def close(self) -> None:
        self._free = deque(maxlen=0)
        self._closed.set()

    def _trim(self) -> None:
        """Free what has lain unused for some seconds."""
        while not self._closed.wait(_IDLE_SECONDS):
            self._remove(size=0)

    def _give_back(self, buffer: Array) -> None:
        self._free.append((time.monotonic(), buffer))

    def _remove(self, size: int) -> Array | None:
        """Drop the stale buffers, and take out one of `size` bytes if there is one."""
        found = None
        with contextlib.suppress(IndexError):
            for _ in range(len(self._free)):
                since, buffer = entry = self._free.popleft()
                if buffer.size == size and found is None:
                    found = buffer
                elif time.monotonic() - since < _IDLE_SECONDS:
                    self._free.append(entry)
        return found

"""Pooled host and device buffers: touching or pinning fresh pages costs more than the copy they serve."""

import mmap
import threading
import weakref
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

import numpy as np
import torch

from fuseline_server.engine.device import Device

_SMALLEST = 64 << 10
_IDLE_HOST_BYTES = 256 << 20
_IDLE_DEVICE_BYTES = 1 << 30
_CACHED_MATRICES = 256


class HostBuffer:
    """Pinned memory between a caller's bytes and the device."""

    def __init__(self, device: Device, size: int) -> None:
        try:
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(error.strerror) from error
        self.size = size
        self.array = np.frombuffer(pages, np.uint8)
        self.view = memoryview(pages)
        self.address = self.array.ctypes.data
        device.pin(self.array)
        # Unmapped while still pinned, its addresses would lead the device to the old pages.
        self._unpin = weakref.finalize(self, device.unpin, self.array)
        self._unpin.atexit = False

    def close(self) -> None:
        self._unpin()


class DeviceBuffer:
    def __init__(self, device: Device, size: int) -> None:
        self.size = size
        self._bytes = device.allocate(size)
        self.address = self._bytes.data_ptr()
        self._matrices: dict[tuple[int, int, torch.dtype], torch.Tensor] = {}

    def matrix(self, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
        """The start of the buffer as a matrix. Views are kept, since making one takes three torch calls."""
        key = (rows, columns, dtype)
        matrix = self._matrices.get(key)
        if matrix is None:
            if len(self._matrices) >= _CACHED_MATRICES:
                self._matrices.clear()
            matrix = self._bytes[: rows * columns * dtype.itemsize].view(dtype).view(rows, columns)
            self._matrices[key] = matrix
        return matrix

    def close(self) -> None:
        self._matrices.clear()


class _Buffer(Protocol):
    size: int

    def close(self) -> None: ...


B = TypeVar("B", bound=_Buffer)


class Pool(Generic[B]):
    """Buffers in powers of two. Any thread may give one back; `give` never calls the device."""

    def __init__(self, create: Callable[[int], B], idle_limit: int) -> None:
        self._create = create
        self._idle_limit = idle_limit
        self._idle: dict[int, list[B]] = {}
        self._idle_bytes = 0
        self._lock = threading.Lock()

    def take(self, size: int) -> B:
        size = max(_SMALLEST, 1 << (size - 1).bit_length())
        with self._lock:
            idle = self._idle.get(size)
            if idle:
                self._idle_bytes -= size
                return idle.pop()
        self.shrink()
        return self._create(size)

    def give(self, buffer: B) -> None:
        with self._lock:
            self._idle.setdefault(buffer.size, []).append(buffer)
            self._idle_bytes += buffer.size

    def shrink(self, limit: int | None = None) -> None:
        """Free idle buffers, largest first, down to `limit` bytes."""
        limit = self._idle_limit if limit is None else limit
        surplus = []
        with self._lock:
            for size in sorted(self._idle, reverse=True):
                while self._idle_bytes > limit and self._idle[size]:
                    surplus.append(self._idle[size].pop())
                    self._idle_bytes -= size
        for buffer in surplus:
            buffer.close()


class Buffers:
    def __init__(self, device: Device) -> None:
        self.host = Pool(lambda size: HostBuffer(device, size), _IDLE_HOST_BYTES)
        self.device = Pool(lambda size: DeviceBuffer(device, size), _IDLE_DEVICE_BYTES)

"""What the engine needs of a device, and the CPU's way of giving it.

The runner drives both devices through the same steps. On the CPU each step is done when it returns.
"""

import ctypes
import os
import platform
import re
import time
from typing import Protocol, Self

import torch

from fuseline_server.engine.requests import Array

_OUT_OF_MEMORY = re.compile("can't allocate memory|out of memory")


class Event(Protocol):
    """A point in a stream's work."""

    def reached(self) -> bool: ...

    def wait(self) -> None: ...

    def seconds_since(self, earlier: Self) -> float: ...


class Stream(Protocol):
    """Work that the device does in order, while the host goes on."""

    def copy(self, target: int, source: int, size: int) -> None:
        """Copy between addresses, in this stream's direction."""

    def mark(self) -> Event: ...

    def follow(self, event: Event) -> None:
        """Hold this stream's later work until the event."""


class Device(Protocol):
    torch_device: torch.device
    name: str
    kernel_path: str
    total_memory: int
    slice_products: int
    """About how many multiplications a batch may hold before other layers have waited too long."""
    express_weights: int
    """The most weights whose product with a few rows is so quick that the event loop may see to it."""

    @property
    def upload(self) -> Stream: ...

    @property
    def compute(self) -> Stream: ...

    @property
    def download(self) -> Stream: ...

    def bind_runner(self) -> None:
        """Send this thread's torch work to `compute`."""

    def bind_express(self) -> tuple[Stream, Stream]:
        """Send this thread's torch work to a stream of its own. Returns it as it copies up, and down."""

    def bind_loader(self) -> None:
        """Send this thread's torch work to a stream of its own, so that it does not hold up calls."""

    def allocate(self, size: int) -> torch.Tensor:
        """Bytes that any of the streams may use at once."""

    def borrow(self, size: int) -> torch.Tensor | None:
        """Bytes that are not host memory, if the device can easily spare them for a while."""

    def pin(self, region: Array) -> None:
        """Let the device reach host bytes that nobody uses yet. Raises MemoryError."""

    def unpin(self, region: Array) -> None: ...

    def synchronize(self) -> None:
        """Wait for the three streams. Raises if the device can no longer be used."""

    def trim(self) -> None:
        """Give cached device memory back to the system."""


class CpuEvent:
    def __init__(self) -> None:
        self._time = time.perf_counter()

    def reached(self) -> bool:
        return True

    def wait(self) -> None:
        pass

    def seconds_since(self, earlier: Self) -> float:
        return self._time - earlier._time


class CpuStream:
    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def mark(self) -> Event:
        return CpuEvent()

    def follow(self, event: Event) -> None:
        pass


class CpuDevice:
    def __init__(self) -> None:
        self.torch_device = torch.device("cpu")
        self.name = f"{platform.machine()} CPU"
        self.kernel_path = "cpu"
        self.total_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self.slice_products = 1 << 32
        self.express_weights = 1 << 18
        self.upload = self.compute = self.download = CpuStream()

    def bind_runner(self) -> None:
        pass

    def bind_express(self) -> tuple[Stream, Stream]:
        return self.upload, self.download

    def bind_loader(self) -> None:
        pass

    def allocate(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8)

    def borrow(self, size: int) -> torch.Tensor | None:
        return None

    def pin(self, region: Array) -> None:
        pass

    def unpin(self, region: Array) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def trim(self) -> None:
        pass


def is_out_of_memory(error: BaseException) -> bool:
    # torch's CPU allocator raises a plain RuntimeError, and so does a launch with no room to load its kernel.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None
    )

"""The GPU as a `Device`: uploads, kernels and downloads on three streams, so that they overlap."""

import mmap
import threading
import weakref
from collections.abc import Callable
from ctypes import byref, c_float, c_void_p
from typing import Any, Self

import torch

from fuseline_kernels import kernel_path
from fuseline_server.engine.device import Event, Stream
from fuseline_server.engine.driver import NOT_READY, Driver, DriverError
from fuseline_server.engine.requests import Array


class CudaEvent:
    """Borrows a driver event for as long as it lives."""

    __slots__ = ("_driver", "_spare", "handle")

    def __init__(self, driver: Driver, handle: c_void_p, spare: list[c_void_p]) -> None:
        self._driver = driver
        self._spare = spare
        self.handle = handle

    def __del__(self) -> None:
        self._spare.append(self.handle)

    def reached(self) -> bool:
        return self._driver.query_event(self.handle) != NOT_READY

    def wait(self) -> None:
        self._driver.wait_for_event(self.handle)

    def seconds_since(self, earlier: Self) -> float:
        milliseconds = c_float()
        self._driver.elapsed_ms(byref(milliseconds), earlier.handle, self.handle)
        return milliseconds.value / 1000


class CudaStream:
    def __init__(self, driver: Driver, stream: torch.cuda.Stream, copy: Callable[..., int]) -> None:
        self.torch_stream = stream
        self.handle = c_void_p(stream.cuda_stream)
        self._driver = driver
        self._copy = copy
        self._spare_events: list[c_void_p] = []

    def copy(self, target: int, source: int, size: int) -> None:
        self._copy(target, source, size, self.handle)

    def mark(self) -> Event:
        if self._spare_events:
            handle = self._spare_events.pop()
        else:
            handle = c_void_p()
            self._driver.create_event(byref(handle), 0)
        self._driver.record_event(handle, self.handle)
        return CudaEvent(self._driver, handle, self._spare_events)

    def follow(self, event: Any) -> None:
        self._driver.follow_event(self.handle, event.handle, 0)


class CudaDevice:
    def __init__(self, device: torch.device) -> None:
        torch.cuda.set_device(device)
        properties = torch.cuda.get_device_properties(device)
        self.torch_device = device
        self.name: str = properties.name
        self.kernel_path: str = kernel_path(device)
        self.total_memory: int = properties.total_memory
        self.slice_products = 1 << 39
        self.express_weights = 1 << 28

        driver = self._driver = Driver(device.index)
        self.upload = CudaStream(driver, self._new_stream(), driver.copy_to_device)
        self.download = CudaStream(driver, self._new_stream(), driver.copy_to_host)
        # Calls outrank the kernels that prepare a layer, and small calls outrank large ones.
        self.compute = CudaStream(driver, self._new_stream(priority=-1), driver.copy_to_device)
        self._loader_stream = self._new_stream()
        self._lending = threading.Lock()
        self._loan: Callable[[], torch.Tensor | None] = lambda: None

    def bind_runner(self) -> None:
        self._bind(self.compute.torch_stream)

    def bind_express(self) -> tuple[Stream, Stream]:
        stream, driver = self._new_stream(priority=-2), self._driver
        self._bind(stream)
        return CudaStream(driver, stream, driver.copy_to_device), CudaStream(
            driver, stream, driver.copy_to_host
        )

    def bind_loader(self) -> None:
        self._bind(self._loader_stream)

    def allocate(self, size: int) -> torch.Tensor:
        # torch recycles a block within the stream that freed it, at once. One from the compute stream
        # could be the workspace of a kernel that is still running, and an upload would overwrite it.
        with torch.cuda.stream(self.upload.torch_stream):
            return torch.empty(size, dtype=torch.uint8, device=self.torch_device)

    def borrow(self, size: int) -> torch.Tensor | None:
        # One loan at a time, which leaves room for its layer, for other uploads and for batches.
        with self._lending:
            if self._loan() is not None or size > torch.cuda.mem_get_info(self.torch_device)[0] // 4:
                return None
            try:
                loan = torch.empty(size, dtype=torch.uint8, device=self.torch_device)
            except torch.OutOfMemoryError:
                return None
            self._loan = weakref.ref(loan)
            return loan

    def pin(self, region: Array) -> None:
        # Fresh pages are most of the cost, and the driver would fault them in while other calls to it wait.
        region[:: mmap.PAGESIZE] |= 0
        self._driver.enter()
        try:
            self._driver.register(region.ctypes.data, region.nbytes, 0)
        except DriverError as error:
            self.synchronize()
            raise MemoryError(str(error)) from error

    def unpin(self, region: Array) -> None:
        self._driver.enter()
        self._driver.unregister(region.ctypes.data)

    def synchronize(self) -> None:
        self._driver.enter()
        for stream in (self.upload, self.compute, self.download):
            self._driver.wait_for_stream(stream.handle)

    def trim(self) -> None:
        torch.cuda.empty_cache()

    def _new_stream(self, priority: int = 0) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.torch_device, priority=priority)

    def _bind(self, stream: torch.cuda.Stream) -> None:
        self._driver.enter()
        torch.cuda.set_device(self.torch_device)
        torch.cuda.set_stream(stream)

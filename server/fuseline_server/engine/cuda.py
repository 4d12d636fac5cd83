"""The GPU as a `Device`, through the few driver calls that move a batch.

A torch call costs several times what queueing a copy does, and gives up the GIL. Driver calls that only
queue work are bound so that they keep it; those that wait let it go.
"""

import ctypes
import mmap
import threading
import weakref
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p
from typing import Any

import torch

from fuseline._codec import Array
from fuseline_kernels import kernel_path
from fuseline_kernels.cuda import load_kernels
from fuseline_kernels.plan import Scheme, Shape
from fuseline_server.engine.device import ENDED, Stream

_LIBRARY = "libcuda.so.1"
_OUT_OF_MEMORY, _NOT_READY = 2, 600


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the host's driver runs, or None if there is no driver."""
    try:
        ctypes.CDLL(_LIBRARY).cuDriverGetVersion(byref(version := c_int()))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


class _Driver:
    """Each function raises on failure."""

    def __init__(self, device_index: int) -> None:
        quick, slow = ctypes.PyDLL(_LIBRARY), ctypes.CDLL(_LIBRARY)
        self._error_name = quick.cuGetErrorName
        self.upload = self._bind(quick.cuMemcpyHtoDAsync_v2, c_void_p, c_void_p, c_size_t, c_void_p)
        self.download = self._bind(quick.cuMemcpyDtoHAsync_v2, c_void_p, c_void_p, c_size_t, c_void_p)
        self.create_event = self._bind(quick.cuEventCreate, POINTER(c_void_p), c_uint)
        self.record_event = self._bind(quick.cuEventRecord, c_void_p, c_void_p)
        self.query_event = self._bind(quick.cuEventQuery, c_void_p)
        self.elapsed_ms = self._bind(quick.cuEventElapsedTime, POINTER(c_float), c_void_p, c_void_p)
        self.wait_for_stream = self._bind(slow.cuStreamSynchronize, c_void_p)
        self.register = self._bind(slow.cuMemHostRegister_v2, c_void_p, c_size_t, c_uint)
        self.unregister = self._bind(slow.cuMemHostUnregister, c_void_p)
        self._set_context = self._bind(quick.cuCtxSetCurrent, c_void_p)

        # The primary context is the one that torch and the kernels use.
        device, self._context = c_int(), c_void_p()
        self._bind(slow.cuInit, c_uint)(0)
        self._bind(slow.cuDeviceGet, POINTER(c_int), c_int)(byref(device), device_index)
        self._bind(slow.cuDevicePrimaryCtxRetain, POINTER(c_void_p), c_int)(byref(self._context), device)

    def enter(self) -> None:
        """Make the device's context current on this thread."""
        self._set_context(self._context)

    def _bind(self, function: Any, *parameters: Any) -> Callable[..., int]:
        function.argtypes = parameters

        def call(*arguments: object) -> int:
            code: int = function(*arguments)
            if code and code != _NOT_READY:
                self._error_name(code, byref(name := c_char_p()))
                cause = name.value.decode() if name.value else f"CUDA error {code}"
                kind = MemoryError if code == _OUT_OF_MEMORY else RuntimeError
                raise kind(f"{function.__name__} failed with {cause}")
            return code

        return call


class CudaStream:
    def __init__(self, driver: _Driver, device: torch.device, priority: int) -> None:
        self._driver = driver
        self._stream = torch.cuda.Stream(device, priority=-priority)
        self.handle = c_void_p(self._stream.cuda_stream)
        self._events = [c_void_p() for _ in range(ENDED + 1)]
        driver.enter()
        for event in self._events:
            driver.create_event(byref(event), 0)

    def enter(self) -> None:
        self._driver.enter()
        torch.cuda.set_stream(self._stream)  # which makes its device current too

    def upload(self, target: int, source: int, size: int) -> None:
        self._driver.upload(target, source, size, self.handle)

    def download(self, target: int, source: int, size: int) -> None:
        self._driver.download(target, source, size, self.handle)

    def mark(self, point: int) -> None:
        self._driver.record_event(self._events[point], self.handle)

    def ended(self) -> bool:
        return self._driver.query_event(self._events[ENDED]) != _NOT_READY

    def seconds(self, start: int, stop: int) -> float:
        self._driver.elapsed_ms(byref(milliseconds := c_float()), self._events[start], self._events[stop])
        return milliseconds.value / 1000


class CudaDevice:
    def __init__(self, device: torch.device) -> None:
        torch.cuda.set_device(device)
        properties = torch.cuda.get_device_properties(device)
        self.torch_device = device
        self.name: str = properties.name
        self.kernel_path: str = kernel_path(device)
        self.total_memory: int = properties.total_memory
        self.batch_products = 1 << 39
        self._driver = _Driver(device.index)
        self._streams: list[CudaStream] = []
        self._lending = threading.Lock()
        self._loan: Callable[[], torch.Tensor | None] = lambda: None
        load_kernels(device)
        self.trim()

    def weight_bytes(self, outputs: int, inputs: int, dtype: torch.dtype, fast: bool) -> int:
        return Shape(outputs, inputs, Scheme.of(dtype.itemsize, fast)).packed_bytes

    def new_stream(self, priority: int) -> Stream:
        stream = CudaStream(self._driver, self.torch_device, priority)
        if priority:
            self._streams.append(stream)
        return stream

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
        except RuntimeError as error:
            self.synchronize()
            raise MemoryError(str(error)) from error

    def unpin(self, region: Array) -> None:
        self._driver.enter()
        self._driver.unregister(region.ctypes.data)

    def synchronize(self) -> None:
        self._driver.enter()
        for stream in self._streams:
            self._driver.wait_for_stream(stream.handle)

    def trim(self) -> None:
        torch.cuda.empty_cache()

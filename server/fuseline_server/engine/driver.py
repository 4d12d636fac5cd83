"""The few CUDA driver calls that move a batch.

Every torch call gives up the GIL, and under load getting it back costs far more than queueing a copy
does. Calls that only queue work are therefore bound so that they keep it; calls that wait let it go.
"""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p
from typing import Any

LIBRARY = "libcuda.so.1"
NOT_READY = 600
_OUT_OF_MEMORY = 2


class DriverError(RuntimeError):
    def __init__(self, call: str, code: int, name: str) -> None:
        super().__init__(f"{call} failed with {name}")
        self.code = code


class Driver:
    """Each function raises on failure. Handles and addresses are plain integers."""

    def __init__(self, device_index: int) -> None:
        quick, slow = ctypes.PyDLL(LIBRARY), ctypes.CDLL(LIBRARY)
        self._error_name = quick.cuGetErrorName
        self._error_name.argtypes = (c_int, POINTER(c_char_p))

        self.copy_to_device = self._bind(quick.cuMemcpyHtoDAsync_v2, c_void_p, c_void_p, c_size_t, c_void_p)
        self.copy_to_host = self._bind(quick.cuMemcpyDtoHAsync_v2, c_void_p, c_void_p, c_size_t, c_void_p)
        self.create_event = self._bind(quick.cuEventCreate, POINTER(c_void_p), c_uint)
        self.record_event = self._bind(quick.cuEventRecord, c_void_p, c_void_p)
        self.query_event = self._bind(quick.cuEventQuery, c_void_p)
        self.elapsed_ms = self._bind(quick.cuEventElapsedTime, POINTER(c_float), c_void_p, c_void_p)
        self.follow_event = self._bind(quick.cuStreamWaitEvent, c_void_p, c_void_p, c_uint)
        self.wait_for_event = self._bind(slow.cuEventSynchronize, c_void_p)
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
            if code and code != NOT_READY:
                raise self._error(function.__name__, code)
            return code

        return call

    def _error(self, call: str, code: int) -> Exception:
        if code == _OUT_OF_MEMORY:
            return MemoryError(f"{call} ran out of memory")
        name = c_char_p()
        self._error_name(code, byref(name))
        return DriverError(call, code, name.value.decode() if name.value else f"CUDA error {code}")

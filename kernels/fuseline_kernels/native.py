"""The binding to the compiled library. csrc/api.h declares the same structures."""

import ctypes
import os
from collections.abc import Callable
from ctypes import c_int32, c_int64, c_void_p
from functools import cache
from typing import Literal

import torch

from .build import KernelBuildError, architecture_for, build
from .program import MAX_INSTRUCTIONS
from .weights import DTYPES


class Matrix(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("row_stride", c_int64), ("dtype", c_int32))


class Layer(ctypes.Structure):
    _fields_ = (
        ("weights", c_void_p),
        ("column_scales", c_void_p),
        ("feature_scales", c_void_p),
        ("bias", c_void_p),
        ("vectors", c_void_p),
        ("instructions", c_int32),
        ("out_features", c_int32),
        ("in_features", c_int32),
        ("steps", c_int32),
        ("scheme", c_int32),
        ("program", c_int64 * MAX_INSTRUCTIONS),
    )


class Call(ctypes.Structure):
    _fields_ = (
        ("input", Matrix),
        ("output", Matrix),
        ("split_input", c_void_p),
        ("input_scales", c_void_p),
        ("segment_exponents", c_void_p),
        ("partials", c_void_p),
        ("rows", c_int32),
        ("padded_rows", c_int32),
        ("tile_rows", c_int32),
        ("span_steps", c_int32),
        ("wgmma", c_int32),
    )


class Target(ctypes.Structure):
    _fields_ = (("stream", c_void_p), ("device", c_int32), ("processors", c_int32), ("major", c_int32))


_LAYER, _MATRIX = ctypes.POINTER(Layer), ctypes.POINTER(Matrix)
# Each function takes a Target first, and returns an error message or null.
_SIGNATURES: dict[str, tuple[type, ...]] = {
    "pack": (_LAYER, _MATRIX, c_int32, c_int32, c_void_p),
    "linear": (_LAYER, ctypes.POINTER(Call)),
    "matvec": (_MATRIX, c_void_p, _MATRIX, c_int32, c_int32, c_int32, c_void_p),
    "top_k": (c_void_p, c_int32, c_int32, c_int32, c_int32, c_void_p, c_void_p, c_void_p),
}


def matrix(tensor: torch.Tensor) -> Matrix:
    """A 2-D tensor whose rows are each contiguous."""
    return Matrix(tensor.data_ptr(), tensor.stride(0), DTYPES.index(tensor.dtype))


def with_contiguous_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride(1) == 1 else tensor.contiguous()


class Gpu:
    """One GPU, and the kernels built for it."""

    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        self._index, self._major = index, properties.major
        self.processors: int = properties.multi_processor_count
        self.architecture = architecture_for(properties.major, properties.minor)
        path = build(self.architecture)
        try:
            library = ctypes.PyDLL(str(path))  # a launch only queues: quicker than giving up the GIL
        except OSError as error:
            raise KernelBuildError(f"cannot load the kernels ({error}); delete {path} to rebuild") from error
        self._functions = {name: library[f"fuseline_{name}"] for name in _SIGNATURES}
        for name, function in self._functions.items():
            function.argtypes = (ctypes.POINTER(Target), *_SIGNATURES[name])
            function.restype = ctypes.c_char_p

    def launch(self, name: str, *arguments: object) -> None:
        """Queues a function's kernels on this GPU's current stream."""
        if torch.cuda.current_device() != self._index:
            with torch.cuda.device(self._index):
                return self.launch(name, *arguments)
        self.bind(name, *arguments)()

    def bind(self, name: str, *arguments: object) -> Callable[[], None]:
        """`launch`, on the stream that is current now, for a thread whose current device is this GPU."""
        # The public current_stream() builds a Stream object, which takes as long as the launch.
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        target = Target(stream, self._index, self.processors, self._major)
        function = self._functions[name]

        def launch() -> None:
            if error := function(target, *arguments):
                raise RuntimeError(f"CUDA error in {name}: {error.decode()}")

        return launch


@cache
def gpu(index: int) -> Gpu:
    return Gpu(index)


def resolve_device(device: torch.device | str | int) -> torch.device:
    """The CPU, or a GPU with its index."""
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"the device must be a CUDA GPU or the CPU, got {device}")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def kernel_path(device: torch.device | str) -> Literal["hopper", "portable", "cpu"]:
    """Which kernels a layer made now on `device` runs. It builds and loads them if need be."""
    device = resolve_device(device)
    if device.type == "cpu":
        return "cpu"
    chosen = os.environ.get("FUSELINE_KERNEL_PATH") or "auto"
    if chosen not in ("auto", "portable"):
        raise KernelBuildError(f"FUSELINE_KERNEL_PATH must be 'auto' or 'portable', got {chosen!r}")
    return "hopper" if gpu(device.index).architecture == "sm_90a" and chosen == "auto" else "portable"

"""Where there is no GPU, CPU tensors pass for CUDA ones, and stand_in_driver.cpp shares their "GPU"'s memory.

That runs the client's and the server's whole part, and checks the driver's arguments against cuda.h. It shows
nothing of a real driver, or of the order of work on streams: the same tests must also run on a GPU.
"""

import contextlib
import ctypes
import subprocess
from pathlib import Path
from types import SimpleNamespace

import torch

from fuseline import _cuda
from fuseline_kernels.build import _find_nvcc

REAL = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if REAL else "cpu")


def build_driver(folder):
    source, library = Path(__file__).with_name("stand_in_driver.cpp"), folder / "libcuda.so.1"
    flags = ("--shared", "--compiler-options=-fPIC", "--cudart=none")
    subprocess.run([_find_nvcc(), *flags, source, "-o", library], check=True)
    return library


def as_tensor(memory, device):
    interface = memory.__cuda_array_interface__
    assert (interface["typestr"], interface["data"][1]) == ("|u1", False)
    array = (ctypes.c_ubyte * interface["shape"][0]).from_address(interface["data"][0])
    array.owner = memory
    return torch.frombuffer(array, dtype=torch.uint8)


def pretend(patch, library):
    """`patch` is `setattr`, or pytest's."""
    patch(_cuda, "LIBRARY", str(library))
    patch(torch, "as_tensor", as_tensor)
    patch(torch.Tensor, "is_cuda", True)
    patch(torch.Tensor, "get_device", lambda _: 0)
    patch(torch.cuda, "current_stream", lambda _: SimpleNamespace(synchronize=lambda: None))
    patch(torch.cuda, "stream", lambda _: contextlib.nullcontext())

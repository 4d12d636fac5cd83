"""How CUDA tensors reach a server on the same GPU: each chunk is staged in a block of the server's memory.

The caller's own allocations are never shared, since they hold other tensors too. Each copy runs on the
caller's stream and is waited for, which orders it with both the caller's kernels and the server's.
"""

import copy
import functools
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from fuseline._arrays import write_tensor
from fuseline._cuda import Gpu
from fuseline._transports.regions import Grant, Region, is_lasting
from fuseline._transports.shared_memory import SPANS_BYTES, SharedMemoryTransport
from fuseline._transports.transport import Chunk
from fuseline.errors import FuselineError, ResourceExhaustedError
from fuseline.v1 import fuseline_pb2 as pb

# So that each copy can move whole words of any width.
_ALIGNMENT = 256


class NotSharedError(Exception):
    """The call must go through host memory."""


def find_gpu(tensor: Any, uuid: bytes) -> Gpu | None:
    """The GPU that holds the tensor, if it has this UUID."""
    gpu = _gpu(tensor.get_device()) if uuid else None
    return gpu if gpu and gpu.uuid == uuid else None


def rows_in_block(size: int, input_row_bytes: int, output_row_bytes: int) -> int:
    rows = size // (input_row_bytes + output_row_bytes)
    while rows and _output_at(rows * input_row_bytes) + rows * output_row_bytes > size:
        rows -= 1
    return rows


def _output_at(input_bytes: int) -> int:
    return input_bytes + -input_bytes % _ALIGNMENT


@functools.cache
def _gpu(index: int) -> Gpu | None:
    try:
        return Gpu(index)
    except (OSError, RuntimeError):  # torch calls AMD's GPUs "cuda" too
        return None


class Staging:
    """A chunk's rows and then its outputs, one after another in a block. The two copies may take long.

    Only a chunk that succeeds gives its block back. Any other block is released, and the server frees it once
    it has finished with it.
    """

    def __init__(self, transport: SharedMemoryTransport, gpu: Gpu, rows: Any, outputs: Sequence[Any]) -> None:
        self.transport, self._gpu, self._rows, self._outputs = transport, gpu, rows, outputs
        self._input_bytes, self._output_bytes = rows.nbytes, sum(output.nbytes for output in outputs)
        self._output_at = _output_at(self._input_bytes)

    def ask_for_block(self, then: Grant) -> None:
        self.transport.announce_call()
        self.transport.regions.take_gpu_block(self._output_at + self._output_bytes, self._gpu, then)

    def accept(self, block: Region | FuselineError) -> bool:
        """False if the call should start again, with smaller chunks."""
        if isinstance(block, Region):
            self._block = block
            return True
        if isinstance(block, ResourceExhaustedError):
            return False
        if is_lasting(block):
            warnings.warn(f"CUDA tensors travel through host memory, since {block}", stacklevel=8)
        raise NotSharedError

    def describe(self, chunk: Chunk) -> None:
        header = chunk.header = copy.copy(chunk.header)
        header.input.CopyFrom(pb.Span(region=self._block.number, size=self._input_bytes))
        header.output.CopyFrom(
            pb.Span(region=self._block.number, offset=self._output_at, size=self._output_bytes)
        )
        chunk.source, header.payload_bytes = None, 0
        chunk.header_bytes += SPANS_BYTES

    def copy_in(self) -> None:
        self._copy(self._views(0, [self._rows]), [self._rows])

    def copy_out(self) -> None:
        self._copy(self._outputs, self._views(self._output_at, self._outputs))
        if not self.transport.closed:
            self.transport.regions.give_block(self._block)

    def _views(self, start: int, tensors: Sequence[Any]) -> list[Any]:
        memory = sys.modules["torch"].as_tensor(self._block.memory, device=self._rows.device)
        return [
            memory[start : (start := start + each.nbytes)].view(each.dtype).view(each.shape)
            for each in tensors
        ]

    def _copy(self, targets: Sequence[Any], sources: Sequence[Any]) -> None:
        try:
            for target, source in zip(targets, sources, strict=True):
                write_tensor(target, source)
        finally:  # even after an interrupt, since the block is then unmapped
            sys.modules["torch"].cuda.current_stream(self._rows.device).synchronize()

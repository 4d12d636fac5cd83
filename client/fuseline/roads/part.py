"""A run of a call's rows on its way to the server and back."""

import math
import time
from typing import Any, Protocol

import grpc
import numpy as np

from fuseline import codec
from fuseline.codec import Array
from fuseline.errors import FuselineError, ResourceExhaustedError
from fuseline.operands import Operands
from fuseline.roads.endpoint import time_left
from fuseline.roads.link import Link
from fuseline.roads.plan import SMALL_BYTES
from fuseline.roads.regions import Region, Regions
from fuseline.roads.workers import Workers
from fuseline.v1 import fuseline_pb2 as pb

# A call's id, timeout and spans, and the tags and lengths around it.
HEADER_ROOM = 128


def header_for(operands: Operands, rows: int, versions: tuple[str, ...]) -> pb.Call:
    return pb.Call(
        method=operands.method,
        layers=operands.layers,
        versions=versions,
        dtype=codec.FLOAT_TYPES[operands.dtype],
        rows=rows,
        columns=operands.input.shape[1],
        output_dtype=codec.FLOAT_TYPES[operands.output_dtype],
        k=operands.k,
    )


def set_timeout(header: pb.Call, deadline: float) -> None:
    if deadline != math.inf:
        header.timeout_micros = max(int((deadline - time.monotonic()) * 1e6), 1)


def contiguous(rows: Array, dtype: np.dtype[Any]) -> Array:
    if rows.dtype == dtype and rows.flags.c_contiguous:
        return rows
    try:
        with np.errstate(all="ignore"):
            return np.ascontiguousarray(rows, dtype)
    except MemoryError:
        raise ResourceExhaustedError("this process is out of memory") from None


class Owner(Protocol):
    """The call that a part belongs to."""

    operands: Operands
    deadline: float
    done: bool

    def begin_writing(self) -> bool:
        """Whether the outputs may be written. If so, `part_done` must follow."""

    def part_done(self, part: "Part") -> None: ...

    def part_failed(self, part: "Part", error: FuselineError) -> None: ...


class Part:
    """Rows that travel in the messages' payloads."""

    in_pieces = False
    """Whether to send it so. That is sooner done, but is more work for both ends."""

    def __init__(self, call: Owner, header: pb.Call, source: Array, targets: list[Array]) -> None:
        self.call = call
        self.header = header
        self.source = source
        self.targets = targets
        self.input_bytes = header.payload_bytes = source.size * call.operands.dtype.itemsize
        self.output_bytes = sum([target.nbytes for target in targets])
        self.reply: pb.Reply | None = None
        self.link: Link | None = None
        self.number = 0

    def send(self, link: Link) -> bool:
        self.link = link
        self.number = link.submit(self)
        return self.number != 0

    def cancel(self) -> None:
        if self.link is not None and self.number:
            self.link.notify(pb.StreamRequest(cancel=[self.number]))

    def size(self) -> int:
        return self.header.payload_bytes + self.header.ByteSize() + HEADER_ROOM

    def too_large(self, limit: int) -> FuselineError:
        if len(self.source) > 1:  # planned for a server with other limits
            return FuselineError("the server's message limit has changed", grpc.StatusCode.ABORTED)
        return ResourceExhaustedError(
            f"one row of {self.input_bytes} bytes is over the server's max-message-bytes of {limit}"
        )

    def write(self, number: int, message: pb.StreamRequest, payload: list[memoryview]) -> None:
        call, header = self.call, self.header
        if call.done:
            raise FuselineError("the call was withdrawn before it was sent", grpc.StatusCode.CANCELLED)
        if header.payload_bytes:
            payload.append(codec.bytes_of(contiguous(self.source, call.operands.dtype)))
        if self.in_pieces:
            message.pieced_bytes = header.payload_bytes
        header.id = number
        set_timeout(header, call.deadline)
        message.calls.append(header)

    def answered(self, reply: pb.Reply, payload: memoryview) -> None:
        expected = 0 if self.header.HasField("output") else self.output_bytes
        if len(payload) != expected:
            message = f"expected a reply of {expected} bytes, got {len(payload)}"
            self.failed(FuselineError(message, grpc.StatusCode.INTERNAL))
        elif not self.call.begin_writing():
            self.failed(FuselineError("the call was withdrawn", grpc.StatusCode.CANCELLED))
        else:
            self.reply = reply
            self._store(payload)

    def _store(self, payload: memoryview) -> None:
        if payload:
            for target, received in self._paired(np.frombuffer(payload, np.uint8)):
                np.copyto(target, received)
        self.call.part_done(self)

    def _paired(self, received: Array) -> list[tuple[Array, Array]]:
        """Each target with its share of the received bytes, both as matrices of bytes."""
        pairs, offset = [], 0
        for target in self.targets:
            as_bytes = target.view(np.uint8)
            pairs.append((as_bytes, received[offset : offset + target.nbytes].reshape(as_bytes.shape)))
            offset += target.nbytes
        return pairs

    def failed(self, error: FuselineError) -> None:
        self.call.part_failed(self, error)


class SharedPart(Part):
    """Rows that travel through shared memory: in place if they are there already, else staged in blocks.

    The blocks are given back only when the server has replied, even if the caller left long before.
    """

    first_row = 0
    starved = False
    """Whether it failed for want of a block."""

    def stage(self, link: Link, regions: Regions, workers: Workers) -> None:
        self.link, self._regions, self._workers = link, regions, workers
        self._blocks: list[Region] = []
        self._output: Array | None = None
        source_span = regions.span_of(self.source) if self.source.dtype == self.call.operands.dtype else None
        target_span = regions.span_of(self.targets[0]) if len(self.targets) == 1 else None
        if source_span is not None:
            self.header.input.CopyFrom(source_span)
        if target_span is not None:
            self.header.output.CopyFrom(target_span)
        self._stage_input = source_span is None and self.input_bytes > SMALL_BYTES
        self._stage_output = target_span is None and self.output_bytes > SMALL_BYTES
        if source_span is not None or self._stage_input:
            self.header.payload_bytes = 0
        if self._stage_input or self._stage_output or not self.send(link):
            workers.run(self._fill)

    def _fill(self) -> None:
        try:
            if self._stage_output:
                self._output = self._block(self.header.output, self.output_bytes)
            block = self._block(self.header.input, self.input_bytes) if self._stage_input else None
        except FuselineError as error:
            self.starved = isinstance(error, ResourceExhaustedError)
            self.failed(error.with_traceback(None))
            return
        if block is None:
            self._submit()
        else:
            rows = block.view(self.call.operands.dtype).reshape(self.source.shape)
            self._workers.copy([(rows, self.source)], self._submit, help_out=True)

    def _block(self, span: pb.Span, size: int) -> Array:
        block = self._regions.take_block(size, time_left(self.call.deadline))
        self._blocks.append(block)
        span.region, span.size = block.number, size
        return block.memory[:size]

    def _submit(self) -> None:
        if self.link is None or not self.send(self.link):
            self.failed(FuselineError("the shared-memory connection has closed", grpc.StatusCode.UNAVAILABLE))

    def _store(self, payload: memoryview) -> None:
        if self._output is None:
            self._give_blocks_back()
            super()._store(payload)
        else:
            # A small copy is quicker done here, on the socket's reader, than handed to another thread.
            self._workers.copy(self._paired(self._output), self._stored, help_out=self.output_bytes < 1 << 20)

    def _stored(self) -> None:
        self._give_blocks_back()
        self.call.part_done(self)

    def failed(self, error: FuselineError) -> None:
        self._give_blocks_back()
        super().failed(error)

    def _give_blocks_back(self) -> None:
        self._output = None
        while self._blocks:
            self._regions.give_block(self._blocks.pop())

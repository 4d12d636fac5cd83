"""A payload that comes in several messages, and is put together where the device reads it."""

import time

from fuseline import _framing as framing
from fuseline.v1 import fuseline_pb2 as pb
from fuseline_server.errors import InvalidRequest, LimitExceeded, Overloaded
from fuseline_server.gateway.buffers import Buffer
from fuseline_server.gateway.dispatcher import Span
from fuseline_server.gateway.gateway import Gateway
from fuseline_server.gateway.scope import CallScope

MAX_PIECED_BYTES = 16 << 20


class Pieces:
    """One stream's. It is admitted whole at its first piece; if that fails, its calls get the refusal."""

    def __init__(self, gateway: Gateway, message_bytes: int) -> None:
        self._gateway, self.limit = gateway, min(MAX_PIECED_BYTES, message_bytes)
        self.size = self._filled = self._charge = 0
        self.since = 0.0
        self._buffer: Buffer | None = None
        self._refusal = ""

    async def add(self, message: pb.StreamRequest, piece: memoryview) -> bool:
        """Take the next piece, and say whether the payload is now whole."""
        if not self.size:
            await self._open(message.pieced_bytes)
        start, stop = self._filled, self._filled + len(piece)
        if message.pieced_bytes != self.size or stop > self.size or (message.calls and stop < self.size):
            raise InvalidRequest(
                f"expected pieces of {self.size} bytes in all, with the calls beside the last; "
                f"got {stop} bytes of {message.pieced_bytes} and {len(message.calls)} calls"
            )
        if self._buffer is not None:
            framing.copy(self._buffer.memory[start:stop], piece)
        self._filled = stop
        if stop == self.size:
            self._discharge()  # its calls are charged from here on
        return stop == self.size

    def take(self, scope: CallScope, start: int, stop: int) -> tuple[memoryview | Span, int]:
        """A call's input and its length. Only one that is all of the payload keeps the buffer."""
        if self._buffer is None:
            raise Overloaded(self._refusal)
        if (start, stop) != (0, self.size):
            data = bytes(self._buffer.memory[: self.size][start:stop])
            return memoryview(data), len(data)
        scope.hold(self._buffer)
        return Span(self._buffer, self._buffer.offset), self.size

    def close(self) -> None:
        self._discharge()
        if self._buffer is not None:
            self._buffer.release()
        self._buffer, self.size, self._filled = None, 0, 0

    async def _open(self, size: int) -> None:
        if size > self.limit:
            raise LimitExceeded(f"a payload in pieces holds at most {self.limit} bytes here, got {size}")
        self.size, self.since = size, time.monotonic()
        try:
            self._gateway.ledger.admit(size)
            self._charge = size
            self._buffer = await self._gateway.pool.obtain(size)
        except Overloaded as error:
            self._refusal = str(error)

    def _discharge(self) -> None:
        if self._charge:
            self._gateway.ledger.release(self._charge)
            self._charge = 0

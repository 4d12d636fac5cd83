"""A payload that comes in several messages, so that sending, receiving and staging it overlap."""

import asyncio
import contextlib
import mmap

import numpy as np

from fuseline.v1 import fuseline_pb2 as pb
from fuseline_server.engine.engine import Engine
from fuseline_server.engine.requests import Array
from fuseline_server.errors import InvalidRequest, LimitExceeded, Overloaded

MAX_PIECED_BYTES = 16 << 20
_PINNED_BUFFERS = 2


class PinnedBuffers:
    """A few, shared by all streams, made at first need and kept. Pieces do without when none is free."""

    def __init__(self, engine: Engine) -> None:
        self.free: list[Array] = []
        self._engine = engine
        self._making: list[asyncio.Task[None]] = []

    def take(self) -> Array | None:
        if self.free:
            return self.free.pop()
        if len(self._making) < _PINNED_BUFFERS:
            self._making.append(asyncio.create_task(self._make()))
        return None

    async def _make(self) -> None:
        with contextlib.suppress(Overloaded, OSError):
            memory = np.frombuffer(mmap.mmap(-1, MAX_PIECED_BYTES, flags=mmap.MAP_PRIVATE), np.uint8)
            await self._engine.pin(memory)
            self.free.append(memory)


class Pieces:
    """One payload. Its buffer goes back when its stream, and every call that reads it, have let go."""

    def __init__(self, size: int, limit: int, buffers: PinnedBuffers | None) -> None:
        if buffers is None or size > limit:
            raise LimitExceeded(f"a payload in pieces holds at most {limit} bytes here, got {size}")
        self._buffers, self._pinned = buffers, buffers.take()
        self.pinned = self._pinned is not None
        self.payload = (np.empty(size, np.uint8) if self._pinned is None else self._pinned[:size]).data
        self._filled = 0
        self._holders = 1

    def add(self, message: pb.StreamRequest, piece: memoryview) -> bool:
        """Take the next piece, and say whether the payload is now whole."""
        size, start, stop = len(self.payload), self._filled, self._filled + len(piece)
        if message.pieced_bytes != size or stop > size or (message.calls and stop < size):
            raise InvalidRequest(
                f"expected pieces of {size} bytes in all, with the calls beside the last; "
                f"got {stop} bytes of {message.pieced_bytes} and {len(message.calls)} calls"
            )
        self.payload[start:stop] = piece
        self._filled = stop
        return stop == size

    def hold(self) -> None:
        self._holders += 1

    def let_go(self) -> None:
        self._holders -= 1
        if not self._holders and self._pinned is not None:
            self._buffers.free.append(self._pinned)

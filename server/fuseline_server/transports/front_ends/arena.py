"""Pinned memory through which a front end passes large requests, and from which the GPU can read them.

Each message goes with a token: the write end of an `os.pipe`. Its room is free again once every copy of
the token is closed. The kernel keeps that count, also for a token that was sent and never read.
"""

import asyncio
import contextlib
import mmap
import os
import struct
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from fuseline_server.transports.front_ends.pipe import LARGE_BYTES, Frame, Pipe

ARENA_BYTES = 64 << 20

_SPAN = struct.Struct("<II")
_COPIERS = 2
# An RPC that holds this much gets no more. Its messages then fill its pipe, which holds its sender back.
_SHARE_BYTES = ARENA_BYTES // 4


class _Room(NamedTuple):
    size: int
    pipe: Pipe


class Arena:
    """The engine's side. A front end that is given `descriptor` makes its `ArenaWriter` from it."""

    def __init__(self) -> None:
        self.descriptor = os.memfd_create("fuseline-front-end")
        os.ftruncate(self.descriptor, ARENA_BYTES)
        self._pages = mmap.mmap(self.descriptor, ARENA_BYTES)
        self.memory = np.frombuffer(self._pages, np.uint8)

    def message(self, span: bytes, token: int) -> memoryview:
        """The message that a PLACED frame points to. It keeps its room while any view of it lives."""
        offset, size = _SPAN.unpack(span)
        # Not a slice of `memory`: NumPy would let views of a slice refer straight to the whole.
        message = np.frombuffer(self._pages, np.uint8, size, offset)
        weakref.finalize(message, os.close, token)
        return message.data


class ArenaWriter:
    def __init__(self, descriptor: int) -> None:
        self._memory = np.frombuffer(mmap.mmap(descriptor, ARENA_BYTES), np.uint8)
        self._loop = asyncio.get_running_loop()
        self._copiers = ThreadPoolExecutor(_COPIERS, "arena")
        self._rooms: dict[int, _Room] = {}

    async def send(self, pipe: Pipe, data: bytes) -> bool:
        """Pass a large message. If there is no room for it just now, it must go down the pipe itself."""
        if len(data) < LARGE_BYTES or (offset := self._find_room(len(data), pipe)) is None:
            return False
        try:
            watch, token = os.pipe()
        except OSError:
            return False
        self._rooms[offset] = _Room(len(data), pipe)
        self._loop.add_reader(watch, self._free, watch, offset)
        target = self._memory[offset : offset + len(data)]
        copy = self._copiers.submit(np.copyto, target, np.frombuffer(data, np.uint8))
        try:
            await asyncio.wrap_future(copy)
            with contextlib.suppress(OSError):
                pipe.send_token(Frame.PLACED, _SPAN.pack(offset, len(data)), token)
                return True
            return False
        finally:
            # If the RPC was cancelled, the thread may still be writing.
            copy.add_done_callback(lambda _: os.close(token))

    def _find_room(self, size: int, pipe: Pipe) -> int | None:
        if sum(room.size for room in self._rooms.values() if room.pipe is pipe) >= _SHARE_BYTES:
            return None
        start = 0
        for offset, room in sorted(self._rooms.items()):
            if start + size <= offset:
                break
            start = offset + room.size + -room.size % mmap.PAGESIZE
        return start if start + size <= ARENA_BYTES else None

    def _free(self, watch: int, offset: int) -> None:
        self._loop.remove_reader(watch)
        os.close(watch)
        del self._rooms[offset]

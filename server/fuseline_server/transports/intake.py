"""Bounds the memory of requests that are still arriving, which admission cannot see yet."""

import asyncio

from fuseline_server.errors import Overloaded
from fuseline_server.transports.backend import Backend
from fuseline_server.transports.rpc import M, Rpc

_READS_AT_ONCE = 16
# A sender slower than this goes on without its place, so that it cannot hold up the others.
_PATIENCE_SECONDS = 0.5


class Intake:
    """Reads a few requests at a time. The rest wait in their senders, held back by HTTP/2 flow control."""

    def __init__(self, backend: Backend) -> None:
        self._engine = backend.engine
        self._places = asyncio.Semaphore(_READS_AT_ONCE)
        self._arriving = 0

    async def read(self, rpc: Rpc, kind: type[M]) -> M:
        self._engine.check_serving()
        if self._arriving >= (limit := max(self._engine.admission.max_calls, 4 * _READS_AT_ONCE)):
            raise Overloaded(f"the queue is full: {limit} calls are waiting to be read (--max-queue-calls)")
        self._arriving += 1
        try:
            await self._places.acquire()
            return await self._read_in_place(rpc, kind)
        finally:
            self._arriving -= 1

    async def _read_in_place(self, rpc: Rpc, kind: type[M]) -> M:
        held = True

        def leave() -> None:
            nonlocal held
            if held:
                held = False
                self._places.release()

        timer = asyncio.get_running_loop().call_later(_PATIENCE_SECONDS, leave)
        try:
            return await rpc.read_first(kind)
        finally:
            timer.cancel()
            leave()

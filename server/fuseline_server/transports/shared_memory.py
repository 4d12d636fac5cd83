"""The Unix socket through which clients on this host get shared memory, and who is admitted to it."""

import asyncio
import contextlib
import logging
import secrets
import socket
import time
from pathlib import Path

from google.protobuf.message import DecodeError

from fuseline.v1 import fuseline_pb2 as pb
from fuseline_server.transports.backend import Backend
from fuseline_server.transports.regions import RegionQuota
from fuseline_server.transports.socket_client import SocketClient

logger = logging.getLogger(__name__)

_TICKET_SECONDS = 10.0
_MAX_TICKETS = 4096
_FIRST_MESSAGE_SECONDS = 2.0
_MAX_UNADMITTED = 64
_SOCKET_PATTERN = "[0-9a-f]" * 16 + ".sock"


class SharedMemory:
    """Any user may connect, but only a ticket from ServerInfo admits: so tokens and TLS guard this too."""

    def __init__(self, backend: Backend, socket_dir: Path) -> None:
        self._backend = backend
        self._path = socket_dir / f"{backend.server_id}.sock"
        self._quota = RegionQuota(backend)
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._tickets: dict[bytes, float] = {}
        self._doorway = asyncio.Semaphore(_MAX_UNADMITTED)
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        _remove_dead_sockets(self._path.parent)
        self._listener.bind(str(self._path))
        self._listener.listen(socket.SOMAXCONN)
        self._path.chmod(0o666)
        self._listener.setblocking(False)
        self._tasks.add(asyncio.create_task(self._accept()))

    def offer(self) -> tuple[str, bytes]:
        """The socket's path, and a ticket that admits one connection."""
        if len(self._tickets) >= _MAX_TICKETS:
            del self._tickets[next(iter(self._tickets))]
        ticket = secrets.token_bytes(32)
        self._tickets[ticket] = time.monotonic() + _TICKET_SECONDS
        return str(self._path), ticket

    async def wait_for_clients(self) -> None:
        """While draining: return once every client has finished its calls and left."""
        while len(self._tasks) > 1:
            await asyncio.sleep(0.01)

    async def close(self) -> None:
        self._path.unlink(missing_ok=True)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._listener.close()
        await self._quota.settle()

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await self._doorway.acquire()
            try:
                connection, _ = await loop.sock_accept(self._listener)
            except OSError as error:
                logger.warning("the shared-memory socket cannot accept", extra={"cause": str(error)})
                self._doorway.release()
                await asyncio.sleep(1.0)
                continue
            task = asyncio.create_task(self._serve(connection))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _serve(self, connection: socket.socket) -> None:
        with connection:
            try:
                admitted = await self._admit(connection)
            finally:
                self._doorway.release()
            if admitted and not self._backend.draining.is_set():
                await SocketClient(self._backend, self._quota, connection).run()

    async def _admit(self, connection: socket.socket) -> bool:
        connection.setblocking(False)
        try:
            async with asyncio.timeout(_FIRST_MESSAGE_SECONDS):
                data = await asyncio.get_running_loop().sock_recv(connection, 256)
            if not data:  # another server, looking for dead sockets
                return False
            if time.monotonic() < self._tickets.pop(pb.StreamRequest.FromString(data).ticket, 0.0):
                return True
        except (OSError, DecodeError):
            pass
        self._backend.metrics.record("Stream", "", "UNAUTHENTICATED", 0.0)
        return False


def _remove_dead_sockets(folder: Path) -> None:
    """Those of servers that were killed. Several live ones may share the folder."""
    for path in folder.glob(_SOCKET_PATTERN):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe, contextlib.suppress(OSError):
            probe.setblocking(False)
            try:
                probe.connect(str(path))
            except ConnectionRefusedError:
                # A server that is starting has bound its socket a moment before it listens.
                if path.is_socket() and time.time() - path.stat().st_mtime > 1.0:
                    path.unlink()

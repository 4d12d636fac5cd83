"""One RPC's frames, on a socket between a front end and the engine's process. Closing it cancels the RPC."""

import asyncio
import contextlib
import enum
import logging
import os
import socket
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

logger = logging.getLogger(__name__)

A = TypeVar("A")
R = TypeVar("R")

_HEADER = struct.Struct("<BI")
_DESCRIPTOR = struct.Struct("i")
# From this size a body is copied by a thread, without the GIL.
LARGE_BYTES = 512 << 10


class Frame(enum.IntEnum):
    OPEN = 0
    """To the engine, first: JSON of the method, the seconds left and the metadata."""
    PULL = 1
    """To the front end. The first asks for one message, and the second for all the rest.

    With a body, it allows PLACED frames.
    """
    MESSAGE = 2
    END = 3
    """To the engine: the client has sent its last message."""
    STATUS = 4
    """To the front end, last: JSON of the code's name and the details."""
    PLACED = 5
    """To the engine, with a token: where in the front end's arena a message lies."""


class Pipe:
    """One task may receive while another sends. After a send that was cancelled, it can only be closed."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * LARGE_BYTES)
        self._socket = connection
        self._loop = asyncio.get_running_loop()
        self._threads: ThreadPoolExecutor | None = None
        self._sending = asyncio.Lock()
        self._torn = False
        self._token: int | None = None

    async def receive(self) -> tuple[int, bytes]:
        """Raises ConnectionError once the other end has closed."""
        kind, size = _HEADER.unpack(await self._take(_HEADER.size))
        if size >= LARGE_BYTES:
            return kind, await self._on_thread(self._take_blocking, size)
        return kind, await self._take(size)

    async def send(self, kind: Frame, body: bytes = b"") -> None:
        async with self._sending:
            if self._torn:
                raise BrokenPipeError
            self._torn = True
            header, sent = _HEADER.pack(kind, len(body)), 0
            if len(body) < LARGE_BYTES:
                with contextlib.suppress(BlockingIOError):
                    sent = self._socket.sendmsg((header, body), (), socket.MSG_DONTWAIT)
            if sent < len(header) + len(body):
                rest = header[sent:], memoryview(body)[max(sent - len(header), 0) :]
                await self._on_thread(self._send_blocking, rest)
            self._torn = False

    def send_token(self, kind: Frame, body: bytes, token: int) -> None:
        """Send a frame of a few bytes with a descriptor, all at once, or raise OSError."""
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(token)
        self._socket.sendmsg((_HEADER.pack(kind, len(body)), body), [rights], socket.MSG_DONTWAIT)

    def take_token(self) -> int:
        """The descriptor that came with the last frame, which the caller must close."""
        token, self._token = self._token, None
        if token is None:
            logger.warning("a stream was cut off, since the server is at its open-file limit")
            raise ConnectionAbortedError
        return token

    def close(self) -> None:
        if self._token is not None:
            os.close(self.take_token())
        self._loop.remove_reader(self._socket.fileno())
        self._socket.shutdown(socket.SHUT_RDWR)
        if self._threads is None:
            self._socket.close()
        else:
            # Not before the threads have left it, or they could meet its number on another socket.
            leaving = self._loop.run_in_executor(None, self._threads.shutdown)
            leaving.add_done_callback(lambda _: self._socket.close())

    async def _take(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            try:
                data += self._some(size - len(data), socket.MSG_DONTWAIT)
            except BlockingIOError:
                readable = asyncio.Event()
                self._loop.add_reader(self._socket.fileno(), self._wake, readable)
                await readable.wait()
        return data

    def _wake(self, readable: asyncio.Event) -> None:
        self._loop.remove_reader(self._socket.fileno())
        readable.set()

    def _take_blocking(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            with self._blocking():
                data += self._some(size - len(data), socket.MSG_WAITALL)
        return data

    def _some(self, size: int, flags: int) -> bytes:
        data, rights, _, _ = self._socket.recvmsg(size, socket.CMSG_LEN(_DESCRIPTOR.size), flags)
        if rights and rights[0][2]:
            (self._token,) = _DESCRIPTOR.unpack(rights[0][2])
        if data:
            return data
        raise ConnectionResetError

    def _send_blocking(self, parts: tuple[bytes | memoryview, ...]) -> None:
        for part in parts:
            while part:
                with self._blocking():
                    part = part[self._socket.send(part) :]

    def _blocking(self) -> contextlib.suppress:
        """For one try. The event loop makes the socket non-blocking each time that it begins to watch it."""
        self._socket.setblocking(True)
        return contextlib.suppress(BlockingIOError)

    def _on_thread(self, work: Callable[[A], R], argument: A) -> asyncio.Future[R]:
        # Its own, since a send waits for as long as the client does not read.
        self._threads = self._threads or ThreadPoolExecutor(2, "pipe")
        return self._loop.run_in_executor(self._threads, work, argument)

"""Starts and stops the front ends, and stands in for gRPC's server in the engine's process."""

import asyncio
import contextlib
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import grpc

from fuseline_server.errors import Overloaded, StartupError
from fuseline_server.transports import port
from fuseline_server.transports.backend import Backend
from fuseline_server.transports.front_ends import relayed
from fuseline_server.transports.front_ends.arena import Arena
from fuseline_server.transports.front_ends.pipe import Pipe

_MOST_REPORT_BYTES = 1 << 14


class FrontEnds:
    def __init__(
        self, backend: Backend, interceptor: grpc.aio.ServerInterceptor, on_death: Callable[[], object]
    ) -> None:
        settings = backend.settings
        self._engine = backend.engine
        self._reservation = port.reserve(settings)
        self._claim = port.claim(settings, self._reservation)
        self.port: int = self._reservation.getsockname()[1]
        self._settings = replace(settings, port=self.port, files=(), only=())
        self._find: Any = partial(interceptor.intercept_service, self._handler_for)
        self._on_death = on_death
        self._loop = asyncio.get_running_loop()
        self._handlers: list[Any] = []
        self._processes: dict[socket.socket, subprocess.Popen[bytes]] = {}
        self._arenas: dict[socket.socket, Arena] = {}
        self._rpcs: set[asyncio.Task[None]] = set()
        self._stopping = False

    def add_generic_rpc_handlers(self, handlers: Iterable[grpc.GenericRpcHandler]) -> None:
        self._handlers += handlers

    def add_registered_method_handlers(self, *_: object) -> None:
        """Generated code adds each service both ways."""

    async def start(self) -> None:
        for _ in range(self._settings.front_ends):
            near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with far:
                self._processes[near] = subprocess.Popen(
                    [sys.executable, "-m", __package__],
                    stdin=far.fileno(),
                    # The same modules as here, and none of NumPy's threads.
                    env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
                )
            arena = self._arenas[near] = Arena()
            with contextlib.suppress(Overloaded):  # the driver then stages each upload itself
                await self._engine.pin(arena.memory)
            with contextlib.suppress(ConnectionError):  # reported below
                socket.send_fds(near, [pickle.dumps(self._settings)], [arena.descriptor])
            near.setblocking(False)
        for control in self._processes:
            report = b""
            with contextlib.suppress(ConnectionError):
                report = await self._loop.sock_recv(control, _MOST_REPORT_BYTES)
            if report != b"ready":
                raise StartupError(report.decode() or "a front end ended as it started")
            self._loop.add_reader(control.fileno(), self._accept, control)

    async def stop(self, grace: float) -> None:
        self._stopping = True
        for control in self._processes:
            control.shutdown(socket.SHUT_WR)
        for process in self._processes.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(process.wait, 2 * grace)
            process.kill()
        self._reservation.close()
        self._claim.close()

    def _accept(self, control: socket.socket) -> None:
        try:
            data, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        except ConnectionError:
            data, descriptors = b"", []
        for descriptor in descriptors:
            pipe = Pipe(socket.socket(fileno=descriptor))
            task = asyncio.create_task(relayed.serve(pipe, self._arenas[control], self._find))
            self._rpcs.add(task)
            task.add_done_callback(self._rpcs.discard)
        if not data:
            self._loop.remove_reader(control.fileno())
            if not self._stopping:
                self._on_death()

    async def _handler_for(self, details: Any) -> Any:
        return next(filter(None, (handlers.service(details) for handlers in self._handlers)), None)

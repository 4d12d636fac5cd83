"""Puts the transports on their port and socket, and takes them down in order."""

import asyncio
import logging
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health_pb2_grpc

from fuseline.v1 import fuseline_pb2 as pb
from fuseline_server.errors import StartupError
from fuseline_server.settings import Settings
from fuseline_server.transports import health, open_inference, port, reflection
from fuseline_server.transports.backend import Backend
from fuseline_server.transports.front_ends.pool import FrontEnds
from fuseline_server.transports.intake import Intake
from fuseline_server.transports.management import ManagementTransport
from fuseline_server.transports.shared_memory import SharedMemory
from fuseline_server.transports.stream import StreamTransport
from fuseline_server.transports.unary import UnaryTransport

logger = logging.getLogger(__name__)

SERVICE: str = pb.DESCRIPTOR.services_by_name["Fuseline"].full_name


class _OpenRpcs(grpc.aio.ServerInterceptor):
    """Knows the RPCs that a drain must wait for. gRPC runs each in a task that ends once it is answered."""

    def __init__(self) -> None:
        self.tasks: set[asyncio.Task[Any]] = set()
        self._exempt = (f"/{health.SERVICE}/", f"/{reflection.SERVICE}/")

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        task = asyncio.current_task()
        if task is not None and not details.method.startswith(self._exempt):
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)
        return await continuation(details)


class Server:
    def __init__(self, backend: Backend) -> None:
        self.health = health.Health([SERVICE, open_inference.SERVICE])
        self.broken = asyncio.Event()
        """Set when a front end has died."""
        self._backend = backend
        self._open_rpcs = _OpenRpcs()
        self._shared_memory: SharedMemory | None = None
        self._cleanup = AsyncExitStack()

    async def start(self) -> int:
        """Listen, with health NOT_SERVING. Returns the port."""
        backend = self._backend
        server, number = self._listen(backend.settings)
        shared_memory = self._shared_memory = await self._start_shared_memory()

        intake = Intake(backend)
        handlers = {
            **UnaryTransport(backend, intake).handlers(),
            **ManagementTransport(backend, intake, shared_memory.offer if shared_memory else None).handlers(),
            **StreamTransport(backend).handlers(),
        }
        inference = open_inference.OpenInferenceTransport(backend, intake, self.health).handlers()
        for service, methods in ((SERVICE, handlers), (open_inference.SERVICE, inference)):
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, methods)])
        health_pb2_grpc.add_HealthServicer_to_server(self.health, server)
        services = [SERVICE, health.SERVICE, reflection.SERVICE]
        server.add_generic_rpc_handlers([reflection.reflection_handler(backend, services)])
        self._cleanup.push_async_callback(server.stop, port.GOODBYE_SECONDS)
        await server.start()
        return number

    async def drain(self) -> None:
        """Wait for the RPCs that are open now. The port stays open, so that health can say NOT_SERVING."""
        self._backend.draining.set()
        if self._open_rpcs.tasks:
            await asyncio.wait(self._open_rpcs.tasks)
        if self._shared_memory is not None:
            await self._shared_memory.wait_for_clients()

    async def stop(self) -> None:
        self._backend.draining.set()
        self.health.close()
        await self._cleanup.aclose()

    def _listen(self, settings: Settings) -> tuple[Any, int]:
        if settings.front_ends:
            front_ends = FrontEnds(self._backend, self._open_rpcs, self._lose_front_end)
            return front_ends, front_ends.port
        port.reserve(settings).close()
        server = port.new_server(settings, [self._open_rpcs])
        return server, port.bind(server, settings)

    def _lose_front_end(self) -> None:
        logger.critical("a front end has died")
        self.broken.set()

    async def _start_shared_memory(self) -> SharedMemory | None:
        settings = self._backend.settings
        if not settings.max_shared_memory_bytes:
            return None
        folder = settings.socket_dir
        try:
            if folder is None:
                folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="fuseline-")))
            folder.mkdir(parents=True, exist_ok=True)
            shared_memory = SharedMemory(self._backend, folder.absolute())
            await shared_memory.start()
        except OSError as error:
            raise StartupError(
                f"cannot make the shared-memory socket in {folder or 'a temporary folder'}: "
                f"{error.strerror or error}; choose another --socket-dir, or set --max-shared-memory-bytes 0"
            ) from None
        self._cleanup.push_async_callback(shared_memory.close)
        return shared_memory

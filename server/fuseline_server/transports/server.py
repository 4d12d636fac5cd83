"""Puts the transports on their port and socket, and takes them down in order."""

import asyncio
import logging
import socket
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health_pb2_grpc

from fuseline.v1 import fuseline_pb2 as pb
from fuseline_server.errors import StartupError
from fuseline_server.transports import health, open_inference, reflection
from fuseline_server.transports.backend import Backend
from fuseline_server.transports.intake import Intake
from fuseline_server.transports.management import ManagementTransport
from fuseline_server.transports.shared_memory import SharedMemory
from fuseline_server.transports.stream import StreamTransport
from fuseline_server.transports.tls import server_credentials
from fuseline_server.transports.unary import UnaryTransport

SERVICE: str = pb.DESCRIPTOR.services_by_name["Fuseline"].full_name

# For the last replies to leave. gRPC would otherwise wait for every idle peer to acknowledge its goodbye.
_GOODBYE_SECONDS = 1.0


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
        self._backend = backend
        self._open_rpcs = _OpenRpcs()
        self._shared_memory: SharedMemory | None = None
        self._cleanup = AsyncExitStack()

    async def start(self) -> int:
        """Listen, with health NOT_SERVING. Returns the port."""
        backend = self._backend
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_a_fault)
        server = grpc.aio.server(interceptors=[self._open_rpcs], options=_options(backend))
        port = _bind(server, backend)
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
        await server.start()
        self._cleanup.push_async_callback(server.stop, _GOODBYE_SECONDS)
        return port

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


def _is_a_fault(record: logging.LogRecord) -> bool:
    """gRPC logs an error, with a traceback, whenever a caller leaves just as its reply is being sent."""
    return not record.exc_info or type(record.exc_info[1]).__name__ != "ExecuteBatchError"


def _options(backend: Backend) -> list[tuple[str, int]]:
    limit = backend.settings.max_message_bytes
    return [
        ("grpc.max_receive_message_length", limit),
        ("grpc.max_send_message_length", limit),
        # Or a second server would share a busy port, silently.
        ("grpc.so_reuseport", 0),
        # Peers that vanish are found and dropped, and clients may check on the server likewise.
        ("grpc.keepalive_time_ms", 30_000),
        ("grpc.keepalive_timeout_ms", 20_000),
        ("grpc.http2.ping_timeout_ms", 20_000),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
        # Clients look a name up again only when a connection ends, and would never find new replicas.
        ("grpc.max_connection_age_ms", 120_000),
        # A burst beyond gRPC's defaults would be cancelled before admission could refuse and count it.
        ("grpc.server.max_pending_requests", 1 << 15),
        ("grpc.server.max_pending_requests_hard_limit", 1 << 16),
    ]


def _bind(server: grpc.aio.Server, backend: Backend) -> int:
    host, port = backend.settings.host, backend.settings.port
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    credentials = server_credentials(backend.settings)
    try:
        # gRPC does not say why a bind fails, and is content with any one of a name's addresses.
        family, _, _, _, resolved = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(resolved)
        if credentials is None:
            return server.add_insecure_port(address)
        return server.add_secure_port(address, credentials)
    except (OSError, RuntimeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "gRPC could not bind it"
        raise StartupError(f"cannot listen on {address}: {cause}; check --host and --port") from None

"""gRPC's server and its port, for the engine's process or a front end."""

import logging
import socket
from collections.abc import Sequence

import grpc

from fuseline_server.errors import StartupError
from fuseline_server.settings import Settings
from fuseline_server.transports.tls import server_credentials

# For the last replies to leave. gRPC would otherwise wait for every idle peer to acknowledge its goodbye.
GOODBYE_SECONDS = 1.0


def new_server(
    settings: Settings, interceptors: Sequence[grpc.aio.ServerInterceptor] = (), *, shared: bool = False
) -> grpc.aio.Server:
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_a_fault)
    return grpc.aio.server(interceptors=interceptors, options=_options(settings, shared))


def reserve(settings: Settings) -> socket.socket:
    """A socket that is bound to the port and does not listen, so that gRPC can bind it too.

    gRPC does not say why a bind fails, and is content with any one of a name's addresses.
    """
    try:
        family, _, _, _, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[
            0
        ]
        holder = socket.socket(family)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(address)
    except OSError as error:
        raise _cannot_listen(settings, error.strerror) from None
    return holder


def claim(settings: Settings, reservation: socket.socket) -> socket.socket:
    """Until its front ends listen, a port would let in those of another server. This keeps that one out."""
    name = socket.socket(socket.AF_UNIX)
    try:
        # An abstract name: one for each network namespace, and gone with the process.
        name.bind("\0fuseline:{}:{}".format(*reservation.getsockname()))
    except OSError as error:
        name.close()
        raise _cannot_listen(settings, error.strerror) from None
    return name


def bind(server: grpc.aio.Server, settings: Settings) -> int:
    credentials = server_credentials(settings)
    try:
        if credentials is None:
            return server.add_insecure_port(_address(settings))
        return server.add_secure_port(_address(settings), credentials)
    except RuntimeError:
        raise _cannot_listen(settings, "gRPC could not bind it") from None


def _address(settings: Settings) -> str:
    host = settings.host
    return f"[{host}]:{settings.port}" if ":" in host else f"{host}:{settings.port}"


def _cannot_listen(settings: Settings, cause: str | None) -> StartupError:
    return StartupError(f"cannot listen on {_address(settings)}: {cause}; check --host and --port")


def _is_a_fault(record: logging.LogRecord) -> bool:
    """gRPC logs an error, with a traceback, whenever a caller leaves just as its reply is being sent."""
    return not record.exc_info or type(record.exc_info[1]).__name__ != "ExecuteBatchError"


def _options(settings: Settings, shared: bool) -> list[tuple[str, int]]:
    limit = settings.max_message_bytes
    return [
        ("grpc.max_receive_message_length", limit),
        ("grpc.max_send_message_length", limit),
        # Or a second server would share a busy port, silently.
        ("grpc.so_reuseport", int(shared)),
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

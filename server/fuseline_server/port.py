"""The gRPC port, which the engine's process reserves and its gateways share."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from fuseline_server.errors import StartupError
from fuseline_server.settings import Settings


@contextmanager
def reserved(settings: Settings) -> Iterator[int]:
    """Hold the port without listening, so that gRPC can bind it too. Gives its number.

    gRPC does not say why a bind fails, and is content with any one of a name's addresses.
    """
    with ExitStack() as stack:
        try:
            family, *_, place = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
            holder = stack.enter_context(socket.socket(family))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(place)
            # While no gateway listens, the port would let in those of another server. This abstract
            # name, one for each network namespace and gone with the process, keeps that server out.
            stack.enter_context(socket.socket(socket.AF_UNIX)).bind(
                "\0fuseline:{}:{}".format(*holder.getsockname())
            )
        except OSError as error:
            raise cannot_listen(settings, error.strerror) from None
        yield holder.getsockname()[1]


def address(settings: Settings) -> str:
    host = settings.host
    return f"[{host}]:{settings.port}" if ":" in host else f"{host}:{settings.port}"


def cannot_listen(settings: Settings, cause: str | None) -> StartupError:
    return StartupError(f"cannot listen on {address(settings)}: {cause}; check --host and --port")

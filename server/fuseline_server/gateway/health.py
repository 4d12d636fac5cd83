"""The standard health service. It needs no token, so a caller can make it hold very little."""

import asyncio
from collections.abc import Collection
from contextlib import suppress

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from fuseline_server.gateway.rpc import Context, Rpcs

_READ_SECONDS, _TURN_SECONDS = 10.0, 0.5
_MOST_WATCHES, _MOST_REQUEST_BYTES = 256, 1024


def add_health(rpcs: Rpcs, services: Collection[str]) -> str:
    """Returns the service's name."""
    names = ("", *services)
    gateway, watches, turn = rpcs.gateway, asyncio.Semaphore(_MOST_WATCHES), asyncio.Lock()

    async def read(context: Context) -> bool:
        data = await context.read()
        ours = len(data) <= _MOST_REQUEST_BYTES and HealthCheckRequest.FromString(data).service in names
        # gRPC would keep whatever else came for as long as a watch lasts.
        if isinstance(await context.read(), bytes):
            raise DecodeError
        return ours

    async def asks_for_ours(context: Context) -> bool | None:
        """gRPC takes in a whole message of any size, so one is read at a time. None if no turn came."""
        try:
            await asyncio.wait_for(turn.acquire(), _TURN_SECONDS)
        except TimeoutError:
            return None
        try:
            with suppress(TimeoutError, TypeError, DecodeError):
                return await asyncio.wait_for(read(context), _READ_SECONDS)
        finally:
            turn.release()
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "expected one HealthCheckRequest message")

    def status(ours: bool) -> HealthCheckResponse:
        name = "SERVICE_UNKNOWN" if not ours else "SERVING" if gateway.healthy else "NOT_SERVING"
        return HealthCheckResponse(status=name)

    async def check(_: object, context: Context) -> bytes:
        # Every service has the same status, so a slow caller cannot make a probe fail.
        if await asks_for_ours(context) is False:
            await context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return status(ours=True).SerializeToString()

    async def list_all(_: object, __: Context) -> bytes:
        # A map from names to statuses. Its class comes only with stubs that need protobuf 7.
        value = _field(2, status(ours=True).SerializeToString())
        return b"".join(_field(1, _field(1, name.encode()) + value) for name in names)

    async def watch(_: object, context: Context) -> None:
        if (ours := await asks_for_ours(context)) is None or watches.locked():
            cause = f"at most {_MOST_WATCHES} watches are open, and they begin one at a time"
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, cause)
        async with watches:
            sent = None
            while not gateway.stopping:  # or it would hold up the exit
                changed = gateway.changed
                if status(ours) != sent:
                    await context.write((sent := status(ours)).SerializeToString())
                await changed.wait()

    name: str = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name
    unary, stream = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
    rpcs.add(name, {"Check": unary(check), "List": unary(list_all), "Watch": stream(watch)})
    return name


def _field(number: int, data: bytes) -> bytes:
    """A protobuf field of under 128 bytes."""
    return bytes([number << 3 | 2, len(data)]) + data

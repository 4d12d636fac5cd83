"""The standard health service. It needs no token, so a caller can make it hold very little."""

import asyncio
from collections.abc import Collection

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health_pb2
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from fuseline_server.gateway.rpc import Context, Rpcs

_READ_SECONDS = 10.0
_MOST_WATCHES = 256


def add_health(rpcs: Rpcs, services: Collection[str]) -> str:
    """Returns the service's name."""
    gateway, watches = rpcs.gateway, asyncio.Semaphore(_MOST_WATCHES)

    async def asks_for_ours(context: Context) -> bool:
        try:
            data = await asyncio.wait_for(context.read(), _READ_SECONDS)
            return HealthCheckRequest.FromString(data).service in ("", *services)
        except (TimeoutError, TypeError, DecodeError):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "expected a HealthCheckRequest message")

    def status(ours: bool) -> bytes:
        name = "SERVICE_UNKNOWN" if not ours else "SERVING" if gateway.healthy else "NOT_SERVING"
        return HealthCheckResponse(status=name).SerializeToString()

    async def check(_: object, context: Context) -> bytes:
        if not await asks_for_ours(context):
            await context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return status(ours=True)

    async def watch(_: object, context: Context) -> None:
        if watches.locked():
            await context.abort(
                grpc.StatusCode.RESOURCE_EXHAUSTED, f"at most {_MOST_WATCHES} watches are open"
            )
        async with watches:
            ours, sent = await asks_for_ours(context), None
            while not gateway.stopping:  # or it would hold up the exit
                changed = gateway.changed
                if status(ours) != sent:
                    await context.write(sent := status(ours))
                await changed.wait()

    name: str = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name
    check_handler, watch_handler = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
    rpcs.add(name, {"Check": check_handler(check), "Watch": watch_handler(watch)})
    return name

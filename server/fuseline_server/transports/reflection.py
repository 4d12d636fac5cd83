"""Server reflection, for grpcurl and the like, behind the same token as everything else."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

import grpc
from grpc_reflection.v1alpha import reflection
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

from fuseline_server.errors import Unauthenticated
from fuseline_server.transports.backend import Backend
from fuseline_server.transports.status import status_of

SERVICE: str = reflection.SERVICE_NAME


def reflection_handler(backend: Backend, services: Iterable[str]) -> grpc.GenericRpcHandler:
    servicer: Any = reflection.aio.ReflectionServicer(services)

    async def reflect(requests: Any, context: Any) -> AsyncIterator[ServerReflectionResponse]:
        try:
            backend.access.check_read(context.invocation_metadata())
        except Unauthenticated as error:
            code, message = status_of(error)
            backend.metrics.record("Reflection", "", code.name, 0.0)
            await context.abort(code, message)
        async for response in servicer.ServerReflectionInfo(requests, context):
            yield response

    handler: Any = grpc.stream_stream_rpc_method_handler(
        reflect, ServerReflectionRequest.FromString, ServerReflectionResponse.SerializeToString
    )
    return grpc.method_handlers_generic_handler(SERVICE, {"ServerReflectionInfo": handler})

"""Server reflection, for grpcurl and the like, behind the same token as everything else."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

from grpc_reflection.v1alpha import reflection

from fuseline_server.errors import Unauthenticated
from fuseline_server.transports.backend import Backend
from fuseline_server.transports.status import status_of

SERVICE: str = reflection.SERVICE_NAME


class Reflection(reflection.aio.ReflectionServicer):
    def __init__(self, backend: Backend, services: Iterable[str]) -> None:
        super().__init__(services)
        self._backend = backend

    async def ServerReflectionInfo(self, requests: Any, context: Any) -> AsyncIterator[Any]:
        try:
            self._backend.access.check_read(context.invocation_metadata())
        except Unauthenticated as error:
            code, message = status_of(error)
            self._backend.metrics.record("Reflection", "", code.name, 0.0)
            await context.abort(code, message)
        async for response in super().ServerReflectionInfo(requests, context):
            yield response

"""MatVec, DenseLayer and TopK as plain unary RPCs."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from google.protobuf.message import Message

from fuseline import codec
from fuseline.v1 import fuseline_pb2 as pb
from fuseline_server.engine.requests import Operation, Request, Result
from fuseline_server.errors import InvalidRequest
from fuseline_server.transports.backend import Backend
from fuseline_server.transports.intake import Intake
from fuseline_server.transports.rpc import Rpc, handler
from fuseline_server.transports.tensors import MAX_VALUES, decode

_RequestMessage: TypeAlias = pb.MatVecRequest | pb.DenseLayerRequest | pb.TopKRequest

_MESSAGES: dict[Operation, tuple[type[_RequestMessage], Callable[..., Message], tuple[str, ...]]] = {
    Operation.MATVEC: (pb.MatVecRequest, pb.MatVecResponse, ("output",)),
    Operation.DENSE: (pb.DenseLayerRequest, pb.DenseLayerResponse, ("output",)),
    Operation.TOP_K: (pb.TopKRequest, pb.TopKResponse, ("values", "indices")),
}


class UnaryTransport:
    def __init__(self, backend: Backend, intake: Intake) -> None:
        self._backend = backend
        self._intake = intake

    def handlers(self) -> dict[str, Any]:
        return {op.value: handler(self._backend, op.value, partial(self._call, op)) for op in _MESSAGES}

    async def _call(self, operation: Operation, rpc: Rpc) -> Message:
        request_kind, response_kind, fields = _MESSAGES[operation]
        message = await self._intake.read(rpc, request_kind)
        rpc.layer = message.layer
        request = _request(operation, message)
        as_values = codec.uses_values(message.input)
        # The request has its own copy of the input.
        del message
        if as_values:
            # As numbers, 16-bit outputs double in size.
            request.max_output_bytes = min(4 * MAX_VALUES, self._backend.settings.max_message_bytes // 3)

        def reply(result: Result) -> Message:
            tensors = [codec.encode(output, as_values=as_values) for output in result.outputs]
            return response_kind(
                **dict(zip(fields, tensors, strict=True)),
                versions=result.versions,
                queue_seconds=result.queue_seconds,
                compute_seconds=result.compute_seconds,
            )

        return await rpc.compute(request, reply)


def _request(operation: Operation, message: _RequestMessage) -> Request:
    if not message.HasField("input"):
        raise InvalidRequest("expected an input tensor, got none")
    then = () if isinstance(message, pb.MatVecRequest) else message.then
    request = Request(operation, (message.layer, *then), decode(message.input))
    request.versions = tuple(message.versions)
    if isinstance(message, pb.TopKRequest):
        request.k = message.k
    elif message.output_dtype:
        request.dtype = codec.numpy_dtype(message.output_dtype)
    return request

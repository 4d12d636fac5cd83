"""One ModelInfer request, from its message to the engine and back."""

import asyncio
import math
from collections.abc import Mapping

from fuseline.open_inference.v2 import open_inference_pb2 as pb
from fuseline_server.engine.requests import Operation, Request, Result
from fuseline_server.errors import InvalidRequest, LimitExceeded, Unsupported
from fuseline_server.layers import quote
from fuseline_server.settings import Settings
from fuseline_server.transports.open_inference import models, tensors
from fuseline_server.transports.rpc import Rpc

NO_SHARED_MEMORY = (
    "Triton's shared memory is not supported; the fuseline client uses the server's own by itself"
)

MAX_ID_LENGTH = 1024
# More than a message takes beside its tensor: the id, a chain's names and versions, and the shape.
_MESSAGE_ROOM = 16 << 10
# Classes become text on the event loop, at about a microsecond each.
_MAX_CLASSES = 1 << 16


def max_tensor_bytes(settings: Settings) -> int:
    return settings.max_message_bytes - _MESSAGE_ROOM


def start(rpc: Rpc, message: pb.ModelInferRequest) -> "asyncio.Future[pb.ModelInferResponse]":
    """Submit a request, or raise the reason why not. Nothing keeps `message` after this."""
    rpc.layer = models.split_name(message.model_name)[0]
    request = _request(rpc, message)
    if micros := _count(message.parameters, "timeout"):
        rpc.deadline = min(rpc.deadline, rpc.started + micros * 1e-6)
    response = pb.ModelInferResponse(model_name=message.model_name, id=message.id)

    def reply(result: Result) -> pb.ModelInferResponse:
        response.model_version = models.JOINT.join(result.versions)
        if len(result.outputs) == 1:
            tensors.add_output(response, *result.outputs)
        else:
            tensors.add_classes(response, *result.outputs)
        return response

    return rpc.compute(request, reply)


def _request(rpc: Rpc, message: pb.ModelInferRequest) -> Request:
    classes = _count(message.outputs[0].parameters, "classification") if message.outputs else 0
    operation = rpc.method = Operation.TOP_K if classes else Operation.DENSE
    rpc.backend.engine.check_serving()
    layers = models.find(rpc.backend.engine.library, message.model_name, message.model_version)
    _check(message)

    request = Request(operation, tuple(layer.name for layer in layers), tensors.read_input(message))
    request.max_output_bytes = max_tensor_bytes(rpc.backend.settings)
    if classes:
        # Triton gives all the classes to a caller that asks for more.
        request.k = min(classes, layers[-1].module.out_features)
        count = request.k * math.prod(request.input.shape[:-1])
        limit = min(_MAX_CLASSES, request.max_output_bytes // tensors.CLASS_BYTES)
        if count > limit:
            raise LimitExceeded(f"a reply holds at most {limit} classes over all its rows, got {count}")
    return request


def _check(message: pb.ModelInferRequest) -> None:
    if len(message.id) > MAX_ID_LENGTH:
        raise LimitExceeded(f"a request's id is limited to {MAX_ID_LENGTH} characters, got {len(message.id)}")
    if "sequence_id" in message.parameters:
        raise Unsupported("sequences are not supported, since a layer keeps no state between calls")
    for role, name, given in (
        ("input", models.INPUT, message.inputs),
        ("output", models.OUTPUT, message.outputs or [pb.RequestedOutput(name=models.OUTPUT)]),
    ):
        if len(given) != 1 or given[0].name != name:
            got = quote(given[0].name) if len(given) == 1 else len(given)
            raise InvalidRequest(f"expected one {role}, named '{name}'; got {got}")
        if "shared_memory_region" in given[0].parameters:
            raise Unsupported(NO_SHARED_MEMORY)


def _count(parameters: Mapping[str, pb.Parameter], name: str) -> int:
    """A parameter that is a whole number, or 0 if it is absent."""
    if name not in parameters:
        return 0
    parameter = parameters[name]
    if parameter.WhichOneof("value") not in ("int64_param", "uint64_param") or parameter.int64_param < 0:
        raise InvalidRequest(f"expected the parameter '{name}' to be a whole number, 0 or more")
    return parameter.int64_param or parameter.uint64_param

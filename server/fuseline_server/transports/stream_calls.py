"""A stream's Call message as the engine's Request: where its input lies, and where its output goes."""

import math

import numpy as np

from fuseline import codec
from fuseline.v1 import fuseline_pb2 as pb
from fuseline_kernels import FEW_ROWS
from fuseline_server.engine.requests import Array, Operation, Request
from fuseline_server.errors import InvalidRequest
from fuseline_server.transports.regions import Region, RegionTable

# More rows would choose another kernel than each of the bundled calls has alone.
MAX_BUNDLE_ROWS = FEW_ROWS

OPERATIONS: dict[int, Operation] = {
    pb.METHOD_MAT_VEC: Operation.MATVEC,
    pb.METHOD_DENSE_LAYER: Operation.DENSE,
    pb.METHOD_TOP_K: Operation.TOP_K,
}


def to_request(
    call: pb.Call, payload: memoryview, now: float, regions: RegionTable | None
) -> tuple[Request, list[Region]]:
    """The request, and the regions that it uses. The engine checks all that concerns the layers."""
    operation = OPERATIONS.get(call.method)
    if operation is None:
        raise InvalidRequest("expected the method METHOD_MAT_VEC, METHOD_DENSE_LAYER or METHOD_TOP_K")
    dtype, shape = codec.numpy_dtype(call.dtype), (call.rows, call.columns)
    used: list[Region] = []
    source: memoryview | Array = payload
    if call.HasField("input"):
        if payload:
            raise InvalidRequest("expected the input in the payload or in a region, got both")
        source = _view(call.input, dtype.itemsize, regions, used)
    size = shape[0] * shape[1] * dtype.itemsize
    if len(source) != size:
        raise InvalidRequest(f"expected {size} bytes for {dtype.name} of shape {shape}, got {len(source)}")
    if not size:
        codec.checked_shape(shape)

    if operation is Operation.MATVEC and shape[0] > 1:
        raise InvalidRequest(f"expected one row for METHOD_MAT_VEC, got {shape[0]}")
    if call.bundled and not (operation is Operation.DENSE and call.bundled <= shape[0] <= MAX_BUNDLE_ROWS):
        raise InvalidRequest(
            f"expected a bundle of METHOD_DENSE_LAYER calls with 1 to {MAX_BUNDLE_ROWS} rows in all, "
            f"got {call.bundled} {operation} calls with {shape[0]}"
        )
    x = np.ndarray(shape, dtype, source)
    request = Request(operation, tuple(call.layers), x, call.k, tuple(call.versions), input_shared=bool(used))
    if operation is Operation.MATVEC:
        # Without a row there is nothing to compute, and a dense call gives the same versions and width.
        request.operation, request.input = (operation, x[0]) if shape[0] else (Operation.DENSE, x)
    if call.output_dtype and operation is not Operation.TOP_K:
        request.dtype = codec.numpy_dtype(call.output_dtype)
    micros = call.timeout_micros
    request.deadline = now + micros * 1e-6 if micros else math.inf
    if call.HasField("chunk"):
        request.total_rows, request.continues = call.chunk.total_rows, call.chunk.continues
    if call.HasField("output"):
        request.out = _outputs(call, request, regions, used)
    return request, used


def _outputs(call: pb.Call, request: Request, regions: RegionTable | None, used: list[Region]) -> list[Array]:
    top_k = request.operation is Operation.TOP_K
    dtype = codec.INT64 if top_k else request.input.dtype if request.dtype is None else request.dtype
    out = _view(call.output, dtype.itemsize, regions, used)
    if request.input_shared and np.may_share_memory(request.input, out):
        raise InvalidRequest("the input and the output overlap in shared memory")
    if not top_k:
        return [out]
    # The protocol puts the indices first, where they are aligned. They take two thirds of the bytes.
    indices = len(out) // 3 * 2
    return [out[indices:], out[:indices]]


def _view(span: pb.Span, alignment: int, regions: RegionTable | None, used: list[Region]) -> Array:
    if regions is None:
        raise InvalidRequest("spans of shared memory can be used only on the server's Unix socket")
    region = regions.find(span.region)
    start, stop = span.offset, span.offset + span.size
    if stop > region.size:
        raise InvalidRequest(
            f"bytes {start} to {stop} lie outside region {span.region}, which has {region.size}"
        )
    if start % alignment:
        raise InvalidRequest(f"expected an offset that is a multiple of {alignment}, got {start}")
    used.append(region)
    return region.memory[start:stop]

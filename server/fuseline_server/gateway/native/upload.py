"""PutLayer: a header, then the weight's bytes, which go to the engine through two buffers in turn."""

import asyncio
import itertools
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from fuseline import _codec as codec
from fuseline import _framing as framing
from fuseline.v1 import fuseline_pb2 as pb
from fuseline_server.errors import DeadlineExceeded, InvalidRequest
from fuseline_server.gateway.native.tensors import decode
from fuseline_server.gateway.rpc import Rpc, parse
from fuseline_server.messages import LayerHeader
from fuseline_server.models.model import ModelInfo
from fuseline_server.names import check_name, quote

_SILENCE_SECONDS = 60.0
_BUFFER_BYTES = 4 << 20
_PRECISIONS: dict[int, str] = {
    pb.PRECISION_UNSPECIFIED: "high",
    pb.PRECISION_HIGH: "high",
    pb.PRECISION_FAST: "fast",
}
_NUMBERS = itertools.count()


async def receive(rpc: Rpc) -> ModelInfo:
    rpc.gateway.check_serving()
    engine, number = rpc.gateway.engine, next(_NUMBERS)
    try:
        await engine.call("open_upload", number)
        first = parse(pb.PutLayerRequest, await _next(rpc) or b"")
        if not first.HasField("header"):
            raise InvalidRequest("expected an upload to begin with its header")
        rpc.layer = first.header.name
        header = _header(first.header)
        await engine.call("continue_upload", number, "begin", header)
        await _pass_on(rpc, number, header, first.header.weight)
        info: ModelInfo = await engine.call("continue_upload", number, "commit")
        return info
    finally:
        engine.notify("close_upload", number)


async def _next(rpc: Rpc) -> bytes | None:
    try:
        async with asyncio.timeout(_SILENCE_SECONDS):
            return await rpc.read_bytes()
    except TimeoutError:
        raise DeadlineExceeded(f"the upload sent nothing for {_SILENCE_SECONDS:.0f} seconds") from None


async def _pass_on(rpc: Rpc, number: int, header: LayerHeader, weight: pb.Tensor) -> None:
    """The engine stores one buffer while the other is filled."""
    left = math.prod(header.shape) * np.dtype(header.dtype).itemsize
    buffers, filled = [], 0
    for _ in range(2):
        buffers.append(await rpc.gateway.pool.obtain(min(left, _BUFFER_BYTES)))
        rpc.hold(buffers[-1])
        buffers[-1].release()
    storing: asyncio.Future[Any] = asyncio.gather()
    try:
        async with aclosing(_weight_bytes(rpc, header, weight, left)) as messages:
            async for data in messages:
                while data:
                    buffer, count = buffers[0], min(len(data), buffers[0].size - filled)
                    buffer.memory[filled : filled + count] = data[:count]
                    data, filled, left = data[count:], filled + count, left - count
                    if filled == buffer.size or not left:
                        await storing
                        place = (buffer.region, buffer.offset, filled)
                        storing = rpc.gateway.engine.call("append_to_upload", number, *place)
                        buffers, filled = buffers[::-1], 0
        await storing
    finally:
        if not storing.cancel() and not storing.cancelled():
            storing.exception()  # or asyncio logs it, when the read has failed too


async def _weight_bytes(
    rpc: Rpc, header: LayerHeader, weight: pb.Tensor, size: int
) -> AsyncGenerator[memoryview, None]:
    data, received = memoryview(decode(weight).tobytes() if codec.uses_values(weight) else weight.data), 0
    while (received := received + len(data)) <= size:
        yield data
        if (message := await _next(rpc)) is None:
            break
        try:
            data = framing.unpack(message, rest := pb.PutLayerRequest(), "weight_data")
        except DecodeError:
            raise InvalidRequest("the request is not a valid PutLayerRequest message") from None
        if rest.HasField("header"):
            raise InvalidRequest("expected the weight's bytes, got a second header")
    if received != size:
        got = f"at least {received}" if received > size else received
        raise InvalidRequest(f"expected {size} bytes for a weight of shape {header.shape}, got {got}")


def _header(header: pb.LayerHeader) -> LayerHeader:
    check_name(header.name)
    shape, dtype = _weight_layout(header.weight)
    if header.precision not in _PRECISIONS:
        raise InvalidRequest(f"expected PRECISION_HIGH or PRECISION_FAST, got the number {header.precision}")
    bias = _vector("the bias", header.bias, shape[0]) if header.HasField("bias") else None
    vectors = {
        name: _vector(f"the vector {quote(name)}", tensor, shape[0])
        for name, tensor in header.vectors.items()
    }
    epilogue, precision = header.epilogue or "y", _PRECISIONS[header.precision]
    return LayerHeader(header.name, shape, dtype.name, bias, vectors, epilogue, precision, header.replace)


def _weight_layout(weight: pb.Tensor) -> tuple[tuple[int, int], np.dtype[Any]]:
    if codec.uses_values(weight):
        array = decode(weight)
        shape, dtype = array.shape, array.dtype
    else:
        shape, dtype = codec.checked_shape(weight.shape), codec.numpy_dtype(weight.dtype)
    if len(shape) not in (1, 2) or 0 in shape:
        raise InvalidRequest(f"expected a weight of shape (out, in) or (in,), not empty; got {shape}")
    if dtype not in codec.FLOAT_TYPES:
        raise InvalidRequest(f"the weight must be float32, float16 or bfloat16, got {dtype}")
    return (shape[0] if len(shape) == 2 else 1, shape[-1]), dtype


def _vector(role: str, tensor: pb.Tensor, size: int) -> bytes:
    try:
        array = decode(tensor)
    except codec.CodecError as error:
        raise InvalidRequest(f"{role}: {error}") from None
    if array.dtype not in codec.FLOAT_TYPES:
        raise InvalidRequest(f"{role} must be float32, float16 or bfloat16, got {array.dtype}")
    if size == 1 and array.size == 1:
        array = array.reshape(1)
    if array.shape not in ((size,), (1,), ()):
        raise InvalidRequest(
            f"{role} must have shape ({size},), one value for each output, or be a scalar; got {array.shape}"
        )
    return array.astype(np.float32).tobytes()

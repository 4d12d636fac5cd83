"""PutLayer: a header, then the weight's bytes."""

import asyncio
import math

import numpy as np
import torch

from fuseline import codec, weight_messages
from fuseline.v1 import fuseline_pb2 as pb
from fuseline_kernels import Epilogue, EpilogueError
from fuseline_server.engine.plans import TORCH_DTYPES
from fuseline_server.engine.registry import ResidentLayer
from fuseline_server.engine.spool import Spool
from fuseline_server.errors import DeadlineExceeded, InvalidRequest
from fuseline_server.layers import LayerSpec, check_name, quote
from fuseline_server.transports.backend import Backend
from fuseline_server.transports.rpc import Rpc, parse
from fuseline_server.transports.tensors import decode

_UPLOADS_AT_ONCE = 8
_SILENCE_SECONDS = 60.0
_PRECISIONS: dict[int, str] = {
    pb.PRECISION_UNSPECIFIED: "high",
    pb.PRECISION_HIGH: "high",
    pb.PRECISION_FAST: "fast",
}


class Uploads:
    def __init__(self, backend: Backend) -> None:
        self._engine = backend.engine
        self._folder = backend.settings.state_dir
        self._places = asyncio.Semaphore(_UPLOADS_AT_ONCE)

    async def receive(self, rpc: Rpc) -> ResidentLayer:
        self._engine.check_serving()
        async with self._places:
            first = parse(pb.PutLayerRequest, await _next(rpc) or b"")
            if not first.HasField("header"):
                raise InvalidRequest("expected an upload to begin with its header")
            header, library = first.header, self._engine.library
            rpc.layer = header.name
            check_name(header.name)
            spool = Spool(*_weight_layout(header.weight), self._folder)
            spec = _spec(header, spool)
            library.check_put(spec.name, header.replace, 2 * math.prod(spool.shape))
            try:
                await library.open(spool)
                await _fill(spool, header.weight, rpc)
                return await library.put(spec, header.replace)
            finally:
                library.discard(spool)


async def _next(rpc: Rpc) -> bytes | None:
    try:
        async with asyncio.timeout(_SILENCE_SECONDS):
            return await rpc.read_bytes()
    except TimeoutError:
        raise DeadlineExceeded(f"the upload sent nothing for {_SILENCE_SECONDS:.0f} seconds") from None


async def _fill(spool: Spool, weight: pb.Tensor, rpc: Rpc) -> None:
    """Each message is stored by another thread while the next one is read."""
    loop, received = asyncio.get_running_loop(), 0
    data = memoryview(decode(weight).tobytes() if codec.uses_values(weight) else weight.data)
    while (received := received + len(data)) <= spool.size:
        storing = loop.run_in_executor(None, spool.append, data)
        try:
            message = await _next(rpc)
            await storing
        finally:
            if not storing.cancel() and not storing.cancelled():
                storing.exception()  # or asyncio logs it, when the read has failed too
        if message is None:
            break
        data = _weight_bytes(message)
    if received != spool.size:
        got = f"at least {received}" if received > spool.size else received
        raise InvalidRequest(f"expected {spool.size} bytes for a weight of shape {spool.shape}, got {got}")


def _weight_bytes(message: bytes) -> memoryview:
    if (data := weight_messages.unpack(message)) is not None:
        return data
    parsed = parse(pb.PutLayerRequest, message)
    if parsed.HasField("header"):
        raise InvalidRequest("expected the weight's bytes, got a second header")
    return memoryview(parsed.weight_data)


def _weight_layout(weight: pb.Tensor) -> tuple[tuple[int, int], torch.dtype]:
    if codec.uses_values(weight):
        array = decode(weight)
        shape, dtype = array.shape, array.dtype
    else:
        shape, dtype = codec.checked_shape(weight.shape), codec.numpy_dtype(weight.dtype)
    if len(shape) not in (1, 2) or 0 in shape:
        raise InvalidRequest(f"expected a weight of shape (out, in) or (in,), not empty; got {shape}")
    if dtype not in TORCH_DTYPES:
        raise InvalidRequest(f"the weight must be float32, float16 or bfloat16, got {dtype}")
    return (shape[0] if len(shape) == 2 else 1, shape[-1]), TORCH_DTYPES[dtype]


def _spec(header: pb.LayerHeader, spool: Spool) -> LayerSpec:
    """Checked here as well as when the layer is prepared, so that a slip does not cost a long upload."""
    if header.precision not in _PRECISIONS:
        raise InvalidRequest(f"expected PRECISION_HIGH or PRECISION_FAST, got the number {header.precision}")
    out_features, in_features = spool.shape
    epilogue = header.epilogue or "y"
    try:
        uses_input = Epilogue(epilogue, list(header.vectors)).uses_input
    except EpilogueError as error:
        raise InvalidRequest(str(error)) from None
    if uses_input and in_features != out_features:
        raise InvalidRequest(
            f"the epilogue reads x, which needs in = out, but in is {in_features} and out is {out_features}"
        )
    bias = _vector("the bias", header.bias, out_features) if header.HasField("bias") else None
    vectors = {
        name: _vector(f"the vector {quote(name)}", tensor, out_features)
        for name, tensor in header.vectors.items()
    }
    precision = _PRECISIONS[header.precision]
    return LayerSpec(header.name, spool, bias, vectors, epilogue, precision, weight_hash=spool.hash)


def _vector(role: str, tensor: pb.Tensor, size: int) -> torch.Tensor:
    try:
        array = decode(tensor)
    except codec.CodecError as error:
        raise InvalidRequest(f"{role}: {error}") from None
    if array.dtype not in TORCH_DTYPES:
        raise InvalidRequest(f"{role} must be float32, float16 or bfloat16, got {array.dtype}")
    if size == 1 and array.size == 1:
        array = array.reshape(1)
    if array.shape not in ((size,), (1,), ()):
        raise InvalidRequest(
            f"{role} must have shape ({size},), one value for each output, or be a scalar; got {array.shape}"
        )
    return torch.from_numpy(array.astype(np.float32))

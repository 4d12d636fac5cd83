"""PutLayer: a header, then the weight's bytes."""

import asyncio
import math

import numpy as np
import torch

from fuseline import codec
from fuseline.v1 import fuseline_pb2 as pb
from fuseline_kernels import Epilogue, EpilogueError
from fuseline_server.engine.plans import TORCH_DTYPES
from fuseline_server.engine.registry import ResidentLayer
from fuseline_server.engine.spool import Spool
from fuseline_server.errors import DeadlineExceeded, InvalidRequest
from fuseline_server.layers import LayerSpec, check_name, quote
from fuseline_server.transports.backend import Backend
from fuseline_server.transports.rpc import Rpc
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
            first = await _next(rpc)
            if first is None or not first.HasField("header"):
                raise InvalidRequest("expected an upload to begin with its header")
            header = first.header
            rpc.layer = header.name
            check_name(header.name)
            spool = Spool(*_weight_layout(header.weight), self._folder)
            try:
                spec = _spec(header, spool)
                self._engine.library.check_put(spec.name, header.replace, 2 * math.prod(spool.shape))
                await _fill(spool, header.weight, rpc)
                return await self._engine.library.put(spec, header.replace)
            finally:
                # Deleting a large file takes a while.
                asyncio.get_running_loop().run_in_executor(None, spool.close)


async def _next(rpc: Rpc) -> pb.PutLayerRequest | None:
    try:
        async with asyncio.timeout(_SILENCE_SECONDS):
            return await rpc.read(pb.PutLayerRequest)
    except TimeoutError:
        raise DeadlineExceeded(f"the upload sent nothing for {_SILENCE_SECONDS:.0f} seconds") from None


async def _fill(spool: Spool, weight: pb.Tensor, rpc: Rpc) -> None:
    expected, received = math.prod(spool.shape) * spool.dtype.itemsize, 0
    data = decode(weight).tobytes() if codec.uses_values(weight) else weight.data
    while (received := received + len(data)) <= expected:
        if data:
            await asyncio.to_thread(spool.append, data)
        message = await _next(rpc)
        if message is None:
            break
        if message.HasField("header"):
            raise InvalidRequest("expected the weight's bytes, got a second header")
        data = message.weight_data
    if received != expected:
        got = f"at least {received}" if received > expected else received
        raise InvalidRequest(f"expected {expected} bytes for a weight of shape {spool.shape}, got {got}")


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
    bias = _vector("the bias", header.bias, out_features, (), (1,)) if header.HasField("bias") else None
    vectors = {
        name: _vector(f"the vector {quote(name)}", tensor, out_features)
        for name, tensor in header.vectors.items()
    }
    return LayerSpec(header.name, spool, bias, vectors, epilogue, _PRECISIONS[header.precision])


def _vector(role: str, tensor: pb.Tensor, size: int, *other_shapes: tuple[int, ...]) -> torch.Tensor:
    try:
        array = decode(tensor)
    except codec.CodecError as error:
        raise InvalidRequest(f"{role}: {error}") from None
    if array.dtype not in TORCH_DTYPES:
        raise InvalidRequest(f"{role} must be float32, float16 or bfloat16, got {array.dtype}")
    if size == 1 and array.size == 1:
        array = array.reshape(1)
    if array.shape not in ((size,), *other_shapes):
        raise InvalidRequest(
            f"{role} must have shape ({size},), one value for each output; got {array.shape}"
        )
    return torch.from_numpy(array.astype(np.float32))

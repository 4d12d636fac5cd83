"""Fuseline's callers, in each style. Only a child process imports this, once it has chosen its tree."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import grpc
import numpy as np

from benchmarks.comparison.cases import Run
from benchmarks.comparison.layers import Array
from benchmarks.comparison.workloads import Workload
from fuseline import AsyncClient, Client
from fuseline.v1 import fuseline_pb2, fuseline_pb2_grpc

_CALL_SECONDS = 30


async def connect(
    address: str, run: Run, workload: Workload, inputs: list[Array], stack: AsyncExitStack
) -> list[Callable[[], Any]]:
    """For each input, the call that its caller repeats. In the async style, a call gives an awaitable."""
    if run.style == "stubs":
        return [_stub_call(address, workload, x, stack) for x in inputs]
    options = {"timeout": _CALL_SECONDS, "transport": "grpc" if run.transport == "grpc" else "shm"}
    if run.style == "async":
        clients = [await stack.enter_async_context(AsyncClient(address, **options))] * len(inputs)
    elif run.style == "shared":
        clients = [stack.enter_context(Client(address, **options))] * len(inputs)
    else:
        clients = [stack.enter_context(Client(address, **options)) for _ in inputs]
    return [_client_call(client, run, workload, x) for client, x in zip(clients, inputs, strict=True)]


def _client_call(client: Client | AsyncClient, run: Run, workload: Workload, x: Array) -> Callable[[], Any]:
    if workload.epilogue is None:
        return partial(client.matvec, workload.name, x[0])
    if run.transport != "in-place":
        return partial(client.dense, workload.name, x)
    shared = client.empty(x.shape)
    shared[...] = x
    return partial(client.dense, workload.name, shared, out=client.empty((len(x), workload.out_features)))


def _stub_call(address: str, workload: Workload, x: Array, stack: AsyncExitStack) -> Callable[[], Array]:
    # Without a pool of its own, a channel shares its connection with the process's other channels.
    channel = stack.enter_context(grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]))
    stub = fuseline_pb2_grpc.FuselineStub(channel)

    def call() -> Array:
        tensor = fuseline_pb2.Tensor(dtype=fuseline_pb2.DATA_TYPE_FLOAT32, shape=x.shape, data=x.tobytes())
        request = fuseline_pb2.DenseLayerRequest(layer=workload.name, input=tensor)
        output = stub.DenseLayer(request, timeout=_CALL_SECONDS).output
        return np.frombuffer(output.data, np.float32).reshape(output.shape)

    return call

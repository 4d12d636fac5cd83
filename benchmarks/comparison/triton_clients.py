"""Triton's callers, in each set-up."""

import mmap
import os
import queue
import uuid
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc as triton

from benchmarks.comparison.cases import Run
from benchmarks.comparison.layers import Array
from benchmarks.comparison.workloads import Workload

_CALL_SECONDS = 30
_CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", triton.MAX_GRPC_MESSAGE_SIZE),
    ("grpc.max_receive_message_length", triton.MAX_GRPC_MESSAGE_SIZE),
    # Without a pool of its own, a channel shares its connection with the process's other channels.
    ("grpc.use_local_subchannel_pool", 1),
]


async def connect(
    address: str, run: Run, workload: Workload, inputs: list[Array], stack: AsyncExitStack
) -> list[Callable[[], Array]]:
    """For each input, the call that its caller repeats."""
    if run.style == "shared":
        connections = [_Connection(address, run, stack)] * len(inputs)
    else:
        connections = [_Connection(address, run, stack) for _ in inputs]
    return [each.bind(x, workload.out_features) for each, x in zip(connections, inputs, strict=True)]


class _Connection:
    def __init__(self, address: str, run: Run, stack: AsyncExitStack) -> None:
        self._run, self._stack = run, stack
        self._client = triton.InferenceServerClient(address, channel_args=_CHANNEL_OPTIONS)
        stack.enter_context(self._client)
        self._replies: dict[str, queue.SimpleQueue[Any]] = {}
        if run.rpc == "stream":
            self._client.start_stream(self._deliver)

    def bind(self, x: Array, out_features: int) -> Callable[[], Array]:
        source, target = triton.InferInput("x", x.shape, "FP32"), triton.InferRequestedOutput("y")
        infer = self._rpc(source, target)

        def over_grpc() -> Array:
            source.set_data_from_numpy(x)
            return infer().as_numpy("y")

        if self._run.transport == "grpc":
            return over_grpc
        shared_x, shared_y = self._share(source, x.shape), self._share(target, (len(x), out_features))
        shared_x[...] = x

        def over_shared_memory() -> Array:
            if self._run.transport == "shm":
                np.copyto(shared_x, x)
            infer()
            return shared_y  # read in place, where Fuseline gives an array that the caller may keep

        return over_shared_memory

    def _rpc(self, source: Any, target: Any) -> Callable[[], Any]:
        client, model, inputs, outputs = self._client, self._run.model, [source], [target]
        if self._run.rpc == "unary":
            return partial(client.infer, model, inputs, outputs=outputs, client_timeout=_CALL_SECONDS)
        caller = str(len(self._replies))
        replies = self._replies[caller] = queue.SimpleQueue()

        def on_stream() -> Any:
            client.async_stream_infer(model, inputs, outputs=outputs, request_id=caller)
            if isinstance(reply := replies.get(timeout=_CALL_SECONDS), Exception):
                raise reply
            return reply

        return on_stream

    def _deliver(self, result: Any, error: Exception | None) -> None:
        if error is None:
            self._replies[result.get_response().id].put(result)
        else:
            for replies in self._replies.values():
                replies.put(error)

    def _share(self, tensor: Any, shape: tuple[int, ...]) -> Array:
        name, size = f"fuseline_peer_{uuid.uuid4().hex}", 4 * shape[0] * shape[1]
        path = Path("/dev/shm", name)
        with path.open("x+b") as file:
            try:
                # A full /dev/shm then raises here, instead of killing Triton with SIGBUS.
                os.posix_fallocate(file.fileno(), 0, size)
                self._client.register_system_shared_memory(name, f"/{name}", size)
            finally:
                path.unlink()
            memory = mmap.mmap(file.fileno(), size)
        self._stack.callback(self._client.unregister_system_shared_memory, name)
        tensor.set_shared_memory(name, size)
        return np.ndarray(shape, np.float32, memory)

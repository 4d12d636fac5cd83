"""Each side's client. `connect` yields `bind`, which turns one caller's input into a call that it repeats."""

import contextlib
import queue
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import numpy as np

from benchmarks.comparison import echo
from benchmarks.comparison.workloads import Run, Workload
from fuseline import Client
from fuseline.codec import Array

Call = Callable[[], Array]

_CALL_SECONDS = 20


@contextlib.contextmanager
def _fuseline(address: str, run: Run, workload: Workload) -> Iterator[Callable[[Array], Call]]:
    with Client(address, _CALL_SECONDS, transport="grpc" if run.road == "grpc" else "shm") as client:

        def bind(x: Array) -> Call:
            method, shape = client.dense, (workload.rows, workload.out_features)
            if workload.epilogue is None:
                method, x, shape = client.matvec, x[0], shape[1:]
            if run.road != "in-place":
                return partial(method, workload.name, x)
            shared = client.empty(x.shape)
            shared[...] = x
            return partial(method, workload.name, shared, out=client.empty(shape))

        yield bind


@contextlib.contextmanager
def _triton(address: str, run: Run, workload: Workload) -> Iterator[Callable[[Array], Call]]:
    import tritonclient.grpc as triton

    with contextlib.ExitStack() as stack:
        client = stack.enter_context(triton.InferenceServerClient(address))

        def share(tensor: Any, shape: tuple[int, ...]) -> Array:
            memory = SharedMemory(create=True, size=4 * shape[0] * shape[1])
            client.register_system_shared_memory(memory.name, f"/{memory.name}", memory.size)
            memory.unlink()
            stack.callback(lambda: client.unregister_system_shared_memory(memory.name))
            tensor.set_shared_memory(memory.name, memory.size)
            return np.ndarray(shape, np.float32, memory.buf)

        def open_stream(inputs: list[Any]) -> Callable[[], Any]:
            own, replies = stack.enter_context(triton.InferenceServerClient(address)), queue.SimpleQueue()
            own.start_stream(lambda result, error: replies.put(error or result))

            def infer() -> Any:
                own.async_stream_infer(run.setup, inputs)
                if isinstance(reply := replies.get(timeout=_CALL_SECONDS), Exception):
                    raise reply
                return reply

            return infer

        def bind(x: Array) -> Call:
            source, target = triton.InferInput("x", x.shape, "FP32"), triton.InferRequestedOutput("y")
            infer = partial(client.infer, run.setup, [source], outputs=[target], client_timeout=_CALL_SECONDS)
            if run.road == "stream":
                infer = open_stream([source])

            def over_grpc() -> Array:
                source.set_data_from_numpy(x)
                return infer().as_numpy("y")

            if run.road in ("grpc", "stream"):
                return over_grpc
            shared_x, shared_y = share(source, x.shape), share(target, (len(x), workload.out_features))
            shared_x[...] = x

            def over_shared_memory() -> Array:
                if run.road == "shm":
                    np.copyto(shared_x, x)
                infer()
                return shared_y  # read in place, where Fuseline's time includes the copy out

            return over_shared_memory

        yield bind


CONNECT = {"fuseline": _fuseline, "triton": _triton, "echo": echo.connect}

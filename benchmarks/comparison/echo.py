"""The floor: a grpcio server that returns raw bytes on open streams, with no model and no protobuf."""

import asyncio
import contextlib
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import grpc
import uvloop

from benchmarks.comparison.workloads import Run, Workload
from fuseline.codec import Array

_CHUNK_BYTES = 2 << 20
_CONNECTIONS = 4
_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]


def serve(reply_share: float, pipe: Connection) -> None:
    """Answer each message with that share of its bytes. The port goes down `pipe`."""

    async def echo(_: object, context: Any) -> None:
        while isinstance(data := await context.read(), bytes):
            await context.write(data[: int(len(data) * reply_share)])

    async def run() -> None:
        handlers = {"Echo": grpc.stream_stream_rpc_method_handler(echo)}
        server = grpc.aio.server(options=_OPTIONS)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("echo", handlers)])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        pipe.send(port)
        await asyncio.Event().wait()

    uvloop.run(run())


@contextlib.contextmanager
def connect(address: str, _run: Run, _workload: Workload) -> Iterator[Callable[[Array], Callable[[], None]]]:
    """Sends an input's bytes, cut beforehand into chunks, over a few connections."""
    with ThreadPoolExecutor(_CONNECTIONS) as pool, contextlib.ExitStack() as stack:

        def open_stream(chunks: list[bytes]) -> Callable[[], None]:
            outgoing = queue.SimpleQueue()
            channel = stack.enter_context(grpc.insecure_channel(address, _OPTIONS))
            replies = channel.stream_stream("/echo/Echo")(iter(outgoing.get, None))
            stack.callback(outgoing.put, None)

            def exchange() -> None:
                for chunk in chunks:
                    outgoing.put(chunk)
                for _ in chunks:
                    next(replies)

            return exchange

        def bind(x: Array) -> Callable[[], None]:
            data = x.data.cast("B")
            chunks = [bytes(data[at : at + _CHUNK_BYTES]) for at in range(0, len(data), _CHUNK_BYTES)]
            first, *others = [open_stream(chunks[n::_CONNECTIONS]) for n in range(len(chunks))[:_CONNECTIONS]]

            def call() -> None:
                running = [pool.submit(exchange) for exchange in others]
                first()
                for future in running:
                    future.result()

            return call

        yield bind

"""The asyncio client."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, Self

import grpc

from fuseline.codec import Array
from fuseline.operands import Layers, Operands, Version
from fuseline.records import LayerInfo, ServerInfo
from fuseline.roads.endpoint import time_left
from fuseline.roads.router import Transport
from fuseline.session import Session
from fuseline.upload import Upload
from fuseline.v1 import fuseline_pb2 as pb


class AsyncClient:
    """`Client`, with each method a coroutine. Cancelling one withdraws that call alone.

    Its I/O and its large copies run on threads of its own, so it is tied to no event loop.
    """

    def __init__(
        self,
        target: str = "localhost:50051",
        timeout: float | None = 60,
        token: str | None = None,
        tls: bool | grpc.ChannelCredentials | None = None,
        transport: Transport = "auto",
    ) -> None:
        self._session = Session(target, timeout, token, tls, transport)
        self._session.close_with(self)

    @property
    def transport(self) -> Literal["grpc", "shm"]:
        """The road that calls take. While the client is not connected, this blocks to find out."""
        return self._session.transport()

    async def matvec(
        self,
        layer: str,
        v: Any,
        *,
        dtype: Any = None,
        out: Any = None,
        version: Version = None,
        timeout: float | None = None,
    ) -> Any:
        operands = Operands(pb.METHOD_MAT_VEC, layer, v, version=version, dtype=dtype, out=out)
        return await self._call(operands, timeout)

    async def dense(
        self,
        layer: Layers,
        x: Any,
        *,
        dtype: Any = None,
        out: Any = None,
        version: Version = None,
        timeout: float | None = None,
    ) -> Any:
        operands = Operands(pb.METHOD_DENSE_LAYER, layer, x, version=version, dtype=dtype, out=out)
        return await self._call(operands, timeout)

    async def top_k(
        self, layer: Layers, x: Any, k: int, *, version: Version = None, timeout: float | None = None
    ) -> tuple[Any, Any]:
        values, indices = await self._call(Operands(pb.METHOD_TOP_K, layer, x, version=version, k=k), timeout)
        return values, indices

    async def empty(
        self, shape: int | Sequence[int], dtype: Any = "float32", *, timeout: float | None = None
    ) -> Array:
        return await asyncio.to_thread(self._session.empty, shape, dtype, timeout)

    async def put_layer(
        self,
        name: str,
        weight: Any,
        bias: Any = None,
        epilogue: str = "y",
        vectors: Mapping[str, Any] | None = None,
        precision: str = "high",
        replace: bool = False,
        *,
        progress: Callable[[int], object] | None = None,
        timeout: float | None = None,
    ) -> LayerInfo:
        """As `Client.put_layer`. `weight` is sliced, and `progress` called, on another thread."""
        wanted: Future[None] = Future()
        upload = Upload(name, weight, bias, epilogue, vectors, precision, replace)
        try:
            return await asyncio.to_thread(self._session.put_layer, upload, progress, timeout, wanted)
        finally:
            wanted.cancel()

    async def delete_layer(self, name: str, *, timeout: float | None = None) -> None:
        await asyncio.to_thread(self._session.delete_layer, name, timeout)

    async def layers(self, *, timeout: float | None = None) -> list[LayerInfo]:
        return await asyncio.to_thread(self._session.layers, timeout)

    async def server_info(self, *, timeout: float | None = None) -> ServerInfo:
        return await asyncio.to_thread(self._session.server_info, timeout)

    async def health(self, *, timeout: float | None = None) -> bool:
        return await asyncio.to_thread(self._session.health, timeout)

    async def close(self) -> None:
        await asyncio.to_thread(self._session.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _call(self, operands: Operands, timeout: float | None) -> Any:
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def finished() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits
                loop.call_soon_threadsafe(done.set)

        call = self._session.start(operands, timeout, finished, blocking=False)
        try:
            async with asyncio.timeout(time_left(call.deadline)):
                await done.wait()
        except TimeoutError:
            self._session.expire(call)
        except BaseException:
            self._session.withdraw(call)
            raise
        return call.result()

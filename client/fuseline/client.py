"""The blocking client."""

import threading
from collections.abc import Callable, Mapping, Sequence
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


class Client:
    """Calls a Fuseline server, or its replicas. It connects at first use, and threads may share it.

    Args:
        target: `host:port`, or any gRPC target, such as `dns:///name:port`.
        timeout: Seconds allowed for each call that gives none of its own. `math.inf` is no limit.
        token: A bearer token.
        tls: True to trust the usual roots, or credentials of your own.
        transport: "auto" uses shared memory where it can be had, "grpc" never does, and "shm" raises
            where it cannot.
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
        """The road that calls take. Asking connects, if the client has not yet."""
        return self._session.transport()

    def matvec(
        self,
        layer: str,
        v: Any,
        *,
        dtype: Any = None,
        out: Any = None,
        version: Version = None,
        timeout: float | None = None,
    ) -> Any:
        """`W·v`, without bias or epilogue: `(in,)` gives `(out,)`, and `(in, 1)` gives `(out, 1)`."""
        return self._call(
            Operands(pb.METHOD_MAT_VEC, layer, v, version=version, dtype=dtype, out=out), timeout
        )

    def dense(
        self,
        layer: Layers,
        x: Any,
        *,
        dtype: Any = None,
        out: Any = None,
        version: Version = None,
        timeout: float | None = None,
    ) -> Any:
        """Apply a layer, or a chain of layers, to `x`: `(..., in)` gives `(..., out)`.

        An array gives an array, and a tensor a tensor on its own device. The result has `x`'s dtype
        unless `dtype` or `out` says otherwise. With `version`, which for a chain is a list, the call
        fails if a layer has changed.
        """
        operands = Operands(pb.METHOD_DENSE_LAYER, layer, x, version=version, dtype=dtype, out=out)
        return self._call(operands, timeout)

    def top_k(
        self, layer: Layers, x: Any, k: int, *, version: Version = None, timeout: float | None = None
    ) -> tuple[Any, Any]:
        """`dense`, then each row's `k` largest values (float32, descending) and their int64 indices."""
        values, indices = self._call(Operands(pb.METHOD_TOP_K, layer, x, version=version, k=k), timeout)
        return values, indices

    def empty(
        self, shape: int | Sequence[int], dtype: Any = "float32", *, timeout: float | None = None
    ) -> Array:
        """An array that the server reads and writes in place, where it can; else an ordinary one."""
        return self._session.empty(shape, dtype, timeout)

    def put_layer(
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
        """Upload a layer, which serves once this returns.

        `weight` is `(out, in)`. Anything with a `shape` and row slices will do, such as a memory map:
        it is read once, in order, a few MiB at a time. `progress` gets each count of weight bytes sent.
        """
        upload = Upload(name, weight, bias, epilogue, vectors, precision, replace)
        return self._session.put_layer(upload, progress, timeout)

    def delete_layer(self, name: str, *, timeout: float | None = None) -> None:
        self._session.delete_layer(name, timeout)

    def layers(self, *, timeout: float | None = None) -> list[LayerInfo]:
        """The layers being served, sorted by name."""
        return self._session.layers(timeout)

    def server_info(self, *, timeout: float | None = None) -> ServerInfo:
        return self._session.server_info(timeout)

    def health(self, *, timeout: float | None = None) -> bool:
        """False while the server starts or drains. It raises if the server cannot be reached."""
        return self._session.health(timeout)

    def close(self) -> None:
        """Fail the calls in flight and disconnect. Results and `empty` arrays stay valid."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, operands: Operands, timeout: float | None) -> Any:
        running = threading.Lock()
        running.acquire()
        call = self._session.start(operands, timeout, running.release, blocking=True)
        try:
            left = time_left(call.deadline)
            if not running.acquire(timeout=-1 if left is None else left):
                self._session.expire(call)
        except BaseException:
            self._session.withdraw(call)
            raise
        return call.result()

"""All that Client and AsyncClient do, except for waiting on a call."""

import math
import numbers
import operator
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Literal

import grpc
import numpy as np

from fuseline import arrays
from fuseline.codec import Array
from fuseline.errors import (
    DeadlineExceededError,
    FuselineError,
    InvalidArgumentError,
    closed_error,
    error_for,
)
from fuseline.forks import GATE
from fuseline.operands import Operands, checked_name
from fuseline.records import LayerInfo, ServerInfo
from fuseline.roads.attachment import Outcome
from fuseline.roads.call import Call
from fuseline.roads.endpoint import Endpoint, time_left
from fuseline.roads.express import Express, SmallCall
from fuseline.roads.local import LocalConnection
from fuseline.roads.plan import SMALL_BYTES
from fuseline.roads.router import Router, Transport
from fuseline.upload import Upload

# Longer timeouts overflow the clocks of locks and of gRPC, and mean "never" anyway.
_LONGEST_TIMEOUT = 1e8


class Session:
    def __init__(
        self,
        target: str,
        timeout: float | None,
        token: str | None,
        tls: bool | grpc.ChannelCredentials | None,
        transport: Transport,
    ) -> None:
        if transport not in ("auto", "grpc", "shm"):
            raise InvalidArgumentError(f"expected transport to be 'auto', 'grpc' or 'shm', got {transport!r}")
        self._timeout = math.inf if timeout is None else _seconds(timeout)
        self._new_router = partial(Router, Endpoint.of(target, token, tls), transport)
        self._router = self._new_router()
        self._express = Express(self._router)
        self._inherited: list[Router] = []
        self._closed = self._warned = False
        GATE.enrol(self)

    def close_with(self, owner: object) -> None:
        """Close when `owner` is collected, or at exit."""
        weakref.finalize(owner, self._close_unattended)

    def start(
        self, operands: Operands, timeout: float | None, finished: Callable[[], None], *, blocking: bool
    ) -> Call | SmallCall:
        if operands.narrowed and not self._warned:
            self._warned = True
            warnings.warn("float64 input is sent as float32, and the result is float32", stacklevel=4)
        deadline = self._deadline(timeout)
        if small := self._express.start(operands, deadline, finished, blocking=blocking):
            return small
        call = Call(self._router, operands, deadline, finished)
        call.start()
        return call

    def expire(self, call: Call | SmallCall) -> None:
        call.fail(DeadlineExceededError("the call's timeout passed before its answer came"))

    def withdraw(self, call: Call | SmallCall) -> None:
        call.fail(FuselineError("the call was cancelled", grpc.StatusCode.CANCELLED))
        call.settle()

    def put_layer(
        self,
        upload: Upload,
        progress: Callable[[int], object] | None,
        timeout: float | None,
        wanted: Future[None] | None = None,
    ) -> LayerInfo:
        """Another thread may cancel `wanted` to abandon the upload."""
        deadline, control = self._deadline(timeout), self._router.control
        limit = control.server_info(deadline).limits.max_message_bytes
        layer = control.put_layer(upload.requests(limit, progress), deadline, wanted or Future())
        self._router.layouts.clear()
        return LayerInfo._from_message(layer)

    def delete_layer(self, name: str, timeout: float | None) -> None:
        self._router.control.delete_layer(checked_name(name), self._deadline(timeout))

    def layers(self, timeout: float | None) -> list[LayerInfo]:
        return [
            LayerInfo._from_message(each) for each in self._router.control.layers(self._deadline(timeout))
        ]

    def server_info(self, timeout: float | None) -> ServerInfo:
        return ServerInfo._from_message(self._router.control.server_info(self._deadline(timeout)))

    def health(self, timeout: float | None) -> bool:
        return self._router.control.serving(self._deadline(timeout))

    def transport(self) -> Literal["grpc", "shm"]:
        return "grpc" if self._local(self._deadline(None)) is None else "shm"

    def empty(self, shape: int | Sequence[int], dtype: Any, timeout: float | None) -> Array:
        deadline, kind = self._deadline(timeout), arrays.float_dtype(dtype, "dtype")
        sizes = _sizes(shape)
        size = math.prod(sizes) * kind.itemsize
        local = self._local(deadline)
        if local is not None and size > SMALL_BYTES:
            try:
                return local.regions.lend(size, time_left(deadline)).view(kind).reshape(sizes)
            except FuselineError:
                if self._router.attachment is not None and self._router.attachment.required:
                    raise
        return np.empty(sizes, kind)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._router.close()

    def disconnect(self) -> None:
        self._router.disconnect()

    def forked(self) -> None:
        """Start afresh. The old connections are the parent's, so they are neither used nor closed."""
        if self._router.attachment is not None:
            self._router.attachment.disown()
        self._inherited.append(self._router)
        self._router = self._new_router()
        self._express = Express(self._router)

    def _close_unattended(self) -> None:
        if self._closed:
            return
        if threading.main_thread().is_alive():
            # The collector may have interrupted a thread that holds one of the locks that closing takes.
            threading.Thread(target=self.close, name="fuseline-close", daemon=True).start()
        else:
            self.close()

    def _local(self, deadline: float) -> LocalConnection | None:
        attachment = self._router.attachment
        if attachment is None:
            return None
        outcomes: SimpleQueue[Outcome] = SimpleQueue()
        attachment.resolve(outcomes.put, patient=True)
        try:
            outcome = outcomes.get(timeout=time_left(deadline))
        except Empty:
            outcome = DeadlineExceededError("the timeout passed before the server offered shared memory")
        if isinstance(outcome, LocalConnection):
            return outcome
        if attachment.required:
            raise error_for(outcome.code, str(outcome))
        return None

    def _deadline(self, timeout: float | None) -> float:
        """Every operation starts here, so this is also where a closed client says so."""
        if self._closed:
            raise closed_error()
        seconds = self._timeout if timeout is None else _seconds(timeout)
        if not seconds:
            # gRPC rounds a timeout up to a millisecond, in which a near server can answer.
            raise DeadlineExceededError("the timeout is not above 0 s, so nothing was sent")
        return time.monotonic() + seconds


def _seconds(timeout: float) -> float:
    if not isinstance(timeout, numbers.Real) or math.isnan(timeout):
        raise InvalidArgumentError(f"expected the timeout to be a number of seconds, got {timeout!r}")
    return math.inf if timeout > _LONGEST_TIMEOUT else max(float(timeout), 0.0)


def _sizes(shape: int | Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
        if min(sizes, default=0) >= 0 and math.prod(sizes) < 1 << 56:
            return sizes
    except TypeError:
        pass
    raise InvalidArgumentError(f"expected the shape of an array, got {shape!r}")

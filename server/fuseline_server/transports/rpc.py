"""What all RPCs with one reply have in common: the token, the status and the count."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from fuseline_server.engine.requests import Request, Result
from fuseline_server.errors import Cancelled, DeadlineExceeded, InvalidRequest, ServerError
from fuseline_server.transports.backend import Backend
from fuseline_server.transports.status import status_of

logger = logging.getLogger(__name__)

M = TypeVar("M", bound=Message)
T = TypeVar("T")

# A client's cancellation at its deadline can arrive just ahead of the server's own reading of it.
_DEADLINE_SLACK = 0.02
_LARGE_REPLY_BYTES = 64 << 10


class Rpc:
    """One call in progress."""

    def __init__(self, backend: Backend, context: grpc.aio.ServicerContext[bytes, bytes]) -> None:
        self.backend = backend
        self.context = context
        self.started = time.monotonic()
        remaining = context.time_remaining()
        self.deadline = float("inf") if remaining is None else self.started + remaining
        self.layer = ""
        """The layer that the call is counted under, once it is known."""
        self.method = ""
        """The method that it is counted under. A behaviour may name another than its handler's."""

    async def read_bytes(self) -> bytes | None:
        """The next message, or None if the client has sent its last."""
        data = await self.context.read()
        if not isinstance(data, bytes):
            # A caller that has left, or whose message gRPC refused as too large, reads like one that has
            # finished. Only sending something tells them apart.
            try:
                await self.context.send_initial_metadata(())
            except Exception:
                raise Cancelled("the caller has gone") from None
            return None
        return data

    async def read_first(self, kind: type[M]) -> M:
        data = await self.read_bytes()
        if data is None:
            raise InvalidRequest(f"expected a {kind.DESCRIPTOR.name} message, got none")
        return parse(kind, data)

    def compute(self, request: Request, reply: Callable[[Result], T]) -> "asyncio.Future[T]":
        """Submit to the engine. `reply` must copy what it needs, since the result's memory is reused."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        def answer(outcome: Result | ServerError) -> None:
            if future.cancelled():
                return
            if isinstance(outcome, ServerError):
                future.set_exception(outcome)
                return
            try:
                future.set_result(reply(outcome))
            except Exception as error:
                future.set_exception(error)

        request.deadline = self.deadline
        job = self.backend.engine.submit(request, answer)
        future.add_done_callback(lambda _: job.cancel())
        return future


def parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequest(f"the request is not a valid {kind.DESCRIPTOR.name} message") from None


Behaviour: TypeAlias = Callable[[Rpc], Awaitable[Message]]


def handler(backend: Backend, method: str, behaviour: Behaviour, *, writes: bool = False) -> Any:
    """A gRPC handler that is counted as `method`.

    It is registered as taking a stream, which is the same on the wire. gRPC would otherwise read a whole
    request into memory before anything could refuse it.
    """
    check = backend.access.check_write if writes else backend.access.check_read

    async def handle(_: object, context: grpc.aio.ServicerContext[bytes, bytes]) -> bytes:
        rpc = Rpc(backend, context)
        rpc.method = method
        code, message = grpc.StatusCode.OK, ""
        try:
            check(context.invocation_metadata())
            return _hold_until_sent(rpc, (await behaviour(rpc)).SerializeToString())
        except (Exception, asyncio.CancelledError) as error:
            code, message = status_of(error)
            if code is grpc.StatusCode.CANCELLED and time.monotonic() + _DEADLINE_SLACK > rpc.deadline:
                code, message = status_of(DeadlineExceeded("the call's deadline has passed"))
            logger.debug("call failed", extra={"method": method, "code": code.name, "cause": message})
            if isinstance(error, asyncio.CancelledError):
                raise
            # The frames hold the request, and would keep it until a collection.
            error.__traceback__ = None
        finally:
            backend.metrics.record(rpc.method, rpc.layer, code.name, time.monotonic() - rpc.started)
        context.set_code(code)
        context.set_details(message)
        return b""

    return grpc.stream_unary_rpc_method_handler(handle)


def _hold_until_sent(rpc: Rpc, reply: bytes) -> bytes:
    """Charge a large reply to the queue, so that callers who do not read cannot fill the memory."""
    size, admission = len(reply), rpc.backend.engine.admission
    if size >= _LARGE_REPLY_BYTES and (task := asyncio.current_task()) is not None:
        admission.hold(size)
        task.add_done_callback(lambda _: admission.unhold(size))
    return reply

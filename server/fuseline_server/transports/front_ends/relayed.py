"""A relayed RPC in the engine's process: its handler runs as gRPC would run it."""

import asyncio
import contextlib
import inspect
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NamedTuple, NoReturn, TypeAlias

import grpc
from google.protobuf.message import DecodeError

from fuseline_server.errors import InvalidRequest
from fuseline_server.transports.front_ends.arena import Arena
from fuseline_server.transports.front_ends.pipe import Frame, Pipe
from fuseline_server.transports.status import status_of

Requests: TypeAlias = asyncio.Queue[bytes | memoryview | None]


class Details(NamedTuple):
    method: str
    invocation_metadata: list[list[str]]


class RelayedContext:
    """As much of `grpc.aio.ServicerContext` as the handlers use."""

    def __init__(self, pipe: Pipe, metadata: list[list[str]], seconds: float | None) -> None:
        self.code, self.details = grpc.StatusCode.OK, ""
        self.requests: Requests = asyncio.Queue(1)
        self.takes_views = False
        """Whether `read` may return a large message as a view of pinned memory."""
        self._pipe = pipe
        self._metadata = metadata
        self._deadline = None if seconds is None else time.monotonic() + seconds
        self._reads = 0

    def invocation_metadata(self) -> list[list[str]]:
        return self._metadata

    def time_remaining(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0)

    async def read(self) -> bytes | memoryview | None:
        self._reads += 1
        if self._reads <= 2:
            await self._send(Frame.PULL, b"views" if self.takes_views else b"")
        return await self.requests.get()

    async def write(self, message: bytes) -> None:
        await self._send(Frame.MESSAGE, message)

    async def send_initial_metadata(self, _: object) -> None:
        """The front end has, before it reported the end of the requests."""

    def set_code(self, code: grpc.StatusCode) -> None:
        self.code = code

    def set_details(self, details: str) -> None:
        self.details = details

    async def abort(self, code: grpc.StatusCode, details: str) -> NoReturn:
        self.code, self.details = code, details
        raise grpc.aio.AbortError

    async def _send(self, kind: Frame, body: bytes) -> None:
        try:
            await self._pipe.send(kind, body)
        except OSError:
            raise asyncio.CancelledError from None


async def serve(pipe: Pipe, arena: Arena, find: Callable[[Details], Awaitable[Any]]) -> None:
    """Like gRPC's own task for an RPC, this one is cancelled if the caller leaves, and outlasts the reply."""
    with contextlib.closing(pipe), contextlib.suppress(OSError):
        method, seconds, metadata = json.loads((await pipe.receive())[1])
        handler = await find(Details(method, metadata))
        context = RelayedContext(pipe, metadata, seconds)
        listening = asyncio.create_task(_listen(pipe, arena, context.requests))
        if (task := asyncio.current_task()) is not None:
            listening.add_done_callback(lambda _: task.cancel())
        try:
            await _answer(handler, context)
            await pipe.send(Frame.STATUS, json.dumps([context.code.name, context.details]).encode())
            # The front end closes its end once the client has taken everything.
            while True:
                await context.requests.get()
        finally:
            listening.cancel()


async def _listen(pipe: Pipe, arena: Arena, requests: Requests) -> None:
    with contextlib.suppress(OSError):
        while True:
            kind, body = await pipe.receive()
            if kind == Frame.PLACED:
                await requests.put(arena.message(body, pipe.take_token()))
            else:
                await requests.put(None if kind == Frame.END else body)
            del body


async def _answer(handler: Any, context: RelayedContext) -> None:
    try:
        if handler is None:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, "Method not found!")
        serialize = handler.response_serializer or (lambda message: message)
        behaviour = (
            handler.unary_unary or handler.unary_stream or handler.stream_unary or handler.stream_stream
        )
        requests = _requests(handler, context)
        request = requests if handler.request_streaming else await anext(requests, None)
        if request is None:
            raise InvalidRequest("expected a message, got none")
        outcome = behaviour(request, context)
        if inspect.isasyncgen(outcome):
            async for reply in outcome:
                await context.write(serialize(reply))
        elif (reply := await outcome) is not None and context.code is grpc.StatusCode.OK:
            await context.write(serialize(reply))
    except grpc.aio.AbortError:
        pass
    except Exception as error:
        context.code, context.details = status_of(error)


async def _requests(handler: Any, context: RelayedContext) -> AsyncIterator[Any]:
    while (data := await context.read()) is not None:
        try:
            message = handler.request_deserializer(data)
        except DecodeError:
            raise InvalidRequest("the request is not a valid message of its method") from None
        yield message

"""The Stream RPC: small calls, several to a message, and the chunks of large ones."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, TypeAlias

import grpc

from fuseline_server.errors import ServerError
from fuseline_server.transports.backend import Backend
from fuseline_server.transports.exchange import Exchange
from fuseline_server.transports.front_ends.relayed import RelayedContext
from fuseline_server.transports.pieces import PinnedBuffers
from fuseline_server.transports.status import status_of

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"

# A balancer sees only new streams, so no stream may last.
_LIFETIME_SECONDS = 10.0


class StreamTransport:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._buffers = PinnedBuffers(backend.engine)

    def handlers(self) -> "dict[str, grpc.RpcMethodHandler[Any, Any]]":
        """With no serializers, gRPC passes the messages as bytes."""
        return {"Stream": grpc.stream_stream_rpc_method_handler(self._serve)}

    async def _serve(self, _: AsyncIterator[bytes], context: Context) -> None:
        backend = self._backend
        if isinstance(context, RelayedContext):
            context.takes_views = True
        try:
            backend.access.check_read(context.invocation_metadata())
            backend.engine.check_serving()
            await _OpenStream(backend, context, self._buffers).run()
        except ServerError as error:
            code, message = status_of(error)
            backend.metrics.record("Stream", "", code.name, 0.0)
            await context.abort(code, message)


class _OpenStream:
    """One task owns the reads, since a read that is cancelled or timed out would end the stream."""

    def __init__(self, backend: Backend, context: Context, buffers: PinnedBuffers) -> None:
        self._context = context
        self._has_replies = asyncio.Event()
        self._wrote = asyncio.Event()
        self._exchange = Exchange(
            backend, backend.settings.max_message_bytes, self._has_replies.set, buffers=buffers
        )

    async def run(self) -> None:
        duties = (self._read(), self._write(), self._exchange.run_out(_LIFETIME_SECONDS))
        tasks = [asyncio.create_task(duty) for duty in duties]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._exchange.close()
            for task in tasks:
                task.cancel()
        for error in [task.exception() for task in done if not task.cancelled()]:
            # gRPC's own errors say that the client has gone.
            if error is not None and not isinstance(error, grpc.aio.BaseError | asyncio.InvalidStateError):
                raise error

    async def _read(self) -> None:
        exchange, outbox = self._exchange, self._exchange.outbox
        while isinstance(data := await self._context.read(), bytes | memoryview):
            try:
                exchange.receive(data, pinned=isinstance(data, memoryview))
            except ServerError as error:
                # The frames of its tracebacks would keep the message until a garbage collection.
                error.__context__ = None
                raise error.with_traceback(None) from None
            finally:
                del data  # or the message would live until the next one comes
            while outbox.backed_up:
                await self._next_write()
        while exchange.jobs or outbox.unsent_bytes:
            await self._next_write()

    async def _next_write(self) -> None:
        self._wrote.clear()
        await self._wrote.wait()

    async def _write(self) -> None:
        outbox = self._exchange.outbox
        while True:
            data = outbox.take()
            self._wrote.set()
            if data is None:
                self._has_replies.clear()
                await self._has_replies.wait()
            else:
                await self._context.write(data)

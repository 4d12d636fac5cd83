"""One open stream of calls, whether gRPC or the Unix socket carries it."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial

from google.protobuf.message import DecodeError

from fuseline import _framing as framing
from fuseline.v1 import fuseline_pb2 as pb
from fuseline_server.errors import InvalidRequest, LimitExceeded
from fuseline_server.gateway.buffers import Buffer
from fuseline_server.gateway.dispatcher import Dispatcher, Job
from fuseline_server.gateway.native.calls import OPERATIONS, to_job
from fuseline_server.gateway.native.pieces import Pieces
from fuseline_server.gateway.scope import MAX_ID_LENGTH, MAX_TRACE_LENGTH, CallScope
from fuseline_server.ledger import STALL_SECONDS
from fuseline_server.models.plan import MATCH_BYTES

MAX_CALLS_IN_MESSAGE = 10_000
# More than any reply takes beside its payload: sixteen versions, or an error's message.
_REPLY_ROOM = 4096
# Replies join a message until it is this large. Clients in most languages refuse more than 4 MiB by default.
_FULL_MESSAGE_BYTES = 1 << 20
# From this size an output gets a message to itself, which saves copying it twice.
_LARGE_BYTES = 96 << 10
# The stream is not read while so much waits to be sent.
_BACKLOG_BYTES = 16 << 20
# A message that is arriving cannot be seen, so a stream on a slow link looks quiet.
_QUIET_SECONDS, _QUIET_SECONDS_WHILE_DRAINING = 600.0, 1.0


class Stream:
    """Unsent replies count against the server's queue, so slow readers cannot make its memory grow."""

    labels = ("", "", "")
    """The request id, traceparent and tracestate of calls that bring none."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        limit: int,
        regions: Mapping[int, Buffer] | None = None,
        crowded: bool = False,
    ) -> None:
        """`limit` is the largest message."""
        self.gateway, self._dispatcher, self._regions = dispatcher.gateway, dispatcher, regions
        self._max_output_bytes = limit - min(_REPLY_ROOM, limit // 4)
        self._full_bytes = min(limit, _FULL_MESSAGE_BYTES)
        self.calls: dict[int, CallScope] = {}
        self._messages: deque[tuple[bytes, int]] = deque()
        self._unreported: deque[list[CallScope]] = deque([[]])
        """The watched calls of each unsent message, and last those of the one being filled."""
        self._replies, self._payload, self._size = pb.StreamResponse(), list[bytes | memoryview](), 0
        self._unsent_bytes = self.writing_bytes = 0
        self._active = self._last_chunk = self._writing_since = -STALL_SECONDS
        self._has_replies, self._wrote, self._closed = asyncio.Event(), asyncio.Event(), False
        self._pieces = Pieces(self.gateway, limit if regions is None else 0)
        greeting = pb.Greeting(
            server_id=self.gateway.setup.server_id,
            max_message_bytes=limit,
            max_queue_bytes=self.gateway.ledger.max_bytes,
            max_queue_calls=self.gateway.ledger.max_calls,
            max_pieced_bytes=self._pieces.limit,
            crowded=crowded,
            gpu_uuid=b"" if regions is None else self.gateway.setup.device.uuid,
        )
        self._announce(pb.StreamResponse(greeting=greeting))

    async def run(
        self, read: Callable[[], Awaitable[object]], write: Callable[[bytes], Awaitable[None]], seconds: float
    ) -> bool:
        """Serve to the end, and say whether all was sent. The stream is retired after `seconds`."""
        tasks = [
            asyncio.create_task(duty) for duty in (self._read(read), self._write(write), self._age(seconds))
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for error in [task.exception() for task in done]:
                if error is not None:
                    raise error
            return not (self._unsent_bytes or self._pieces.size)
        finally:
            self._closed = True
            self._pieces.close()
            self.gateway.ledger.charge(-self._unsent_bytes)
            for task in tasks:
                task.cancel()
            for scope in self.calls.values():
                scope.cancel()
            while self.gateway.diagnosis is not None and self._unreported:
                self.gateway.diagnosis.report(self._unreported.popleft())

    async def receive(self, data: bytes) -> pb.StreamRequest:
        """Start and cancel the calls of a message. It raises only if the whole message is at fault."""
        try:
            payload, end = framing.unpack(data, message := pb.StreamRequest(), "payload"), 0
        except DecodeError:
            raise InvalidRequest("expected a StreamRequest, got bytes that do not parse as one") from None
        if len(calls := message.calls) > MAX_CALLS_IN_MESSAGE:
            raise LimitExceeded(f"a message holds at most {MAX_CALLS_IN_MESSAGE} calls, got {len(calls)}")
        pieces = self._pieces if message.pieced_bytes else None
        whole = pieces and await pieces.add(message, payload)
        (request_id, traceparent, tracestate), diagnosis = self.labels, self.gateway.diagnosis
        for call in calls:
            start, end, number = end, end + call.payload_bytes, call.id
            scope = CallScope(
                self.gateway, OPERATIONS.get(call.method, "Stream"), call.timeout_micros * 1e-6 or None
            )
            if label := call.request_id or request_id:
                scope.request_id = label[:MAX_ID_LENGTH]
            if diagnosis is not None:
                if label := (own := call.traceparent) or traceparent:
                    scope.traceparent = label[:MAX_TRACE_LENGTH]
                diagnosis.watch(scope)
                if scope.chosen and len(label := call.tracestate if own else tracestate) <= MAX_TRACE_LENGTH:
                    scope.tracestate = label
            try:
                if self.calls.setdefault(number, scope) is not scope:
                    raise InvalidRequest(f"the id {number} belongs to a call that has not been answered")
                source, size = (
                    pieces.take(scope, start, end) if pieces else (view := payload[start:end], len(view))
                )
                job = to_job(scope, call, source, size, self._regions)
                self._dispatcher.submit(job, self._max_output_bytes, partial(self._answer, number, scope))
            except Exception as error:
                self._answer(number, scope, None, error)
        if pieces and whole:
            pieces.close()
        for number in message.cancel:
            if number in self.calls:
                self.calls[number].cancel()
        if message.expect_call:
            self._dispatcher.expect()
        return message

    def reply(self, number: int, scope: CallScope, job: Job | None = None) -> None:
        """The job's outputs are copied, so their memory is free when this returns."""
        if self._closed:
            scope.report()
            return
        payload_bytes = sum(map(len, job.outputs)) if job else 0
        size = payload_bytes + 64 + (24 * len(job.plan.versions) if job else 4 * len(scope.message) + 32)
        if self._size and (payload_bytes >= _LARGE_BYTES or self._size + size > self._full_bytes):
            self._pack()
        if job is None:
            code, message = scope.code.value[0], scope.message
            self._replies.replies.add(id=number, code=code, message=message, request_id=scope.identify())
        else:
            plan = job.plan
            reply = self._replies.replies.add(
                id=number, versions=plan.versions, columns=job.k or plan.width, payload_bytes=payload_bytes
            )
            if plan.id_bytes:
                reply.string_ids = True
            if job.k and not job.rows:
                reply.inner_row_bytes = plan.output_row_bytes - job.k * MATCH_BYTES
            self._payload += job.outputs if payload_bytes >= _LARGE_BYTES else map(bytes, job.outputs)
        if scope.watched:
            self._unreported[-1].append(scope)
        self._size += size
        self._charge(size)
        if payload_bytes >= _LARGE_BYTES:
            self._pack()

    def _answer(self, number: int, scope: CallScope, job: Job | None, failure: Exception | None) -> None:
        self._active = now = time.monotonic()
        with scope:
            if failure is not None:
                raise failure
            if answered := not scope.cancelled and now <= scope.deadline:
                self.reply(number, scope, job)
        if failure is not None or not answered:
            self.reply(number, scope)
        if self.calls.get(number) is scope:
            del self.calls[number]
        if scope.chunk is not None and not scope.chunk.last:
            self._last_chunk = now

    async def _read(self, read: Callable[[], Awaitable[object]]) -> None:
        """One task owns the reads, since a read that is cancelled or timed out would end the stream."""
        while isinstance(data := await read(), bytes):
            await self.receive(data)
            del data  # or the message would live until the next one comes
            await self.gateway.engine.drain()  # it hears of every chunk, even a refused one
            while self._unsent_bytes > _BACKLOG_BYTES:
                await self._next_write()
        while self.calls or self._unsent_bytes:
            await self._next_write()

    async def _next_write(self) -> None:
        self._wrote.clear()
        await self._wrote.wait()

    async def _write(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        while True:
            if not (self._messages or self._size):
                self._has_replies.clear()
                await self._has_replies.wait()
            if not self._messages:
                self._pack()
            self._writing_since, self.writing_bytes = time.monotonic(), self._messages[0][1]
            await write(self._messages.popleft()[0])
            self._unsent_bytes -= self.writing_bytes
            self.gateway.ledger.charge(-self.writing_bytes)
            self.writing_bytes, sent = 0, self._unreported.popleft()
            if sent and self.gateway.diagnosis is not None:
                self.gateway.diagnosis.report(sent)
            self._wrote.set()

    async def _age(self, seconds: float) -> None:
        """Retire the stream after `seconds` or on a drain. Return when it is then quiet, or is not read."""
        gateway, retire_at, retired = self.gateway, time.monotonic() + seconds, False
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(gateway.changed.wait(), 0.1 if gateway.draining else 1.0)
            now = time.monotonic()
            waits = (self.writing_bytes, self._writing_since), (self._pieces.size, self._pieces.since)
            if any(size and gateway.ledger.overdue(size, now - since) for size, since in waits):
                return
            if retired:
                # A call that is half sent may be slow with its next chunk.
                brief = gateway.draining and now > self._last_chunk + STALL_SECONDS
                quiet = _QUIET_SECONDS_WHILE_DRAINING if brief else _QUIET_SECONDS
                if not (self.calls or self._unsent_bytes or self._pieces.size) and now > self._active + quiet:
                    return
            elif gateway.draining or now > retire_at:
                retired, self._active = True, now
                self._announce(pb.StreamResponse(retire=True))

    def _announce(self, message: pb.StreamResponse) -> None:
        self._messages.append((message.SerializeToString(), message.ByteSize()))
        self._unreported.insert(-1, [])
        self._charge(message.ByteSize())

    def _pack(self) -> None:
        self._messages.append((framing.pack(self._replies, self._payload, "payload"), self._size))
        self._replies, self._payload, self._size = pb.StreamResponse(), [], 0
        self._unreported.append([])

    def _charge(self, size: int) -> None:
        self._unsent_bytes += size
        self.gateway.ledger.charge(size)
        self._has_replies.set()

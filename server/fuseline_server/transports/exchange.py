"""The calls of one open stream, whether gRPC or the Unix socket carries it.

A call costs no task, future or timer: it goes to the engine as its message is read, and the engine's
callback puts its reply in the outbox.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from functools import partial

from google.protobuf.message import DecodeError
from grpc import StatusCode

from fuseline import framing
from fuseline.v1 import fuseline_pb2 as pb
from fuseline_server.engine.jobs import Job
from fuseline_server.engine.requests import Result
from fuseline_server.errors import CallAborted, InvalidRequest, LimitExceeded, ServerError, VersionMismatch
from fuseline_server.transports.backend import Backend
from fuseline_server.transports.outbox import HUGE_BYTES, REPLY_ROOM, Outbox
from fuseline_server.transports.pieces import MAX_PIECED_BYTES, Pieces, PinnedBuffers
from fuseline_server.transports.regions import Region, RegionTable
from fuseline_server.transports.status import status_of
from fuseline_server.transports.stream_calls import MAX_BUNDLE_ROWS, OPERATIONS, to_request

MAX_CALLS_IN_MESSAGE = 10_000

# A stream ends when its client has read nothing for this long, or when it is retired and this quiet.
_STALL_SECONDS = 30.0
_QUIET_SECONDS_WHILE_DRAINING = 1.0


class Exchange:
    def __init__(
        self,
        backend: Backend,
        limit: int,
        wake: Callable[[], object],
        regions: RegionTable | None = None,
        buffers: PinnedBuffers | None = None,
    ) -> None:
        """`limit` is the largest message, and `wake` is the outbox's. Without `buffers`, no pieces."""
        self.outbox = Outbox(backend.engine.admission, limit, wake)
        self.jobs: dict[int, Job] = {}
        self._backend = backend
        self._regions = regions
        self._buffers = buffers
        self._max_pieced_bytes = 0 if buffers is None else min(MAX_PIECED_BYTES, limit)
        self._pieces: Pieces | None = None
        self._max_output_bytes = limit - min(REPLY_ROOM, limit // 4)
        self._last_answer_time = time.monotonic()
        self._closed = False
        greeting = pb.Greeting(
            server_id=backend.server_id,
            max_message_bytes=limit,
            max_queue_bytes=backend.settings.max_queue_bytes,
            max_queue_calls=backend.settings.max_queue_calls,
            max_bundle_rows=MAX_BUNDLE_ROWS,
            max_pieced_bytes=self._max_pieced_bytes,
        )
        self.outbox.announce(pb.StreamResponse(greeting=greeting))

    def receive(self, data: bytes | memoryview, *, pinned: bool = False) -> pb.StreamRequest:
        """Start and cancel the calls of a message. It raises only if the whole message is at fault.

        `pinned` says that the GPU can read `data` in place, for as long as a view of it lives.
        """
        message = pb.StreamRequest()
        try:
            payload = framing.unpack(data, message)
        except DecodeError:
            raise InvalidRequest("expected a StreamRequest, got bytes that do not parse as one") from None
        calls = message.calls
        if len(calls) > MAX_CALLS_IN_MESSAGE:
            raise LimitExceeded(f"a message holds at most {MAX_CALLS_IN_MESSAGE} calls, got {len(calls)}")
        if not message.pieced_bytes:
            # A payload that was not the first field has been copied out of the message.
            self._start_all(calls, payload, pinned and payload.obj is memoryview(data).obj, None)
        else:
            pieces = self._pieces or Pieces(message.pieced_bytes, self._max_pieced_bytes, self._buffers)
            self._pieces = pieces
            if pieces.add(message, payload):
                self._pieces = None
                self._start_all(calls, pieces.payload, pieces.pinned, pieces)
                pieces.let_go()
        for number in message.cancel:
            if number in self.jobs:
                self.jobs[number].cancel()
        self._backend.engine.flush()
        return message

    async def run_out(self, lifetime: float) -> None:
        """Retire the stream after `lifetime` seconds or on drain, and return when it should be cut off."""
        draining, outbox = self._backend.draining, self.outbox
        retire_at, retired = time.monotonic() + lifetime, False
        while True:
            if retired and draining.is_set():
                await asyncio.sleep(0.1)
            else:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(draining.wait(), 1.0)
            now = time.monotonic()
            if outbox.unsent_bytes and now - outbox.progress_time > _STALL_SECONDS:
                return
            if retired:
                quiet = _QUIET_SECONDS_WHILE_DRAINING if draining.is_set() else _STALL_SECONDS
                if not (self.jobs or outbox.unsent_bytes) and now - self._last_answer_time > quiet:
                    return
            elif draining.is_set() or now > retire_at:
                retired, self._last_answer_time = True, now
                outbox.announce(pb.StreamResponse(retire=True))

    def close(self) -> None:
        """The client has gone, so its waiting calls are dropped unrun."""
        self._closed = True
        self.outbox.close()
        if self._pieces is not None:
            self._pieces.let_go()
        for job in self.jobs.values():
            job.cancel()

    def _start_all(
        self, calls: Iterable[pb.Call], payload: memoryview, pinned: bool, pieces: Pieces | None
    ) -> None:
        now, offset = time.monotonic(), 0
        for call in calls:
            start, offset = offset, offset + call.payload_bytes
            try:
                self._start(call, payload[start:offset], pinned, pieces, now)
            except Exception as error:
                stale = isinstance(error, VersionMismatch) and call.restartable
                self._refuse(call, now, CallAborted(str(error)) if stale else error)

    def _start(
        self, call: pb.Call, payload: memoryview, pinned: bool, pieces: Pieces | None, now: float
    ) -> None:
        number = call.id
        if number in self.jobs:
            raise InvalidRequest(f"the id {number} belongs to a call that has not been answered")
        request, regions = to_request(call, payload, now, self._regions)
        held: list[Region | Pieces] = [*regions]
        request.input_pinned = pinned or request.input_shared
        if pieces is not None and pinned:
            held.append(pieces)
        request.max_output_bytes = self._max_output_bytes
        reply = pb.Reply(id=number)
        job = self._backend.engine.submit(request, partial(self._finish, call, reply, held, now))
        self.jobs[number] = job
        if not job.rows:
            reply.inner_row_bytes = job.plan.inner_row_bytes
        for memory in held:
            memory.hold()

    def _finish(
        self,
        call: pb.Call,
        reply: pb.Reply,
        held: list[Region | Pieces],
        started: float,
        outcome: Result | ServerError,
    ) -> None:
        del self.jobs[reply.id]
        self._last_answer_time = now = time.monotonic()
        for memory in held:
            memory.let_go()
        if not isinstance(outcome, Result):
            self._refuse(call, started, outcome)
        elif self._closed:
            self._record(call, "CANCELLED", now - started)
        else:
            reply.versions.extend(outcome.versions)
            reply.columns = outcome.outputs[0].shape[-1]
            if held and call.HasField("output"):
                self.outbox.add(reply)
            else:
                self._send_outputs(reply, outcome)
            self._record(call, "OK", now - started)

    def _send_outputs(self, reply: pb.Reply, result: Result) -> None:
        """They go in reverse, since the protocol puts top-k's indices first."""
        size = reply.payload_bytes = sum([output.nbytes for output in result.outputs])
        if size < HUGE_BYTES:
            self.outbox.add(reply, result.outputs[::-1])
        else:
            release = result.keep()
            self.outbox.add_kept(reply, result.outputs[::-1], release)

    def _refuse(self, call: pb.Call, started: float, error: Exception) -> None:
        code, message = status_of(error)
        now, micros = time.monotonic(), call.timeout_micros
        # The client cancels a call whose time is up, and its clock runs a little ahead of this one.
        if code is StatusCode.CANCELLED and micros and now - started > 0.9e-6 * micros:
            code = StatusCode.DEADLINE_EXCEEDED
        if not self._closed:
            self.outbox.add(pb.Reply(id=call.id, code=code.value[0], message=message))
        # An aborted call starts again, and is counted when it ends.
        if code is not StatusCode.ABORTED:
            self._record(call, code.name, now - started)

    def _record(self, call: pb.Call, code: str, seconds: float) -> None:
        method, layers = OPERATIONS.get(call.method, "Stream"), call.layers
        layer = layers[0] if layers else ""
        if call.HasField("chunk"):
            self._backend.metrics.record_chunk(call.chunk.key, call.chunk.last, method, layer, code, seconds)
        else:
            for _ in range(min(call.bundled, MAX_BUNDLE_ROWS) or 1):
                self._backend.metrics.record(method, layer, code, seconds)

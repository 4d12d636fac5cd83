"""The replies of one stream that have not been sent yet."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence

from fuseline import codec, framing
from fuseline.v1 import fuseline_pb2 as pb
from fuseline_server.engine.admission import Admission
from fuseline_server.engine.requests import Array

# Replies join a message until it is this large. Clients in most languages refuse more than 4 MiB by default.
_FULL_MESSAGE_BYTES = 1 << 20
# From this size an output gets a message to itself, which saves copying it twice.
_LARGE_BYTES = 96 << 10
# From this size it is copied on another thread, since gRPC's own copies keep the event loop busy.
HUGE_BYTES = 1 << 20
# The stream is not read while so much waits.
_BACKLOG_BYTES = 16 << 20

REPLY_ROOM = 4096
"""More than any reply takes beside its payload: sixteen versions, or an error's message."""


class Outbox:
    """Unsent bytes count against the server's queue, so slow readers cannot make its memory grow."""

    def __init__(self, admission: Admission, max_message_bytes: int, wake: Callable[[], object]) -> None:
        """`wake` is called when there is something to `take`, and not again until `take` finds nothing."""
        self.unsent_bytes = 0
        self.progress_time = time.monotonic()
        self._admission = admission
        self._full_bytes = min(max_message_bytes, _FULL_MESSAGE_BYTES)
        self._wake = wake
        self._awake = self._closed = False
        self._packed: deque[tuple[bytes, int]] = deque()
        self._message = pb.StreamResponse()
        self._payload: list[memoryview] = []
        self._size = 0
        self._taken = 0

    @property
    def backed_up(self) -> bool:
        return self.unsent_bytes > _BACKLOG_BYTES

    def add(self, reply: pb.Reply, outputs: Sequence[Array] = ()) -> None:
        """Queue a reply. The outputs are copied, so their memory is free when this returns."""
        payload_bytes = reply.payload_bytes
        size = payload_bytes + reply.ByteSize() + 16
        large = payload_bytes >= _LARGE_BYTES
        if self._size and (large or self._size + size > self._full_bytes):
            self._pack()
        self._message.replies.append(reply)
        self._size += size
        for output in outputs:
            self._payload.append(codec.bytes_of(output) if large else memoryview(output.tobytes()))
        if large:
            self._pack()
        self._charge(size)

    def add_kept(self, reply: pb.Reply, outputs: Sequence[Array], release: Callable[[], None]) -> None:
        """Queue a reply whose outputs stay valid until `release` is called."""

        def packed(packing: asyncio.Future[bytes]) -> None:
            release()
            if not self._closed:
                self._packed.append((packing.result(), reply.payload_bytes))
                self._charge(0)

        message, payload = pb.StreamResponse(replies=[reply]), list(map(codec.bytes_of, outputs))
        asyncio.get_running_loop().run_in_executor(None, framing.pack, message, payload).add_done_callback(
            packed
        )
        self._charge(reply.payload_bytes)

    def announce(self, message: pb.StreamResponse) -> None:
        data = message.SerializeToString()
        self._packed.append((data, len(data)))
        self._charge(len(data))

    def take(self) -> bytes | None:
        """The next message. Calling this says that the previous one has been written."""
        self._discharge(self._taken)
        if self._size and not self._packed:
            self._pack()
        if not self._packed:
            self._awake, self._taken = False, 0
            return None
        data, self._taken = self._packed.popleft()
        return data

    def close(self) -> None:
        self._closed = True
        self._packed.clear()
        self._payload.clear()
        self._size = self._taken = 0
        self._discharge(self.unsent_bytes)

    def _pack(self) -> None:
        self._packed.append((framing.pack(self._message, self._payload), self._size))
        self._message, self._payload, self._size = pb.StreamResponse(), [], 0

    def _charge(self, size: int) -> None:
        self.unsent_bytes += size
        self._admission.hold(size)
        if not self._awake:
            self._awake = True
            self.progress_time = time.monotonic()
            self._wake()

    def _discharge(self, size: int) -> None:
        self.unsent_bytes -= size
        self._admission.unhold(size)
        self.progress_time = time.monotonic()

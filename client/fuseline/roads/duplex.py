"""The Stream RPC on grpcio's core API, where any thread may write and one thread reads.

The public API passes each message through two more threads, and waking them is a tenth of a small call.
"""

import threading
from collections.abc import Callable
from typing import Any

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

from fuseline.roads.endpoint import SERVICE
from fuseline.roads.link import CODES, Link

# Go's reverse proxy, and so Traefik, reports a dead replica only when the client next writes on the stream.
_NUDGE_SECONDS = 0.5
_SENT, _RECEIVED, _ENDED = "sent", "received", "ended"

Metadata = tuple[tuple[str, str], ...]
Status = tuple[grpc.StatusCode, str | None]


def carry(link: Link, channel: grpc.Channel, metadata: Metadata) -> Status:
    """Run a link's RPC to its end. Raises ValueError if the channel has been closed."""
    core = getattr(channel, "_channel", None)
    # A channel that tracing has wrapped in interceptors has only the public API.
    if not hasattr(core, "segregated_call"):
        return _carry_publicly(link, channel, metadata)
    duplex = _Duplex(core, metadata)

    def write() -> None:
        try:
            for data in link.messages(_NUDGE_SECONDS):
                duplex.send(data)
                del data  # or the message would live until the next one comes
        finally:
            duplex.finish()

    link.offer = duplex.offer
    threading.Thread(target=write, name="fuseline-stream-writer", daemon=True).start()
    return duplex.run(link.receive)


def _carry_publicly(link: Link, channel: grpc.Channel, metadata: Metadata) -> Status:
    method: Any = channel.stream_stream(SERVICE + "Stream")
    try:
        for data in method(link.messages(_NUDGE_SECONDS), metadata=metadata):
            link.receive(data)
            del data
    except grpc.RpcError as failure:
        return failure.code(), failure.details()
    return grpc.StatusCode.OK, None


class _Duplex:
    def __init__(self, core: Any, metadata: Metadata) -> None:
        batches = (
            ((cygrpc.SendInitialMetadataOperation(metadata, 0),), None),
            ((cygrpc.ReceiveInitialMetadataOperation(0),), None),
            ((cygrpc.ReceiveMessageOperation(0),), _RECEIVED),
            ((cygrpc.ReceiveStatusOnClientOperation(0),), _ENDED),
        )
        flags = cygrpc.PropagationConstants.GRPC_PROPAGATE_DEFAULTS
        self._call = core.segregated_call(
            flags, f"{SERVICE}Stream".encode(), None, None, metadata, None, batches
        )
        # The call's queue is destroyed with its last event, so this count must be exact.
        self._due = len(batches)
        self._lock = threading.Lock()
        self._writing = threading.Lock()
        self._finished = False
        self._status: Status = grpc.StatusCode.UNKNOWN, None

    def offer(self, data: bytes) -> bool:
        """Send, unless that would mean waiting."""
        return self._writing.acquire(blocking=False) and self._write(cygrpc.SendMessageOperation(data, 0))

    def send(self, data: bytes) -> None:
        self._writing.acquire()
        self._write(cygrpc.SendMessageOperation(data, 0))

    def finish(self) -> None:
        """Say that nothing more will be sent."""
        self._writing.acquire()
        self._write(cygrpc.SendCloseFromClientOperation(0), last=True)

    def run(self, receive: Callable[[bytes], None]) -> Status:
        """Pass on each message until the RPC ends, and return its status code and details."""
        try:
            self._read(receive)
        except BaseException:
            self._cancel()
            self._read(lambda _: None)
            raise
        return self._status

    def _read(self, receive: Callable[[bytes], None]) -> None:
        due = self._due
        while due:
            event = self._call.next_event()
            tag, operation = event.tag, event.batch_operations[0]
            data = operation.message() if tag is _RECEIVED else None
            if data is not None:
                self._start(cygrpc.ReceiveMessageOperation(0), _RECEIVED)
            with self._lock:
                due = self._due = self._due - 1
            if data is not None:
                receive(data)
            elif tag is _SENT:
                self._writing.release()
            elif tag is _ENDED:
                self._status = CODES.get(operation.code(), grpc.StatusCode.UNKNOWN), operation.details()
            del event, operation, data  # or a message would live until the next event

    def _write(self, operation: object, *, last: bool = False) -> bool:
        try:
            if not self._finished:
                self._finished = last
                if self._start(operation, _SENT):
                    return True
        except BaseException:  # a signal's, which leaves it unknown whether the message went
            self._cancel()
            raise
        self._writing.release()
        return False

    def _start(self, operation: object, tag: str) -> bool:
        with self._lock:
            started: bool = self._call.operate((operation,), tag)
            self._due += started
        return started

    def _cancel(self) -> None:
        self._call.cancel(cygrpc.StatusCode.cancelled, "the client gave the stream up")

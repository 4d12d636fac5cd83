"""The Stream RPC as a `Transport`."""

import threading
from collections.abc import Callable
from functools import partial

import grpc

from fuseline import _framing as framing
from fuseline._endpoint import Metadata
from fuseline._transports.grpcio import ENDED, RECEIVED, SENT, PublicRpc, Status, start_core_call
from fuseline._transports.transport import Transport
from fuseline.errors import CODES
from fuseline.v1 import fuseline_pb2 as pb

_CHUNK_BYTES, _CHUNKS_IN_FLIGHT, _PIECE_BYTES = 2 << 20, 16, 1 << 20


class GrpcTransport(Transport):
    def __init__(self, changed: Callable[[Transport], object]) -> None:
        super().__init__(changed)
        self._rpc: _CoreRpc | PublicRpc | None = None

    def chunking(self, size: int, staged: bool, limits: pb.Greeting) -> tuple[int, int]:
        return min(_CHUNK_BYTES, limits.max_message_bytes // 2), _CHUNKS_IN_FLIGHT

    def run(self, channel: grpc.Channel, metadata: Metadata) -> Status:
        """Carry the RPC to its end on this thread. Raises ValueError if the channel has been closed."""
        try:
            self._rpc = _CoreRpc(channel, metadata)
        except (ImportError, AttributeError, LookupError, TypeError):
            self._rpc = PublicRpc(channel, metadata)
        if self._cause is not None:
            self._rpc.cancel()
        return self._rpc.run(self.receive, self._written)

    def nudge(self) -> None:
        """Go's reverse proxy, and so Traefik, reports a dead replica only when the client next writes."""
        with self._lock:
            if self._writing or self.closed or self._rpc is None:
                return
            self._writing = True
        self._write(b"")

    def _pack(self, message: pb.StreamRequest, payload: list[bytes | memoryview]) -> bytes:
        """A wide row cannot be cut into chunks. In pieces, its copies overlap and stay in the cache."""
        size = len(payload[0]) if len(payload) == 1 else 0
        most = self.greeting.max_pieced_bytes if self.greeting else 0
        if 1.5 * _PIECE_BYTES < size <= most and message.calls[-1].rows == 1:
            *earlier, last = (payload[0][at : at + _PIECE_BYTES] for at in range(0, size, _PIECE_BYTES))
            message.pieced_bytes, bare = size, pb.StreamRequest(pieced_bytes=size)
            for header, piece in [(message, last), *((bare, piece) for piece in earlier[::-1])]:
                self._unsent.appendleft(partial(framing.pack, header, [piece], "payload"))
            return b""
        return framing.pack(message, payload, "payload")

    def _write(self, data: bytes | None) -> bool:
        if self._rpc is not None:
            self._rpc.write(data)
        return False

    def _interrupt(self) -> None:
        if self._rpc is not None:
            self._rpc.cancel()


class _CoreRpc:
    def __init__(self, channel: grpc.Channel, metadata: Metadata) -> None:
        self._core, self._call, events = start_core_call(channel, metadata)
        # One entry for each event to come. The call's queue is destroyed with the last, so it must be exact.
        self._due, self._lock = [True] * events, threading.Lock()

    def write(self, data: bytes | None) -> None:
        if data is None:
            self._start(self._core.SendCloseFromClientOperation(0), None)
        else:
            self._start(self._core.SendMessageOperation(data, 0), SENT)

    def cancel(self) -> None:
        self._call.cancel(self._core.StatusCode.cancelled, "the client gave the stream up")

    def run(self, receive: Callable[[bytes], None], written: Callable[[], None]) -> Status:
        status: Status = grpc.StatusCode.UNKNOWN, None
        while True:
            event = self._call.next_event()
            tag, operation = event.tag, event.batch_operations[0]
            data = operation.message() if tag is RECEIVED else None
            try:
                if data is not None:
                    self._start(self._core.ReceiveMessageOperation(0), RECEIVED)
                    receive(data)
                elif tag is SENT and event.success:
                    written()
                elif tag is ENDED:
                    status = CODES.get(operation.code(), grpc.StatusCode.UNKNOWN), operation.details()
            except Exception:  # a reply that does not parse
                self.cancel()
            del event, operation, data  # or a message would live until the next event
            self._due.pop()
            if not self._due:
                with self._lock:  # a writer may be between starting an operation and counting it
                    if not self._due:
                        return status

    def _start(self, operation: object, tag: str | None) -> None:
        with self._lock:
            # One step of the interpreter, so that no signal's handler comes between starting and counting.
            self._due.extend(filter(None, map(self._call.operate, [(operation,)], [tag])))

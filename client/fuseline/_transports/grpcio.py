"""Opens the Stream RPC on grpcio's core API, or else on its public one.

On the core API any thread may write, and one thread reads. The public one passes each message through two
more threads, which docs/performance.md prices. It serves a channel that tracing has wrapped in interceptors,
and any release of grpcio whose core API is not as expected.
"""

import gc
import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeAlias

import grpc

from fuseline._endpoint import SERVICE, Metadata

Status: TypeAlias = tuple[grpc.StatusCode, str | None]

SENT, RECEIVED, ENDED = "sent", "received", "ended"


class _SignalSafeCondition(threading.Condition):
    """Entered and left without running Python, where a KeyboardInterrupt could leave it locked for good."""

    __enter__ = property(operator.attrgetter("_lock.__enter__"))
    __exit__ = property(operator.attrgetter("_lock.__exit__"))


def start_core_call(channel: Any, metadata: Metadata) -> tuple[Any, Any, int]:
    """grpcio's core module, the call, and the events that it owes. Raises if there is no such API."""
    from grpc._cython import cygrpc  # type: ignore[attr-defined]

    parts = gc.get_referents(*gc.get_referents(channel._channel))
    guards = [part for part in parts if isinstance(part, threading.Condition)]
    guards[0].__class__ = _SignalSafeCondition
    batches = (
        ((cygrpc.SendInitialMetadataOperation(metadata, 0),), None),
        ((cygrpc.ReceiveInitialMetadataOperation(0),), None),
        ((cygrpc.ReceiveMessageOperation(0),), RECEIVED),
        ((cygrpc.ReceiveStatusOnClientOperation(0),), ENDED),
    )
    flags, path = cygrpc.PropagationConstants.GRPC_PROPAGATE_DEFAULTS, f"{SERVICE}Stream".encode()
    return (
        cygrpc,
        channel._channel.segregated_call(flags, path, None, None, metadata, None, batches),
        len(batches),
    )


class PublicRpc:
    def __init__(self, channel: grpc.Channel, metadata: Metadata) -> None:
        self._outgoing: SimpleQueue[bytes | None] = SimpleQueue()
        self._written: Callable[[], None] = lambda: None
        method: Any = channel.stream_stream(SERVICE + "Stream")
        self._replies = method(self._requests(), metadata=metadata)
        self.write, self.cancel = self._outgoing.put, self._replies.cancel

    def run(self, receive: Callable[[bytes], None], written: Callable[[], None]) -> Status:
        self._written = written
        try:
            with suppress(grpc.RpcError):
                for data in self._replies:
                    receive(data)
                    del data
            return self._replies.code(), self._replies.details()
        finally:
            self.cancel()
            self.write(None)

    def _requests(self) -> Iterator[bytes]:
        for data in iter(self._outgoing.get, None):
            yield data
            del data
            self._written()

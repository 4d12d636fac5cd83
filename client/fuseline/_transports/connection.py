"""One gRPC channel, with an open stream on it to each replica."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import grpc

from fuseline._endpoint import Endpoint, LazyChannel
from fuseline._forks import GATE
from fuseline._transports.grpc import GrpcTransport
from fuseline._transports.transport import Transport
from fuseline.errors import FuselineError, UnavailableError, closed_error, error_for
from fuseline.v1 import fuseline_pb2 as pb

_MOST_REPLICAS = 8
# A search ends after so many streams in a row, each opened after its pause, have led to known replicas.
_SEARCH_PAUSES = (0.0, 0.01, 0.04)
_SECONDS_BETWEEN_SEARCHES = 5.0
# How often it may connect anew to leave a crowded gateway. Each search earns one more try.
_MOST_MOVES = 12
# What gRPC and proxies report when a connection breaks or a stream is reset.
_BROKEN = ("OK", "UNAVAILABLE", "INTERNAL", "UNKNOWN", "CANCELLED")


class Connection:
    """A balancer picks a replica once for each stream, so replicas are found by opening further streams.

    Each search renews the streams that it meets again, so busy ones are never retired by the server.
    """

    def __init__(self, endpoint: Endpoint, changed: Callable[[pb.Greeting | None], object]) -> None:
        self._endpoint, self._tell_pool, self._lock = endpoint, changed, threading.Lock()
        self._channel = LazyChannel(endpoint)
        self._streams_on: Counter[LazyChannel] = Counter()
        self._ready: dict[str, Transport] = {}
        self._renewed: set[str] = set()
        self._opening: Transport | None = None
        self._next_search, self._known_in_a_row, self._moves = 0.0, 0, _MOST_MOVES
        self._closed = False

    def load(self) -> int:
        return sum([each.load for each in (*self._ready.values(), self._opening) if each is not None])

    def transports(self) -> list[Transport]:
        """Those that take new calls; with none ready, the one that is opening."""
        with self._lock:
            if self._closed:
                raise closed_error()
            ready = [transport for transport in self._ready.values() if not transport.retired]
            if self._opening is None and (not ready or time.monotonic() > self._next_search):
                self._known_in_a_row, self._moves = 0, min(self._moves + 1, _MOST_MOVES)
                self._renewed.clear()
                self._open(0.0)
            return ready or [each for each in (self._opening,) if each is not None]

    def disconnect(self) -> None:
        """End the streams. The next call connects again."""
        for channel in {self._channel, *self._streams_on.copy()}:
            (channel.close if self._closed else channel.disconnect)()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self.disconnect()

    def _open(self, pause: float) -> None:
        transport = GrpcTransport(self._changed)
        threading.Thread(
            target=self._run, args=(transport, pause), name="fuseline-stream", daemon=True
        ).start()
        self._opening, self._next_search = transport, time.monotonic() + _SECONDS_BETWEEN_SEARCHES

    def _run(self, transport: GrpcTransport, pause: float) -> None:
        time.sleep(pause)
        with self._lock:
            self._streams_on[channel := self._channel] += 1
        code: grpc.StatusCode = grpc.StatusCode.CANCELLED
        details: str | None = None
        try:
            # ValueError is gRPC's answer when the channel has been closed.
            with suppress(ValueError), GATE.visit() as visit:
                visit.finish = transport.retire
                code, details = transport.run(channel.get(), self._endpoint.metadata)
        except FuselineError as failure:
            code, details = failure.code, str(failure)
        finally:
            error = error_for(code, details)
            if code.name in _BROKEN or transport.greeting is not None:
                cause = details or "it closed the stream"
                error = UnavailableError(f"the server at {self._endpoint.target} is unavailable: {cause}")
            transport.end(closed_error() if self._closed else error)
            with self._lock:
                self._streams_on -= Counter([channel])
                left = channel is not self._channel and channel not in self._streams_on
            if left:
                channel.close()

    def _changed(self, transport: Transport) -> None:
        surplus, greeting = None, transport.greeting
        with self._lock:
            before = (self._opening if not self._ready else None, *self._ready.values())
            if was_opening := transport is self._opening:
                self._opening = None
            if greeting and transport.retired and self._ready.get(greeting.server_id) is transport:
                del self._ready[greeting.server_id]
                self._next_search = 0.0
            elif greeting and not transport.retired:
                surplus = self._adopt(transport, greeting, search_on=was_opening and not self._closed)
            if before != (None, *self._ready.values()):
                self._tell_pool(greeting)
        if surplus is not None:
            surplus.retire()

    def _adopt(self, transport: Transport, greeting: pb.Greeting, search_on: bool) -> Transport | None:
        """Returns the stream that is now one too many, if any."""
        server = greeting.server_id
        surplus: Transport | None = transport
        if server not in self._renewed or server not in self._ready or self._ready[server].retired:
            full = server not in self._ready and len(self._ready) == _MOST_REPLICAS
            surplus = self._ready.pop(next(iter(self._ready)) if full else server, None)
            self._ready[server] = transport
            self._renewed.add(server)
        self._known_in_a_row = 0 if surplus is None else self._known_in_a_row + 1
        if search_on and greeting.crowded and self._moves and len(self._ready) == 1:
            # The server's kernel gives each new connection to a gateway at random.
            self._channel, self._moves, self._known_in_a_row = LazyChannel(self._endpoint), self._moves - 1, 0
            self._renewed.clear()
        if search_on and self._known_in_a_row < len(_SEARCH_PAUSES):
            self._open(_SEARCH_PAUSES[self._known_in_a_row])
        return surplus

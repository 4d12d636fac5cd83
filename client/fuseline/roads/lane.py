"""A gRPC channel, and an open stream on it to each replica."""

import threading
import time
from collections.abc import Callable

import grpc

from fuseline.errors import FuselineError, UnavailableError, error_for
from fuseline.roads.endpoint import SERVICE, Endpoint
from fuseline.roads.link import Link

_MOST_REPLICAS = 8
_FIRST_PROBE_SECONDS = 0.005
_LAST_PROBE_SECONDS = 5.0

# What gRPC and proxies report when a connection breaks or a stream is reset.
_BROKEN = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.UNKNOWN,
    grpc.StatusCode.CANCELLED,
}


class Lane:
    """A balancer picks a replica once for each stream, so one stream would keep all calls on one replica.

    While it is in use the lane therefore opens further streams as probes, ever less often as long as
    their greetings name replicas that it knows. The newer of two streams to one replica is kept, so a
    busy lane has renewed its streams before the server retires them.
    """

    def __init__(self, endpoint: Endpoint, changed: Callable[[Link], None]) -> None:
        self._endpoint = endpoint
        self._tell_owner = changed
        self._lock = threading.Lock()
        self._channel: grpc.Channel | None = None
        self._ready: dict[str, Link] = {}
        self._opening: Link | None = None
        self._probe_interval = _FIRST_PROBE_SECONDS
        self._next_probe = 0.0
        self._closed = False

    def links(self, delay: float = 0.0) -> list[Link]:
        """The links that take new calls. With none ready, one that opens after `delay` seconds."""
        with self._lock:
            if self._closed:
                raise FuselineError("the client is closed", grpc.StatusCode.CANCELLED)
            ready = [link for link in self._ready.values() if not link.retired]
            if not ready:
                opening = self._opening
                return [self._open(delay) if opening is None or opening.closed else opening]
            if self._opening is None and time.monotonic() >= self._next_probe:
                self._open(0.0)
            return ready

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._channel is not None:
            self._channel.close()

    def _open(self, delay: float) -> Link:
        if self._channel is None:
            self._channel = self._endpoint.channel()
        link = Link(self._changed)
        arguments = (self._channel, link, delay)
        threading.Thread(target=self._run, args=arguments, name="fuseline-stream", daemon=True).start()
        self._opening = link
        return link

    def _run(self, channel: grpc.Channel, link: Link, delay: float) -> None:
        time.sleep(delay)
        target = self._endpoint.target
        error: FuselineError = UnavailableError(f"the server at {target} closed the stream")
        try:
            stream: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(SERVICE + "Stream")
            for data in stream(link.messages(), metadata=self._endpoint.metadata):
                link.receive(data)
        except grpc.RpcError as failure:
            if link.greeting is not None or failure.code() in _BROKEN:
                error = UnavailableError(f"the server at {target} is unavailable: {failure.details()}")
            else:
                error = error_for(failure.code(), failure.details())
        except ValueError:  # gRPC's answer when the channel has been closed
            if not self._closed:
                raise
        finally:
            link.end(error)

    def _changed(self, link: Link) -> None:
        with self._lock:
            server = link.greeting.server_id if link.greeting else ""
            news = False
            if link is self._opening:
                self._opening = None
                if not link.retired:
                    news = self._adopt(server, link)
            elif link.retired and self._ready.get(server) is link:
                del self._ready[server]
                news = True
            else:
                server = ""
            if server or link.greeting is None:
                slower = min(2 * self._probe_interval, _LAST_PROBE_SECONDS)
                self._probe_interval = _FIRST_PROBE_SECONDS if news else slower
                self._next_probe = time.monotonic() + (0.0 if news else self._probe_interval)
        self._tell_owner(link)

    def _adopt(self, server: str, link: Link) -> bool:
        """Keep a link that was just greeted, and say whether it widens the choice of replicas."""
        displaced = self._ready.pop(server, None)
        if displaced is None and len(self._ready) == _MOST_REPLICAS:
            displaced = self._ready.pop(next(iter(self._ready)))
        self._ready[server] = link
        if displaced is not None:
            displaced.retire()
        return displaced is None

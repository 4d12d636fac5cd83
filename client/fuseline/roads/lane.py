"""A gRPC channel, and an open stream on it to each replica."""

import threading
import time
from collections.abc import Callable

import grpc

from fuseline.errors import FuselineError, UnavailableError, closed_error, error_for
from fuseline.forks import GATE
from fuseline.roads.duplex import carry
from fuseline.roads.endpoint import Endpoint, LazyChannel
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
        self.channel = LazyChannel(endpoint)
        self._ready: dict[str, Link] = {}
        self._opening: Link | None = None
        self._probe_interval = _FIRST_PROBE_SECONDS
        self._next_probe = 0.0

    def links(self, delay: float = 0.0) -> list[Link]:
        """The links that take new calls. With none ready, one that opens after `delay` seconds."""
        with self._lock:
            if self.channel.closed:
                raise closed_error()
            ready = [link for link in self._ready.values() if not link.retired]
            if not ready:
                opening = self._opening
                return [self._open(delay) if opening is None or opening.closed else opening]
            if self._opening is None and time.monotonic() >= self._next_probe:
                self._open(0.0)
            return ready

    def _open(self, delay: float) -> Link:
        link = Link(self._changed)
        threading.Thread(target=self._run, args=(link, delay), name="fuseline-stream", daemon=True).start()
        self._opening = link
        return link

    def _run(self, link: Link, delay: float) -> None:
        time.sleep(delay)
        target = self._endpoint.target
        error: FuselineError = UnavailableError(f"the server at {target} closed the stream")
        try:
            with GATE.visit() as visit:
                visit.finish = link.retire
                code, details = carry(link, self.channel.get(), self._endpoint.metadata)
            if code in _BROKEN or (code != grpc.StatusCode.OK and link.greeting is not None):
                error = UnavailableError(f"the server at {target} is unavailable: {details}")
            elif code != grpc.StatusCode.OK:
                error = error_for(code, details)
        except FuselineError as failure:
            error = failure
        except ValueError:  # gRPC's answer when the channel has been closed
            pass
        finally:
            link.end(closed_error() if self.channel.closed else error)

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

"""A process's gRPC connections to one endpoint. Each may reach another gateway of the server."""

import itertools
import os
import threading
import time

from fuseline._endpoint import Endpoint
from fuseline._transports.connection import Connection
from fuseline._transports.transport import Transport
from fuseline.v1 import fuseline_pb2 as pb

_CONNECTIONS_FOR_LARGE_CALLS = 8

# By process too, since a forked child must not use its parent's.
_POOLS: dict[int, tuple[threading.Lock, dict[Endpoint, "Pool"]]] = {}


class Pool:
    """Clients share it, so that their calls share messages and threads. It connects as the load needs."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.greeting: pb.Greeting | None = None
        """The latest from any replica."""
        self.changed = 0.0
        """When a stream last came or went."""
        self.connections = [Connection(endpoint, self._note) for _ in range(1 + _CONNECTIONS_FOR_LARGE_CALLS)]
        self._endpoint, self._clients, self._turns = endpoint, 0, itertools.count()

    @staticmethod
    def join(endpoint: Endpoint) -> "Pool":
        lock, pools = _POOLS.setdefault(os.getpid(), (threading.Lock(), {}))
        with lock:
            pool = pools.get(endpoint) or pools.setdefault(endpoint, Pool(endpoint))
            pool._clients += 1
            return pool

    def leave(self) -> None:
        lock, pools = _POOLS[os.getpid()]
        with lock:
            self._clients -= 1
            if self._clients:
                return
            del pools[self._endpoint]
        for connection in self.connections:
            connection.close()

    def transports(self, large_chunks: int) -> list[Transport]:
        """Those for a call with so many chunks in flight. Small calls have a connection of their own."""
        small, *others = self.connections
        chosen = sorted(others, key=Connection.load)[:large_chunks] if large_chunks else [small]
        found = [transport for connection in chosen for transport in connection.transports()]
        turn = next(self._turns) % len(found)
        return found[turn:] + found[:turn]

    def _note(self, greeting: pb.Greeting | None) -> None:
        self.greeting, self.changed = greeting or self.greeting, time.monotonic()

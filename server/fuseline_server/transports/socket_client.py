"""One admitted client of the Unix socket: the Stream RPC's messages, one to a packet, and its regions."""

import asyncio
import math
import os
import socket
from collections import deque
from functools import partial

from fuseline.v1 import fuseline_pb2 as pb
from fuseline_server.errors import ServerError
from fuseline_server.transports.backend import Backend
from fuseline_server.transports.exchange import Exchange
from fuseline_server.transports.regions import MAX_REGIONS_PER_CLIENT, RegionQuota, RegionTable
from fuseline_server.transports.status import status_of

# A packet must fit in the socket's send buffer, which is 208 KiB by default.
MAX_PACKET_BYTES = 128 << 10
# Packets that are read in one turn are answered together, and other clients wait for no more than these.
_PACKETS_A_TURN = 16


class SocketClient:
    """Driven by the event loop's readiness callbacks, which cost less than a task's awaits."""

    def __init__(self, backend: Backend, quota: RegionQuota, connection: socket.socket) -> None:
        self._backend = backend
        self._quota = quota
        self._socket = connection
        self._loop = asyncio.get_running_loop()
        self._regions = RegionTable(quota)
        self._gone = asyncio.Event()
        self._reading = self._blocked = False
        # Packets to send before the outbox's, each with the descriptors that it carries.
        self._packets: deque[tuple[bytes, list[int]]] = deque()
        wake = partial(self._loop.call_soon, self._write)
        self._exchange = Exchange(backend, MAX_PACKET_BYTES, wake, self._regions)

    async def run(self) -> None:
        """Serve until the client leaves or is cut off. The caller closes the socket."""
        watch = asyncio.create_task(self._exchange.run_out(lifetime=math.inf))
        watch.add_done_callback(lambda _: self._gone.set())
        try:
            await self._gone.wait()
        finally:
            watch.cancel()
            self._stop()
            self._exchange.close()
            self._regions.close()
            while self._packets:
                _close_all(self._packets.pop()[1])

    def _stop(self) -> None:
        self._gone.set()
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())

    def _read(self) -> None:
        for _ in range(_PACKETS_A_TURN):
            if not (self._reading and self._read_packet()):
                break

    def _read_packet(self) -> bool:
        try:
            data = self._socket.recv(MAX_PACKET_BYTES + 1)
            if not data or len(data) > MAX_PACKET_BYTES:
                self._stop()
                return False
            message = self._exchange.receive(data)
        except BlockingIOError:
            return False
        except (OSError, ServerError) as error:
            if isinstance(error, ServerError):
                self._backend.metrics.record("Stream", "", status_of(error)[0].name, 0.0)
            self._stop()
            return False
        for number in message.release:
            self._regions.release(number)
        for allocation in message.allocate:
            try:
                self._regions.reserve(allocation.id)
            except ServerError as error:
                self._refuse(allocation.id, error)
            else:
                self._quota.spawn(self._allocate(allocation.id, allocation.size))
        self._pace_reading()
        return True

    async def _allocate(self, number: int, size: int) -> None:
        try:
            descriptor = await self._regions.create(number, size)
        except Exception as error:
            self._refuse(number, error)
            return
        if self._gone.is_set():
            os.close(descriptor)
        else:
            grant = pb.StreamResponse(replies=[pb.Reply(id=number)])
            self._packets.append((grant.SerializeToString(), [descriptor]))
            self._write()

    def _refuse(self, number: int, error: Exception) -> None:
        code, message = status_of(error)
        self._backend.metrics.record("Allocate", "", code.name, 0.0)
        if not self._gone.is_set():
            self._exchange.outbox.add(pb.Reply(id=number, code=code.value[0], message=message))

    def _write(self) -> None:
        if self._gone.is_set():
            return
        try:
            self._send_all()
            blocked = False
        except BlockingIOError:
            blocked = True
        except OSError:
            self._stop()
            return
        if blocked and not self._blocked:
            self._loop.add_writer(self._socket.fileno(), self._write)
        elif self._blocked and not blocked:
            self._loop.remove_writer(self._socket.fileno())
        self._blocked = blocked
        self._pace_reading()

    def _send_all(self) -> None:
        packets = self._packets
        while True:
            if not packets:
                if (taken := self._exchange.outbox.take()) is None:
                    return
                packets.append((taken, []))
            data, descriptors = packets[0]
            if descriptors:
                socket.send_fds(self._socket, [data], descriptors)
            else:
                self._socket.send(data)
            _close_all(packets.popleft()[1])

    def _pace_reading(self) -> None:
        """Read only while the client keeps up with its replies."""
        wanted = not self._exchange.outbox.backed_up and len(self._packets) < MAX_REGIONS_PER_CLIENT
        if wanted and not self._reading:
            self._loop.add_reader(self._socket.fileno(), self._read)
        elif self._reading and not wanted:
            self._loop.remove_reader(self._socket.fileno())
        self._reading = wanted


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)

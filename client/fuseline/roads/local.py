"""A connection to the Unix socket of a server on this host."""

import contextlib
import os
import socket
import struct
import threading
from collections.abc import Callable

from fuseline.errors import UnavailableError
from fuseline.roads.link import Link
from fuseline.roads.regions import Regions
from fuseline.v1 import fuseline_pb2 as pb

_CONNECT_SECONDS = 2.0
_IDLE_SECONDS = 5
_GREETING_BYTES = 4096


class LocalConnection:
    """Carries the Stream RPC's messages, one to a packet, and the descriptors of shared regions."""

    def __init__(self, path: str, ticket: bytes, idle: Callable[[], None]) -> None:
        """Connect and be greeted, or raise OSError. `idle` is called after some seconds without a reply."""
        self.link = Link(lambda _: None)
        self.regions = Regions(self.link)
        self._idle = idle
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            self._socket.settimeout(_CONNECT_SECONDS)
            self._socket.connect(path)
            self._socket.send(pb.StreamRequest(ticket=ticket).SerializeToString(), socket.MSG_NOSIGNAL)
            greeting = self._socket.recv(_GREETING_BYTES)
            if not greeting:
                raise ConnectionRefusedError("the server refused the ticket")
        except OSError:
            self._socket.close()
            raise
        self.link.receive(greeting)
        self.greeting = self.link.greeting or pb.Greeting()
        # Python's own timeout would poll before each read, and would apply to writes too.
        self._socket.settimeout(None)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _IDLE_SECONDS, 0))
        self._offering = threading.Lock()
        self.link.offer = self._offer
        self._writer = threading.Thread(target=self._write, name="fuseline-socket-writer", daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, name="fuseline-socket-reader", daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def disown(self) -> None:
        """In a forked child: drop the inherited descriptor, so the server notices when the parent dies."""
        self._socket.close()

    def _offer(self, data: bytes) -> bool:
        try:
            with self._offering:  # or the descriptor might be closed, and taken by another file, meanwhile
                return self._socket.send(data, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT) > 0
        except OSError:
            return False

    def _write(self) -> None:
        try:
            with contextlib.suppress(OSError):
                for data in self.link.messages():
                    self._socket.send(data, socket.MSG_NOSIGNAL)
        finally:
            self.close()

    def _read(self) -> None:
        try:
            with contextlib.suppress(OSError):
                while self._read_packet():
                    pass
        finally:
            self.link.end(UnavailableError("the server closed the shared-memory connection"))
            self.regions.trim()
            self.close()
            self._writer.join()
            with self._offering:
                self._socket.close()

    def _read_packet(self) -> bool:
        try:
            data, descriptors, _, _ = socket.recv_fds(self._socket, self.greeting.max_message_bytes, 1)
        except BlockingIOError:
            self.regions.trim()
            self._idle()
            return True
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
            self.regions.descriptors.append(descriptor)
        if data:
            self.link.receive(data)
        return bool(data)

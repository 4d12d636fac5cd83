"""The Unix socket of a server on this host as a `Transport`. Large tensors lie in shared memory."""

import contextlib
import copy
import select
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

import numpy as np

from fuseline._codec import Array
from fuseline._transports.regions import Region, Regions
from fuseline._transports.transport import SMALL_BYTES, Chunk, Transport
from fuseline._workers import Workers
from fuseline.errors import FuselineError, ResourceExhaustedError, UnavailableError
from fuseline.v1 import fuseline_pb2 as pb

SPANS_BYTES = 80
"""The most that two spans add to a Call."""
_CONNECT_SECONDS = 2.0
_IDLE_SECONDS, _LISTEN_MILLISECONDS = 5, 10
_GREETING_BYTES = 4096
_SMALLEST_CHUNK_BYTES = 4 << 20
# By whether the rows are staged: the largest chunk, and how many are in flight.
_CHUNKS = {True: (8 << 20, 8), False: (16 << 20, 16)}


class NoBlockError(ResourceExhaustedError):
    """There is no shared memory to stage a chunk in."""


class SharedMemoryTransport(Transport):
    """Carries the Stream RPC's messages, one to a packet. Rows are used in place, or else staged."""

    def __init__(self, path: str, ticket: bytes, workers: Workers) -> None:
        """Connect and be greeted, or raise OSError."""
        super().__init__(lambda _: None)
        self._workers = workers
        # What the writer's thread is to do: the socket is full, or the collector has freed a region.
        self._chores: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self.regions = Regions(self._request, self._release)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            self._socket.settimeout(_CONNECT_SECONDS)
            self._socket.connect(path)
            self._socket.send(pb.StreamRequest(ticket=ticket).SerializeToString(), socket.MSG_NOSIGNAL)
            if not (greeting := self._socket.recv(_GREETING_BYTES)):
                raise ConnectionRefusedError("the server refused the ticket")
        except OSError:
            self._socket.close()
            raise
        self._socket.settimeout(None)
        self._poller = select.epoll()
        self._poller.register(self._socket, select.EPOLLIN)
        # Held around each use of the descriptor, or it might be closed and taken by another file meanwhile.
        self._sending, self._reading = threading.Lock(), threading.Lock()
        self.receive(greeting)
        self._writer = threading.Thread(target=self._do_chores, name="fuseline-socket-writer", daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, name="fuseline-socket-reader", daemon=True).start()

    def chunking(self, size: int, staged: bool, limits: pb.Greeting) -> tuple[int, int]:
        """A few chunks are enough to overlap the client's copies, the upload, the kernel and the download."""
        largest, window = _CHUNKS[staged]
        return min(max(size // 4, _SMALLEST_CHUNK_BYTES), largest), window

    def send(self, chunk: Chunk) -> None:
        source, input_bytes, output_bytes = chunk.source, chunk.input_bytes, chunk.output_bytes
        if source is None or max(input_bytes, output_bytes) <= SMALL_BYTES:
            return super().send(chunk)
        header = chunk.header = copy.copy(chunk.header)
        chunk.header_bytes += SPANS_BYTES
        if source.dtype == chunk.dtype and (span := self.regions.span_of(source)):
            header.input.CopyFrom(span)
            chunk.source, header.payload_bytes, input_bytes = None, 0, 0
        if len(chunk.targets) == 1 and (span := self.regions.span_of(np.asarray(chunk.targets[0]))):
            header.output.CopyFrom(span)
            chunk.writing, chunk.targets, output_bytes = True, (), 0
        input_bytes, output_bytes = (size * (size > SMALL_BYTES) for size in (input_bytes, output_bytes))
        if input_bytes or output_bytes:
            size = input_bytes + -input_bytes % 8 + output_bytes  # top-k's indices must be aligned
            self.regions.take_block(size, partial(self._stage, chunk, input_bytes, output_bytes))
        else:
            super().send(chunk)

    def announce_call(self) -> None:
        """Has a server that may be asleep wake up, while the call is still being made ready."""
        if not self._unanswered:
            self._unsent.append(pb.StreamRequest(expect_call=True).SerializeToString)
            self.flush()

    def flush_and_listen(self) -> None:
        """A lone caller reads its own reply, since waking a second thread is a fifth of its call's time."""
        if len(self._unanswered) != 1 or self.holders:
            return self.flush()
        try:
            self._poller.modify(self._socket, 0)
            self.flush()
            (listener := select.poll()).register(self._socket, select.POLLIN)
            deadline = min([chunk.deadline for chunk in self._unanswered.copy().values()], default=0)
            milliseconds = min(_LISTEN_MILLISECONDS, max(1000 * (deadline - time.monotonic()), 0))
            # Never another call's reply, which a KeyboardInterrupt here would lose.
            if listener.poll(milliseconds) and len(self._unanswered) == 1:
                self._read_packet()
            self._poller.modify(self._socket, select.EPOLLIN)
        except BaseException as error:
            self.abort(UnavailableError("the shared-memory connection was interrupted"))
            if not isinstance(error, OSError | ValueError):  # which is what a closed socket raises
                raise

    def disown(self) -> None:
        """In a forked child: drop the inherited descriptor, so the server notices when the parent dies."""
        self._socket.close()

    def _stage(
        self, chunk: Chunk, input_bytes: int, output_bytes: int, block: Region | FuselineError
    ) -> None:
        if isinstance(block, FuselineError):
            return self._fail(
                chunk, NoBlockError(str(block)) if isinstance(block, ResourceExhaustedError) else block
            )
        header, targets, done, source = chunk.header, chunk.targets, chunk.done, chunk.source
        output_at = input_bytes + -input_bytes % 8

        def answered(_: Chunk) -> None:
            pairs, at = [], output_at
            if output_bytes and chunk.error is None:
                chunk.writing = True
                for target in targets:
                    pairs.append((np.asarray(target), block.memory[at : (at := at + len(target))]))
            self._workers.copy(pairs, finished, lambda: not chunk.withdrawn)

        def finished() -> None:
            # Only now, even if the caller left long before.
            if not self.closed:
                self.regions.give_block(block)
            chunk.writing = chunk.writing and chunk.reply is None
            chunk.done = done
            done(chunk)

        def staged() -> None:
            Transport.send(self, chunk)
            self.flush()

        chunk.done, pairs = answered, list[tuple[Array, Array]]()
        if output_bytes:
            header.output.CopyFrom(pb.Span(region=block.number, offset=output_at, size=output_bytes))
            chunk.targets = ()
        if input_bytes and source is not None:
            header.input.CopyFrom(pb.Span(region=block.number, size=input_bytes))
            chunk.source, header.payload_bytes = None, 0
            pairs.append((np.ndarray(source.shape, chunk.dtype, block.memory), source))
        self._workers.copy(pairs, staged, lambda: not chunk.withdrawn)

    def _request(self, chunk: Chunk) -> None:
        super().send(chunk)
        self.flush()

    def _release(self, number: int) -> None:
        """It takes no lock, so a finalizer may call it."""
        self._unsent.append(pb.StreamRequest(release=[number]).SerializeToString)
        self._chores.put(self.flush)

    def _write(self, data: bytes | None) -> bool:
        if data is None:
            self._interrupt()
            return False
        try:
            with self._sending:
                self._socket.send(data, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
            return True
        except BlockingIOError:
            self._chores.put(partial(self._write_waiting, data))
        except OSError:
            self._interrupt()
        return False

    def _write_waiting(self, data: bytes) -> None:
        self._socket.send(data, socket.MSG_NOSIGNAL)
        self._written()

    def _interrupt(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _do_chores(self) -> None:
        try:
            with contextlib.suppress(OSError):
                for chore in iter(self._chores.get, None):
                    chore()
        finally:
            self._interrupt()

    def _read(self) -> None:
        try:
            with contextlib.suppress(OSError):
                while True:
                    if self._poller.poll(_IDLE_SECONDS):
                        self._read_packet()
                    elif time.monotonic() > self.heard + _IDLE_SECONDS:  # a lone caller reads its own replies
                        self.regions.trim()
        finally:
            self.end(UnavailableError("the server closed the shared-memory connection"))
            self.regions.trim()
            self._interrupt()
            self._chores.put(None)
            self._writer.join()
            with self._sending, self._reading:
                self._socket.close()
                self._poller.close()

    def _read_packet(self) -> None:
        """If there is one. Raises OSError at the connection's end."""
        limit = self.greeting.max_message_bytes if self.greeting else _GREETING_BYTES
        with self._reading:
            try:
                data, controls, _, _ = self._socket.recvmsg(
                    limit, socket.CMSG_LEN(4), socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC
                )
            except BlockingIOError:
                return
            for _, _, descriptors in controls:
                self.regions.descriptors.extend(memoryview(descriptors).cast("i"))
            if not data:
                raise ConnectionResetError
            self.receive(data)

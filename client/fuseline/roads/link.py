"""One open stream of calls, over gRPC or the Unix socket. This file holds its state and does no I/O."""

import itertools
import threading
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from typing import Protocol

import grpc

from fuseline import framing
from fuseline.errors import FuselineError, UnavailableError, error_for
from fuseline.v1 import fuseline_pb2 as pb

CODES = {code.value[0]: code for code in grpc.StatusCode}

# Waiting calls join a message until it is this large.
_FULL_MESSAGE_BYTES = 1 << 20
_PIECE_BYTES = 1 << 20


class Item(Protocol):
    """Something sent on a link that gets one reply. Exactly one of `answered` and `failed` is called."""

    def size(self) -> int:
        """At least the bytes that it adds to a message."""

    def write(self, number: int, message: pb.StreamRequest, payload: list[memoryview]) -> None:
        """Add itself to a message under the id `number`, or raise FuselineError."""

    def too_large(self, limit: int) -> FuselineError: ...

    def answered(self, reply: pb.Reply, payload: memoryview) -> None: ...

    def failed(self, error: FuselineError) -> None: ...


class Link:
    """One thread sends what `messages` yields; another feeds `receive`, and calls `end` at last.

    A retired link starts no new calls. It closes once it has its answers and no call holds it.
    """

    def __init__(self, changed: Callable[["Link"], None]) -> None:
        self.greeting: pb.Greeting | None = None
        self.retired = False
        self.closed = False
        self.offer: Callable[[bytes], bool] | None = None
        """Sends a message from the calling thread, if that takes no waiting."""
        self._changed = changed
        self._lock = threading.Lock()
        self._opened = threading.Event()
        self._numbers = itertools.count(1)
        self._unanswered: dict[int, Item] = {}
        self._holders = 0
        # An item's number, a notice to the server, or None to close.
        self._outbox: SimpleQueue[int | pb.StreamRequest | None] = SimpleQueue()

    def submit(self, item: Item, *, at_once: bool = False) -> int:
        """Queue an item, and return its number; or 0 if the link has closed.

        `at_once` tries to send it from this thread instead, which must hold no lock that its failure takes.
        """
        with self._lock:
            if self.closed:
                return 0
            number = next(self._numbers)
            self._unanswered[number] = item
        offer, greeting = self.offer, self.greeting
        if at_once and offer is not None and greeting is not None and self._outbox.empty():
            message, payload = pb.StreamRequest(), list[memoryview]()
            written = self._write(number, item, item.size(), greeting.max_message_bytes, message, payload)
            if not written or offer(framing.pack(message, payload)):
                return number
        self._outbox.put(number)
        return number

    def notify(self, notice: pb.StreamRequest) -> None:
        """Send something that gets no reply. It takes no lock, so a finalizer may call it."""
        self._outbox.put(notice)

    def hold(self) -> None:
        """Keep the link open, even if it retires, for the later chunks of a call."""
        with self._lock:
            self._holders += 1

    def let_go(self) -> None:
        with self._lock:
            self._holders -= 1
            self._close_if_spent()

    def retire(self) -> None:
        with self._lock:
            self.retired = True
            self._close_if_spent()

    def _close_if_spent(self) -> None:
        if self.retired and not (self._unanswered or self._holders or self.closed):
            self._close()

    def _close(self) -> None:
        self.closed = self.retired = True
        self.offer = None
        self._outbox.put(None)
        self._opened.set()

    def messages(self, nudge_seconds: float | None = None) -> Iterator[bytes]:
        """What to send. Whatever piles up while one message is being written goes in the next.

        While it waits for the server, an empty message goes after each `nudge_seconds` of silence.
        """
        while not self._opened.wait(nudge_seconds):
            yield b""
        if self.greeting is None:
            return
        limit = self.greeting.max_message_bytes
        message, payload, size = pb.StreamRequest(), list[memoryview](), 0
        while True:
            try:
                entry = self._outbox.get(timeout=nudge_seconds)
            except Empty:
                if self._unanswered:
                    yield b""
                continue
            if entry is None:
                return
            item = self._unanswered.get(entry) if isinstance(entry, int) else None
            added = 32 if item is None else item.size()
            if size and size + added > min(limit, _FULL_MESSAGE_BYTES):
                yield from self._packed(message, payload, self.greeting)
                size = 0
            if not isinstance(entry, int):
                message.MergeFrom(entry)
                size += added
            elif item is not None and self._write(entry, item, added, limit, message, payload):
                size += added
            # Neither the item nor its arrays may stay referenced while this thread sleeps.
            item = None
            if size and self._outbox.empty():
                yield from self._packed(message, payload, self.greeting)
                message, size = pb.StreamRequest(), 0

    @staticmethod
    def _packed(
        message: pb.StreamRequest, payload: list[memoryview], greeting: pb.Greeting
    ) -> Iterator[bytes]:
        """The message, in pieces if its item asked for that. It is left empty."""
        if message.pieced_bytes > greeting.max_pieced_bytes or len(payload) != 1:
            message.pieced_bytes = 0
        while message.pieced_bytes and len(payload[0]) > _PIECE_BYTES:
            yield framing.pack(
                pb.StreamRequest(pieced_bytes=message.pieced_bytes), [payload[0][:_PIECE_BYTES]]
            )
            payload[0] = payload[0][_PIECE_BYTES:]
        data = framing.pack(message, payload)
        message.Clear()
        payload.clear()
        yield data

    def _write(
        self,
        number: int,
        item: Item,
        size: int,
        limit: int,
        message: pb.StreamRequest,
        payload: list[memoryview],
    ) -> bool:
        try:
            if size > limit:
                raise item.too_large(limit)
            item.write(number, message, payload)
        except FuselineError as error:
            if self._take(number) is not None:
                item.failed(error.with_traceback(None))
            return False
        return True

    def _take(self, number: int) -> Item | None:
        with self._lock:
            item = self._unanswered.pop(number, None)
            self._close_if_spent()
        return item

    def receive(self, data: bytes) -> None:
        message = pb.StreamResponse()
        payload = framing.unpack(data, message)
        if self.greeting is None:
            self.greeting = message.greeting
            self._changed(self)
            self._opened.set()
        if message.retire and not self.retired:
            self.retire()
            self._changed(self)
        offset = 0
        for reply in message.replies:
            start, offset = offset, offset + reply.payload_bytes
            item = self._take(reply.id)
            if item is None:
                continue
            if not reply.code:
                item.answered(reply, payload[start:offset])
                continue
            error = error_for(CODES.get(reply.code, grpc.StatusCode.UNKNOWN), reply.message)
            if isinstance(error, UnavailableError):
                self.retire()
            item.failed(error)

    def end(self, error: FuselineError) -> None:
        """The stream is over: fail whatever is unanswered."""
        with self._lock:
            self._close()
            items, self._unanswered = self._unanswered, {}
        self._changed(self)
        for item in items.values():
            item.failed(error_for(error.code, str(error)))

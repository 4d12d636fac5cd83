"""How `AsyncClient` waits: on its caller's event loop, for what the client's own threads do."""

import asyncio
import contextlib
import math
import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from fuseline._transports.transport import Transport
from fuseline._workers import spawn

T = TypeVar("T")

# The server starts on so many calls while the loop makes the next ones.
_FIRST_MESSAGE_CALLS = 4
_TIMER_SLACK_SECONDS = 0.002


class Waker:
    """Does for all of a loop's calls at once what would cost each a wake-up, a message and a timer."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.sleeping: dict[Inbox, float] = {}
        self.alarm = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._posted: deque[Inbox] = deque()
        self._unflushed: list[Transport] = []
        self._called = False

    def wake(self, inbox: "Inbox") -> None:
        """On any thread."""
        self._posted.append(inbox)
        if not self._called:
            self._called = True
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits
                self.loop.call_soon_threadsafe(self._wake_posted)

    def flush_soon(self, transport: Transport) -> None:
        self._unflushed.append(transport)
        if len(self._unflushed) == 1:
            self.loop.call_soon(self._flush)
        elif len(self._unflushed) == _FIRST_MESSAGE_CALLS:
            transport.flush()

    def set_alarm(self, when: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self.alarm = when
        self._timer = self.loop.call_later(max(when - time.monotonic(), _TIMER_SLACK_SECONDS), self._ring)

    def _ring(self) -> None:
        now, self.alarm = time.monotonic(), math.inf
        for inbox, until in self.sleeping.items():
            if until <= now:
                inbox.wake()
        if later := [until for until in self.sleeping.values() if until > now]:
            self.set_alarm(min(later))

    def _wake_posted(self) -> None:
        self._called = False
        while self._posted:
            self._posted.popleft().wake()

    def _flush(self) -> None:
        transports, self._unflushed = set(self._unflushed), []
        for transport in transports:
            transport.flush()


class Inbox:
    """One call's events."""

    _waiting: asyncio.Future[None] | None = None

    def __init__(self, waker: Waker) -> None:
        self.waker = waker
        self._events: list[object] = []

    def post(self, event: object) -> None:
        self._events.append(event)
        self.waker.wake(self)

    def wake(self) -> None:
        if self._waiting is not None and not self._waiting.done():
            self._waiting.set_result(None)

    async def get(self, until: float) -> object:
        """The next event, or None at about that time."""
        if not self._events:
            waker = self.waker
            self._waiting, waker.sleeping[self] = waker.loop.create_future(), until
            if until < waker.alarm:
                waker.set_alarm(until)
            try:
                await self._waiting
            finally:
                del waker.sleeping[self]
        return self._events.pop(0) if self._events else None


def on_a_thread(function: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
    return asyncio.wrap_future(spawn(function, *arguments))


async def finished(work: Callable[[], T]) -> T:
    """Even if the call is cancelled, since the work may be writing to `out`."""
    running = on_a_thread(work)
    try:
        return await asyncio.shield(running)
    finally:
        if not running.done():
            await asyncio.wait([running])

"""The short way for a small call whose layers and road are known: most calls of most programs.

The caller's own thread sends it. Threads that were answered together tend to call again together, so while
some are still to wake, the calls of the others are held, and then all go as one bundle. There is no timer.
Whatever goes wrong on the way is left to `Call`.
"""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

import grpc

from fuseline import codec
from fuseline.errors import FuselineError
from fuseline.operands import Operands
from fuseline.roads.call import Call
from fuseline.roads.link import Link
from fuseline.roads.local import LocalConnection
from fuseline.roads.part import HEADER_ROOM, contiguous, header_for, set_timeout
from fuseline.roads.plan import SMALL_BYTES
from fuseline.roads.router import Layout, Router
from fuseline.v1 import fuseline_pb2 as pb

_LARGEST_BUNDLE = 1 << 20
# What a message holds beside a bundle's rows, at most.
_MESSAGE_ROOM = 8 << 10
# A bundle has one deadline, so its calls' own must be this close.
_DEADLINE_SPREAD = 0.05
# Callers that take longer than this to wake are not waited for.
_LONGEST_HOLD = 0.01
_RETRIED = (grpc.StatusCode.ABORTED, grpc.StatusCode.UNAVAILABLE)


class Express:
    def __init__(self, router: Router) -> None:
        self.router = router
        self.lock = threading.Lock()
        self._held: list[SmallCall] = []
        self._waking: set[SmallCall] = set()
        self._hold_until = 0.0

    def start(
        self, operands: Operands, deadline: float, finished: Callable[[], None], *, blocking: bool
    ) -> "SmallCall | None":
        """Start the call if it can go this way. A `blocking` caller wakes as soon as it is answered."""
        router, local = self.router, None
        if router.attachment is not None:
            road = router.attachment.settled()
            if isinstance(road, LocalConnection):
                local = road
            elif road is None or router.attachment.required:
                return None
        limits = router.greeting if local is None else local.greeting
        layout = router.layouts.get(operands.layout_key)
        if limits is None or layout is None or not operands.suit(layout.versions, layout.columns):
            return None
        call = SmallCall(self, operands, layout, local, limits, deadline, finished, blocking)
        if not (len(operands.input) and call.size <= min(SMALL_BYTES, _room(limits))):
            return None
        with self.lock:
            self._held.append(call)
            if blocking and self._waking and time.monotonic() < self._hold_until:
                return call
        self._release()
        return call

    def expect(self, calls: "list[SmallCall]") -> None:
        """These callers are about to be woken. The lock must be held."""
        now = time.monotonic()
        if now > self._hold_until and not self._held:
            self._waking.clear()
        self._waking.update([call for call in calls if call.blocking])
        self._hold_until = now + _LONGEST_HOLD

    def woke(self, call: "SmallCall") -> None:
        with self.lock:
            self._waking.discard(call)
            if self._waking or not self._held:
                return
        # This caller will probably call again, and so take the held calls along, before that thread runs.
        self.router.workers.run(self._release)

    def _release(self) -> None:
        with self.lock:
            calls, self._held = self._held, []
        try:
            bundles: list[Bundle] = []
            for call in calls:
                if not any(bundle.take(call) for bundle in bundles):
                    bundles.append(Bundle(self, call))
            for bundle in bundles:
                bundle.send()
        except BaseException:  # a signal's: the other threads' calls must not be lost
            for call in calls:
                call.divert()
            raise


class SmallCall:
    """To the clients, the same as a `Call`. It is `open` until it is answered, failed or diverted."""

    def __init__(
        self,
        express: Express,
        operands: Operands,
        layout: Layout,
        local: LocalConnection | None,
        limits: pb.Greeting,
        deadline: float,
        finished: Callable[[], None],
        blocking: bool,
    ) -> None:
        self.operands, self.layout, self.local, self.limits = operands, layout, local, limits
        self.deadline, self.finished, self.blocking = deadline, finished, blocking
        self.input_bytes = operands.input.size * operands.dtype.itemsize
        self.output_bytes = len(operands.input) * layout.columns * operands.output_itemsize
        self.size = max(self.input_bytes, self.output_bytes)
        self.open = True
        self.bundle: Bundle | None = None
        self.answer: memoryview | None = None
        self._express = express
        self._error: FuselineError | None = None
        self._diverted: Call | None = None

    def divert(self) -> None:
        with self._express.lock:
            if not self.open:
                return
            self._diverted = Call(self._express.router, self.operands, self.deadline, self.finished)
            self.open, self.bundle = False, None
        self._diverted.start()

    def fail(self, error: FuselineError) -> None:
        with self._express.lock:
            was_open, self.open = self.open, False
            bundle, self.bundle = self.bundle, None
            if was_open:
                self._error = error
        if was_open:
            self.finished()
            if bundle is not None:
                bundle.cancel_if_unwanted()
        elif self._diverted is not None:
            self._diverted.fail(error)

    def settle(self) -> None:
        self._express.woke(self)
        if self._diverted is not None:
            self._diverted.settle()

    def result(self) -> Any:
        self._express.woke(self)
        if self._diverted is not None:
            return self._diverted.result()
        if self.answer is None:
            raise self.operands.refusal(self._error or FuselineError("the call has not ended"))
        return self.operands.result(self.operands.unpack(self.answer, self.layout.columns))


class Bundle:
    """One item on a link: a small call, or several dense ones of one kind with their rows joined."""

    def __init__(self, express: Express, first: SmallCall) -> None:
        self._express = express
        self._calls = [first]
        self._rows, self._bytes = len(first.operands.input), first.size
        self._deadline = first.deadline
        self._link: Link | None = None
        self._number = 0

    def take(self, call: SmallCall) -> bool:
        first, operands = self._calls[0], call.operands
        rows, size = self._rows + len(operands.input), self._bytes + call.size
        if not (
            call.blocking
            and first.blocking
            and operands.method == pb.METHOD_DENSE_LAYER
            and call.layout is first.layout
            and call.local is first.local
            and operands.dtype == first.operands.dtype
            and operands.output_dtype == first.operands.output_dtype
            and rows <= first.limits.max_bundle_rows
            and size <= _room(first.limits)
            and math.isclose(call.deadline, first.deadline, rel_tol=0, abs_tol=_DEADLINE_SPREAD)
        ):
            return False
        self._calls.append(call)
        self._rows, self._bytes, self._deadline = rows, size, max(self._deadline, call.deadline)
        return True

    def send(self) -> None:
        first = self._calls[0]
        header = self._header = header_for(first.operands, self._rows, first.layout.versions)
        header.restartable = True
        header.payload_bytes = sum([call.input_bytes for call in self._calls])
        if len(self._calls) > 1:
            header.bundled = len(self._calls)
        for call in self._calls:
            call.bundle = self
        try:
            self._link = self._express.router.small_link(0.0) if first.local is None else first.local.link
        except FuselineError as error:
            self.failed(error.with_traceback(None))
            return
        self._number = self._link.submit(self, at_once=True)
        if not self._number:
            self.failed(FuselineError("the stream has closed", grpc.StatusCode.UNAVAILABLE))

    def cancel_if_unwanted(self) -> None:
        if self._link is not None and self._number and not any(call.open for call in self._calls):
            self._link.notify(pb.StreamRequest(cancel=[self._number]))

    def size(self) -> int:
        return self._header.payload_bytes + self._header.ByteSize() + HEADER_ROOM

    def too_large(self, limit: int) -> FuselineError:
        return FuselineError("the server's message limit has changed", grpc.StatusCode.ABORTED)

    def write(self, number: int, message: pb.StreamRequest, payload: list[memoryview]) -> None:
        if not any(call.open for call in self._calls):
            raise FuselineError("the call was withdrawn before it was sent", grpc.StatusCode.CANCELLED)
        payload += [codec.bytes_of(contiguous(c.operands.input, c.operands.dtype)) for c in self._calls]
        self._header.id = number
        set_timeout(self._header, self._deadline)
        message.calls.append(self._header)

    def answered(self, reply: pb.Reply, payload: memoryview) -> None:
        if len(payload) != sum([call.output_bytes for call in self._calls]):
            self.failed(FuselineError("the reply has the wrong size", grpc.StatusCode.ABORTED))
            return
        offset, waiting = 0, []
        with self._express.lock:
            for call in self._calls:
                start, offset = offset, offset + call.output_bytes
                if call.open:
                    call.answer, call.open, call.bundle = payload[start:offset], False, None
                    waiting.append(call)
            self._express.expect(waiting)
        for call in waiting:
            call.finished()

    def failed(self, error: FuselineError) -> None:
        self._number = 0
        for call in self._calls:
            if error.code in _RETRIED:
                call.divert()
            else:
                call.fail(error)


def _room(limits: pb.Greeting) -> int:
    """The most bytes of input, or of output, in a bundle."""
    return min(_LARGEST_BUNDLE, limits.max_message_bytes - _MESSAGE_ROOM, limits.max_queue_bytes // 8)

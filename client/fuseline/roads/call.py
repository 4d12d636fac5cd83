"""One matvec, dense or top_k call, from choosing its road to its last chunk. It never waits."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import grpc

from fuseline.codec import Array
from fuseline.errors import FuselineError, ResourceExhaustedError
from fuseline.operands import Operands
from fuseline.roads import plan
from fuseline.roads.attachment import Outcome
from fuseline.roads.endpoint import RETRY_SECONDS, backoff
from fuseline.roads.link import Link
from fuseline.roads.local import LocalConnection
from fuseline.roads.part import Part, SharedPart, header_for
from fuseline.roads.router import Layout, Router
from fuseline.v1 import fuseline_pb2 as pb

_MOST_ABORTS = 20
_SECONDS_WITHOUT_STAGING = 1.0


class Call:
    """Driven by the threads that read replies; `finished` is called once, on any thread.

    An attempt needs the layers' versions and the output's width. If they are not remembered, a part of
    no rows asks for them. A part that meets an unavailable replica is sent again alone. When the
    versions turn out stale or the road fails, the call starts again, but only after every part of the
    old attempt has settled, so that no row of the result can come from another version.
    """

    def __init__(
        self, router: Router, operands: Operands, deadline: float, finished: Callable[[], None]
    ) -> None:
        self.operands = operands
        self.deadline = deadline
        self.done = False
        self._router = router
        self._finished = finished
        self._lock = threading.RLock()
        self._error: FuselineError | None = None
        self._outputs: tuple[Array, ...] = ()
        self._parts: set[Part] = set()
        self._todo: list[int] = []
        """The first rows of the chunks still to send, with the next one last."""
        self._links: list[Link] = []
        self._local: LocalConnection | None = None
        self._key = 0
        self._turn = self._writers = self._aborts = self._failures = 0
        self._failing_since = 0.0
        self._restarting = self._grpc_only = False
        router.calls.add(id(self))

    def start(self) -> None:
        attachment = self._router.attachment
        if attachment is None or self._grpc_only:
            self._begin(None)
        else:
            attachment.resolve(self._begin)

    def fail(self, error: FuselineError) -> None:
        """End the call, unless it has ended, and withdraw its parts."""
        with self._lock:
            if not self.done:
                self._error, self._outputs = error, ()
                self._finish()
                for part in self._parts:
                    part.cancel()
                self._parts.clear()

    def result(self) -> Any:
        """The answer or the error of a call that is done."""
        if self._error is None:
            return self.operands.result(self._outputs)
        self.settle()
        raise self.operands.refusal(self._error)

    def settle(self) -> None:
        """After a failure, let the copies into the caller's `out` that have begun come to their end."""
        while self._writers and self.operands.direct_out is not None:
            time.sleep(0.0005)

    def _finish(self) -> None:
        self.done = True
        self._router.calls.discard(id(self))
        self._hold([])
        self._finished()

    def _begin(self, road: Outcome | None) -> None:
        with self._lock:
            attachment, operands = self._router.attachment, self.operands
            if isinstance(road, FuselineError) and attachment is not None and attachment.required:
                self.fail(road)
            if self.done:
                return
            self._local = road if isinstance(road, LocalConnection) else None
            self._restarting = self._confirmed = False
            layout = self._router.layouts.get(operands.layout_key)
            try:
                if layout is not None and not self._aborts and self._may_trust(layout):
                    self._cut(layout)
                else:
                    self._ask_for_layout()
            except FuselineError as error:
                self.fail(error.with_traceback(None))

    def _may_trust(self, layout: Layout) -> bool:
        return self.operands.suit(layout.versions, layout.columns) and self._limits() is not None

    def _limits(self) -> pb.Greeting | None:
        return self._router.greeting if self._local is None else self._local.greeting

    def _ask_for_layout(self) -> None:
        self._small, self._plan, self._todo = True, plan.Plan(1, 1), []
        header = header_for(self.operands, 0, self.operands.versions)
        self._mark_as_chunk(header, last=False)
        self._hold([] if self._local is None else [self._local.link])
        self._send(Part(self, header, self.operands.input[:0], []))

    def _cut(self, layout: Layout) -> None:
        operands, local = self.operands, self._local
        operands.check_out(layout.columns)
        try:
            self._outputs = operands.allocate(layout.columns, self._router.results)
        except MemoryError as error:
            raise ResourceExhaustedError(f"this process has no memory for the result: {error}") from None
        self._versions = layout.versions
        rows, columns = operands.input.shape
        output_row = layout.columns * operands.output_itemsize
        row_bytes = max(columns * operands.dtype.itemsize, output_row, 1)
        self._small = rows * row_bytes <= plan.SMALL_BYTES
        limits = self._limits() or pb.Greeting()
        if local is None:
            self._plan = plan.over_grpc(rows, row_bytes, layout.inner_row_bytes, limits)
        else:
            staged = not self._small and not all(map(local.regions.span_of, (operands.input, *self._outputs)))
            if staged and time.monotonic() < self._router.shared_memory_resumes:
                self._grpc_only = True
                self._begin(None)
                return
            self._plan = plan.over_shared_memory(
                rows, row_bytes, layout.inner_row_bytes, limits, staged=staged
            )
        self._todo = list(range(0, max(rows, 1), self._plan.chunk_rows))[::-1]
        if local is not None:
            self._hold([local.link])
        elif self._aborts < 2 and not self._small:
            # After a second abort the replicas may disagree, so the call stays with the one just asked.
            self._hold([])
        self._fill_window()

    def _mark_as_chunk(self, header: pb.Call, *, last: bool) -> None:
        self._key = self._key or int.from_bytes(os.urandom(8))
        rows = len(self.operands.input)
        header.chunk.CopyFrom(pb.Chunk(key=self._key, total_rows=rows, last=last, continues=self._confirmed))

    def _fill_window(self) -> None:
        while self._todo and len(self._parts) < self._plan.window and not (self.done or self._restarting):
            start = self._todo.pop()
            rows = slice(start, start + self._plan.chunk_rows)
            source, targets = self.operands.input[rows], [output[rows] for output in self._outputs]
            header = header_for(self.operands, len(source), self._versions)
            header.restartable = True
            if self._key or self._todo:
                self._mark_as_chunk(header, last=not self._todo)
            if self._local is None or self._small:
                whole = Part(self, header, source, targets)
                # A wide row cannot be cut into chunks, so nothing else would overlap its copies.
                alone = len(source) == len(self.operands.input)
                whole.in_pieces = (
                    alone and whole.input_bytes > plan.WIDE_BYTES and len(self._router.calls) == 1
                )
                self._send(whole)
            else:
                part = SharedPart(self, header, source, targets)
                part.first_row = start
                self._parts.add(part)
                part.stage(self._local.link, self._local.regions, self._router.workers)

    def _send(self, part: Part) -> None:
        self._parts.add(part)
        if self._local is None:
            while not part.send(self._next_link()):
                pass
        elif not part.send(self._local.link):
            self.part_failed(part, FuselineError("the socket has closed", grpc.StatusCode.UNAVAILABLE))

    def _next_link(self) -> Link:
        links = [link for link in self._links if not link.closed]
        if not links:
            delay = backoff(self._failures)
            if self._small:
                self._hold([self._router.small_link(delay)])
            else:
                self._hold(self._router.bulk_links(min(len(self._todo) + 1, self._plan.window), delay))
            links = self._links
        self._turn += 1
        return links[self._turn % len(links)]

    def _hold(self, links: Iterable[Link]) -> None:
        """Each is held as soon as it comes, since a lane may renew its streams at any moment."""
        held: list[Link] = []
        for link in links:
            if link not in held:
                link.hold()
                held.append(link)
        for link in self._links:
            link.let_go()
        self._links = held

    def begin_writing(self) -> bool:
        with self._lock:
            self._writers += not self.done
            return not self.done

    def part_done(self, part: Part) -> None:
        with self._lock:
            self._writers -= 1
            self._parts.discard(part)
            self._confirmed = True
            if part.targets:
                self._failures = 0
            self._advance(None if part.targets else part.reply)

    def part_failed(self, part: Part, error: FuselineError) -> None:
        with self._lock:
            self._parts.discard(part)
            if not (self.done or self._restarting):
                try:
                    self._recover(part, error)
                except FuselineError as final:
                    self.fail(final.with_traceback(None))
            self._advance(None)

    def _advance(self, layout_reply: pb.Reply | None) -> None:
        if self.done:
            return
        try:
            if layout_reply is not None:
                layout = Layout(
                    tuple(layout_reply.versions), layout_reply.columns, layout_reply.inner_row_bytes
                )
                self._router.remember(self.operands.layout_key, layout)
                self._cut(layout)
            elif self._restarting:
                if not self._parts:
                    self.start()
            elif self._todo:
                self._fill_window()
            elif not self._parts:
                self._finish()
        except FuselineError as error:
            self.fail(error.with_traceback(None))

    def _recover(self, part: Part, error: FuselineError) -> None:
        """Arrange another try, or raise the error."""
        attachment = self._router.attachment
        if error.code == grpc.StatusCode.ABORTED and self._aborts < _MOST_ABORTS:
            self._aborts += 1
            self._restarting = True
        elif error.code == grpc.StatusCode.UNAVAILABLE and self._may_retry():
            if self._local is not None:
                self._restarting = True
            else:
                self._hold([link for link in self._links if link is not part.link])
                self._send(part)
        elif isinstance(part, SharedPart) and part.starved and self._parts:
            # The blocks that the other parts hold will do for the rest of the call.
            self._plan = self._plan._replace(window=len(self._parts))
            self._todo.append(part.first_row)
        elif isinstance(part, SharedPart) and part.starved and attachment and not attachment.required:
            self._router.shared_memory_resumes = time.monotonic() + _SECONDS_WITHOUT_STAGING
            self._restarting = self._grpc_only = True
        else:
            raise error

    def _may_retry(self) -> bool:
        if not self._failures:
            self._failing_since = time.monotonic()
        self._failures += 1
        return time.monotonic() - self._failing_since < RETRY_SECONDS

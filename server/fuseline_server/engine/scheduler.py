"""Which rows run next. There is no timer: whatever waits when its plan's turn comes goes as one batch."""

import time
from collections import deque
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from fuseline_server.messages import Outcome
from fuseline_server.models.plan import Plan

# With this many rows the weights are no longer the cost, so waiting for more gains nothing.
_ENOUGH_ROWS = 512
_SHRUNK_SECONDS = 10.0


@dataclass(slots=True, eq=False)
class Run:
    """See `messages.RUN`. `source` and `target` are addresses."""

    number: int
    plan: Plan
    rows: int
    deadline: float
    source: int
    target: int
    filters: Sequence[bytes]
    finish: Callable[["Run"], object]
    on_gpu: tuple[Tensor, Tensor] | None = None
    """The bytes from `source` on and from `target` on, if the kernels may use them where they lie."""
    outcome: Outcome = Outcome.OK
    taken: int = 0
    """The rows that have been put in batches."""
    running: int = 0
    """The unfinished batches that hold some of them."""
    started: float = 0.0
    compute_seconds: float = 0.0
    batch: tuple[int, int] = (0, 0)
    """The number and the rows of the last batch that held some of it."""


Piece: TypeAlias = tuple[Run, int, int]
"""A run, the first of its rows in a batch, and how many."""


class Queue:
    """The runs of one plan, in order of arrival."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.runs: deque[Run] = deque()
        self.rows = self.running = 0
        self.capacity, self.shrunk_until = plan.batch_rows, 0.0


class Scheduler:
    def __init__(self, scratch_bytes: int, fit: Callable[[Plan], object]) -> None:
        """`fit` brings a table's plan up to date with the table's size."""
        self.scratch_left, self._fit = scratch_bytes, fit
        # In order of turn: a queue that has had its turn goes to the end.
        self._queues: dict[bytes, Queue] = {}
        self._batches = 0

    def add(self, run: Run) -> None:
        queue = self._queues.get(run.plan.key) or self._queues.setdefault(run.plan.key, Queue(run.plan))
        queue.runs.append(run)
        queue.rows += run.rows

    def drop(self, run: Run, outcome: Outcome) -> None:
        """End a run, at once or else when the batches that hold its rows have ended."""
        run.outcome = run.outcome or outcome
        if run.taken < run.rows:
            queue = self._queues[run.plan.key]
            queue.runs.remove(run)
            queue.rows -= run.rows - run.taken
            run.taken = run.rows
        if not run.running:
            run.finish(run)

    def take(self, room: Container[bool]) -> list[Piece]:
        """The batch to launch now, if any. `room` has the values of `Plan.quick` that may go."""
        for key, queue in list(self._queues.items()):
            plan = queue.plan
            if not (queue.runs or queue.running):
                del self._queues[key]
            elif (
                # Behind a running batch, a small one waits and grows.
                (not queue.running or queue.rows >= min(queue.capacity, _ENOUGH_ROWS))
                and plan.quick in room
                and (self.scratch_left >= 0 or not plan.scratch_row_bytes)
                and (pieces := self._fill(queue))
            ):
                self._queues[key] = self._queues.pop(key)
                queue.running += 1
                return pieces
        return []

    def finish(self, pieces: list[Piece], compute_seconds: float = 0.0) -> None:
        self._queues[pieces[0][0].plan.key].running -= 1
        self._batches += 1
        batch = self._batches, sum([count for _, _, count in pieces])
        for run, _, _ in pieces:
            run.batch = batch
            run.running -= 1
            run.compute_seconds += compute_seconds
            if not run.running and run.taken == run.rows:
                run.finish(run)

    def retry(self, pieces: list[Piece], outcome: Outcome) -> None:
        """The batch just taken has raised. Halve it, so that only a row that fails alone fails its run."""
        queue, rows = self._queues[pieces[0][0].plan.key], sum([count for _, _, count in pieces])
        queue.shrunk_until = time.monotonic() + _SHRUNK_SECONDS
        queue.capacity = rows // 2 or queue.plan.batch_rows
        for run, first, _ in reversed(pieces):
            if rows == 1 or run.outcome:
                self.drop(run, outcome)
                continue
            if run.taken == run.rows:
                queue.runs.appendleft(run)
            queue.rows += run.taken - first
            run.taken = first
        self.finish(pieces)

    def _fill(self, queue: Queue) -> list[Piece]:
        now, pieces = time.monotonic(), []
        if queue.plan.schema:
            self._fit(queue.plan)
        if now > queue.shrunk_until:
            queue.capacity = queue.plan.batch_rows
        room = queue.capacity
        while queue.runs and room:
            run = queue.runs[0]
            if now > run.deadline:
                self.drop(run, Outcome.DROPPED)
                continue
            count = min(run.rows - run.taken, room)
            if count < run.rows - run.taken and run.rows <= queue.capacity:
                break  # it will fit whole in the next batch
            pieces.append((run, run.taken, count))
            room -= count
            queue.rows -= count
            run.taken += count
            run.running += 1
            run.started = run.started or now
            if run.taken == run.rows:
                queue.runs.popleft()
        return pieces

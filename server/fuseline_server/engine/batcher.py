"""Which rows run next. There is no timer: whatever waits when its turn comes goes as one batch."""

import time
from collections import deque

from fuseline_server.engine.batch import Batch, Piece
from fuseline_server.engine.jobs import Job
from fuseline_server.engine.plans import Plan

# With this many rows the weights are no longer the cost, so waiting for more gains nothing.
_ENOUGH_ROWS = 512
_EARLY_UPLOAD_BYTES = 128 << 10
_MAX_OPEN_BATCHES = 2
_SHRUNK_SECONDS = 10.0


class Lane:
    """The jobs of one plan, in order of arrival."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.jobs: deque[Job] = deque()
        self.waiting_rows = 0
        self.running = 0
        """Batches launched and not yet finished."""
        self.open: Batch | None = None
        """A batch that is being uploaded, and can still take rows."""
        self._shrunk_rows = 0
        self._shrunk_until = 0.0

    @property
    def capacity(self) -> int:
        if self.open is not None:
            return self.open.capacity
        if self._shrunk_rows and time.monotonic() < self._shrunk_until:
            return self._shrunk_rows
        return self.plan.batch_rows

    def ready(self) -> bool:
        """Whether to launch now. Behind a running batch, a small one waits and grows."""
        rows = self.waiting_rows + (self.open.rows if self.open is not None else 0)
        if not rows or not self.running:
            return rows > 0
        return rows >= min(self.capacity, _ENOUGH_ROWS) or bool(self.jobs and self.jobs[0].taken)

    def take(self, dropped: list[Job]) -> list[Piece]:
        """The next rows that fit. Jobs that nobody waits for go to `dropped` instead, unrun."""
        capacity = self.capacity
        room = capacity - (self.open.rows if self.open is not None else 0)
        now = time.monotonic()
        jobs = self.jobs
        pieces: list[Piece] = []
        while jobs and room:
            job = jobs[0]
            first = job.taken
            count = job.rows - first
            if job.abandoned(now):
                if not job.running:
                    dropped.append(job)
            elif count > room and job.rows <= capacity:
                break
            else:
                count = min(count, room)
                room -= count
                job.running += 1
                pieces.append((job, first, count))
                if not first:
                    job.queue_seconds = now - job.submitted
            job.taken += count
            self.waiting_rows -= count
            if job.taken == job.rows:
                jobs.popleft()
        return pieces

    def put_back(self, batch: Batch) -> None:
        """Undo the latest `take`s, which made this batch."""
        for job, first, _ in reversed(batch.pieces):
            if job.taken == job.rows:
                self.jobs.appendleft(job)
            self.waiting_rows += job.taken - first
            job.taken = first
            job.running -= 1

    def shrink(self, rows: int) -> None:
        """Make smaller batches for a while, since memory is short."""
        self._shrunk_rows = rows
        self._shrunk_until = time.monotonic() + _SHRUNK_SECONDS


class Batcher:
    def __init__(self) -> None:
        # In order of turn: a lane that has had its turn goes to the end.
        self._lanes: dict[Plan, Lane] = {}

    def add(self, job: Job) -> None:
        lane = self._lanes.get(job.plan)
        if lane is None:
            lane = self._lanes[job.plan] = Lane(job.plan)
        lane.jobs.append(job)
        lane.waiting_rows += job.rows

    def next_to_launch(self) -> Lane | None:
        for lane in self._lanes.values():
            if lane.ready():
                self._lanes[lane.plan] = self._lanes.pop(lane.plan)
                return lane
        return None

    def next_to_upload(self) -> Lane | None:
        """A lane that is waiting for its running batch, with inputs large enough to send ahead."""
        open_batches = sum(lane.open is not None for lane in self._lanes.values())
        for lane in self._lanes.values():
            if (
                lane.waiting_rows * lane.plan.input_row_bytes >= _EARLY_UPLOAD_BYTES
                and (lane.open is not None or open_batches < _MAX_OPEN_BATCHES)
                and not lane.ready()
            ):
                return lane
        return None

    def tidy(self, lane: Lane) -> None:
        """Forget a lane that has no work, since it holds its layers."""
        if not lane.jobs and not lane.running and lane.open is None:
            self._lanes.pop(lane.plan, None)

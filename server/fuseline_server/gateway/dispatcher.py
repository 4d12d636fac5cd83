"""Admits calls, lays their rows side by side in runs for the engine, and shares out its answers."""

import asyncio
import itertools
import pickle
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from fuseline_server.errors import Cancelled, InternalError, Overloaded, ServerError, Unavailable
from fuseline_server.gateway.buffers import Buffer
from fuseline_server.gateway.gateway import Gateway
from fuseline_server.gateway.scope import Batch, CallScope
from fuseline_server.messages import DONE, RUN, Outcome
from fuseline_server.models.plan import Plan
from fuseline_server.tasks import in_background

_JOINED_BYTES, _JOINED_FILTER_BYTES = 1 << 20, 16 << 10
# Stands for rows that are in their run's buffer. Their message may be far larger than what was charged.
_COPIED = memoryview(b"")
# A gateway that is awake for a lone call stays so for this much longer, while the engine has that call.
_AWAITED_SECONDS = 0.02


class Span(NamedTuple):
    buffer: Buffer
    offset: int


@dataclass(slots=True, eq=False)
class Job:
    """A call's rows. A `Span` is memory that the device uses in place."""

    scope: CallScope
    plan: Plan
    rows: int
    source: memoryview | Span
    target: Span | None = None
    outputs: Sequence[memoryview] = ()
    """Without a `target`: the bytes of each of the plan's outputs, valid until the scope is left."""
    queue_seconds: float = 0.0
    compute_seconds: float = 0.0
    admitted: float = 0.0
    done: "Done | None" = None
    prepare: "Callable[[Dispatcher, Job, int, Done], None] | None" = None
    """Stands in for the first `submit`, and calls the second. A search has one, which sets what follows."""
    k: int = 0
    filters: Sequence[bytes] = ()
    """Each row's, encoded, if any row has one."""
    filter_bytes: int = 0
    extra_bytes: int = 0


Done: TypeAlias = Callable[[Job, ServerError | None], object]


class _Run:
    def __init__(self, number: int, jobs: list[Job]) -> None:
        self.number, self.jobs, self.plan = number, jobs, jobs[0].plan
        self.rows = sum([job.rows for job in jobs])
        self.needs: list[tuple[object, int]] = [
            (jobs[0].source, self.rows * self.plan.input_row_bytes),
            (jobs[0].target, self.rows * self.plan.output_row_bytes),
        ]
        if self.plan.schema and any(job.filters for job in jobs):
            self.filters = pickle.dumps([each for job in jobs for each in job.filters or [b""] * job.rows])
            self.needs.append((None, len(self.filters)))
        self.spans: list[Span] = []
        """The memory for each of `needs`, as far as it has been found."""


class Dispatcher(asyncio.Protocol):
    def __init__(self, gateway: Gateway) -> None:
        self.gateway, self._loop = gateway, asyncio.get_running_loop()
        self._waiting: dict[Plan, list[Job]] = {}
        self.preparing: set[Job] = set()
        """Accepted jobs that their `prepare` has yet to submit."""
        self._runs: dict[int, _Run] = {}
        self._numbers = itertools.count(1)
        self._received = b""
        self._answered = self._awake_until = 0.0
        self._following = False

    def submit(self, job: Job, max_output_bytes: int, done: Done) -> None:
        """Raises, or else calls `done` once, when the device has finished with the job's memory."""
        plan, prepare = job.plan, job.prepare
        if prepare is not None:
            job.prepare = None
            prepare(self, job, max_output_bytes, done)
            return
        if not job.rows:
            job.outputs = [memoryview(b"")] * len(plan.output_row_sizes)
            done(job, None)
            return
        job.scope.admit(self._cost(job, max_output_bytes), plan.ids)
        # Only now: `done` may refer to the job, and a refused request would wait for the collector.
        job.done, job.admitted = done, time.monotonic()
        if not self._waiting:
            # The calls that are read in this turn of the loop go together.
            self._loop.call_soon(self._flush)
        self._waiting.setdefault(plan, []).append(job)

    def expect(self) -> None:
        """A lone call is on its way. Wake the engine meanwhile."""
        if self._stay_awake():
            self._engine.write(bytes(RUN.size))

    def uses(self, model: int) -> bool:
        return any(model in job.plan.ids for job in self._jobs())

    def abandon(self, cause: str) -> None:
        """Fail every call now. The runs keep their memory, in case the engine still comes to them."""
        for job in self._jobs():
            job.scope.cancel()
            end(job, Unavailable(cause))

    def _jobs(self) -> list[Job]:
        running = (run.jobs for run in self._runs.values())
        return list(itertools.chain(self.preparing, *self._waiting.values(), *running))

    def _cost(self, job: Job, max_output_bytes: int) -> int:
        """A client's shared memory has its own quota, and costs the queue only the batch on the device."""
        plan, rows, limit = job.plan, job.rows, self.gateway.ledger.max_bytes
        shared = isinstance(job.source, Span) and not job.source.buffer.memory
        passing = shared * plan.input_row_bytes + (plan.output_row_bytes if job.target else 0)
        held = rows * (plan.input_row_bytes + plan.output_row_bytes - passing) + job.filter_bytes
        if held > limit or (not job.target and rows * plan.output_row_bytes > max_output_bytes):
            raise plan.too_large(rows, held, 0 if job.target else max_output_bytes)
        extra = job.extra_bytes + (passing and min(rows, plan.batch_rows) * passing)
        return min(held + extra, limit) if extra else held

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for plan, jobs in waiting.items():
            most_rows, rows = min(plan.batch_rows, _JOINED_BYTES // plan.row_bytes), 0
            joined: list[Job] = []
            for job in jobs:
                large = job.rows > most_rows or job.filter_bytes > _JOINED_FILTER_BYTES
                if job.scope.cancelled:
                    end(job, Cancelled())
                elif large or job.target or isinstance(job.source, Span):
                    self._start([job])
                elif rows + job.rows > most_rows:
                    self._start(joined)
                    joined, rows = [job], job.rows
                else:
                    joined.append(job)
                    rows += job.rows
            if joined:
                self._start(joined)
            if plan.quick:
                self._stay_awake()

    def _start(self, jobs: list[Job]) -> None:
        run = _Run(next(self._numbers), jobs)
        self._runs[run.number] = run
        if missing := self._find_memory(run):
            in_background(self._start_with_new_memory(run, missing))
        else:
            self._send(run)

    def _find_memory(self, run: _Run) -> int:
        """Returns the size of a buffer that the pool lacks, if any."""
        for given, size in run.needs[len(run.spans) :]:
            if isinstance(given, Span):
                given.buffer.hold()
                run.spans.append(given)
            elif buffer := self.gateway.pool.take(size):
                run.spans.append(Span(buffer, buffer.offset))
            else:
                return size
        run.needs.clear()  # the source may keep a large message
        return 0

    async def _start_with_new_memory(self, run: _Run, missing: int) -> None:
        try:
            while missing:
                (await self.gateway.pool.obtain(missing)).release()
                missing = self._find_memory(run)
        except ServerError as error:
            for job in run.jobs:
                end(job, type(error)(str(error)))
        if missing or any(job.done is None or job.scope.cancelled for job in run.jobs):
            self._finish(run, Outcome.DROPPED, 0.0, 0.0, 0, 0)
        else:
            self._send(run)

    def _send(self, run: _Run) -> None:
        (source, source_at), (target, target_at), *rest = run.spans
        stop, filters = 0, (0, 0, 0)
        withdraw = partial(self._engine.write, RUN.pack(run.number, b"", 0, 0, 0, 0, 0, 0, 0, 0, 0))
        for job in run.jobs:
            job.scope.on_cancel = withdraw
            if not isinstance(job.source, Span):
                start, stop = stop, stop + len(job.source)
                source.memory[start:stop] = job.source
                job.source = _COPIED
        for buffer, offset in rest:
            buffer.memory[: len(run.filters)] = run.filters
            filters, run.filters = (buffer.region, offset, len(run.filters)), b""
        deadline = min([job.scope.deadline for job in run.jobs])
        places = (source.region, source_at, target.region, target_at, *filters)
        self._engine.write(RUN.pack(run.number, run.plan.key, run.rows, deadline, *places))

    def connection_made(self, transport: Any) -> None:
        self._engine: asyncio.WriteTransport = transport

    def data_received(self, data: bytes) -> None:
        data = self._received + data
        whole = len(data) - len(data) % DONE.size
        self._received, self._answered = data[whole:], time.monotonic()
        for number, *record in DONE.iter_unpack(data[:whole]):
            self._finish(self._runs[number], *record)
        if self._awake_until:  # for the next call too, while calls follow one another
            self._awake_until = self._answered + self._following * self.gateway.settings.busy_poll

    def _finish(self, run: _Run, outcome: int, started: float, compute_seconds: float, *last: int) -> None:
        del self._runs[run.number]
        if self.gateway.diagnosis is not None:
            batch, now = Batch(started, compute_seconds, *last), time.monotonic()
            for job in [job for job in run.jobs if job.scope.watched]:
                scope = job.scope
                if scope.batch is None:  # a search may come twice
                    scope.read_at = job.admitted
                scope.batch, scope.computed_at = batch, now
        plan, row = run.plan, 0
        for job in run.jobs:
            job.scope.on_cancel = None
            if job.done is None:
                pass
            elif outcome == Outcome.OK:
                job.queue_seconds, job.compute_seconds = started - job.admitted, compute_seconds
                self.gateway.counts.waits[plan.name].observe(job.queue_seconds)
                if not job.target:
                    job.scope.hold(target := run.spans[1].buffer)
                    job.outputs, start = (outputs := []), 0
                    for size in plan.output_row_sizes:
                        outputs.append(target.memory[start + row * size : start + (row + job.rows) * size])
                        start += run.rows * size
                end(job, None)
            elif len(run.jobs) > 1 and not job.scope.cancelled:
                if job.source is _COPIED:
                    inputs, size = run.spans[0].buffer.memory, plan.input_row_bytes
                    job.source = memoryview(bytes(inputs[row * size : (row + job.rows) * size]))
                self._start([job])  # alone, so that another call's fault or leaving is not its own
            elif outcome == Outcome.OUT_OF_MEMORY:
                device = self.gateway.setup.device.device
                end(job, Overloaded(f"out of memory on {device}, even for one row at a time"))
            else:
                end(job, InternalError() if outcome == Outcome.FAILED else Cancelled())
            row += job.rows
        for buffer, _ in run.spans:
            buffer.release()

    def _stay_awake(self) -> bool:
        """Waking the loop is a good part of a lone caller's time. Among many, polling only takes cores."""
        now, seconds = time.monotonic(), self.gateway.settings.busy_poll
        if not seconds or sum(self.gateway.ledger.calls) > 1:
            return False
        if not self._awake_until:
            self._loop.call_soon(self._poll)
        self._awake_until, self._following = now + seconds, now < self._answered + seconds
        return True

    def _poll(self) -> None:
        until = self._awake_until + bool(self._runs) * _AWAITED_SECONDS
        if time.monotonic() < until and sum(self.gateway.ledger.calls) <= 1:
            self._loop.call_soon(self._poll)
        else:
            self._awake_until = 0.0


def end(job: Job, failure: ServerError | None) -> None:
    done, job.done = job.done, None
    if done is not None:
        done(job, failure)

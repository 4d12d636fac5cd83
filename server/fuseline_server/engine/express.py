"""Small calls, launched and polled on the event loop's own thread.

Handing such a batch to the runner and back takes two wake-ups and several turns at the GIL, which together
cost many times what the batch does. Nothing here waits for the device, and whatever fails goes to the runner.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fuseline_server.engine.batch import Timing
from fuseline_server.engine.buffers import DeviceBuffer, HostBuffer
from fuseline_server.engine.device import Device, Event
from fuseline_server.engine.jobs import Job
from fuseline_server.engine.plans import Plan
from fuseline_server.engine.requests import Operation
from fuseline_server.engine.runner import Completion

logger = logging.getLogger(__name__)

_BATCH_BYTES = 1 << 20
_WORKSPACE_BYTES = 16 << 20
# A batch is polled at every turn of the loop for so long, and then by a timer.
_EAGER_SECONDS = 0.002
_POLL_SECONDS = 0.001


class _Flight(NamedTuple):
    plan: Plan
    jobs: list[Job]
    rows: int
    launched: float
    host: HostBuffer
    offsets: list[int]
    """Where each output begins in `host`."""
    results: Sequence[torch.Tensor]
    marks: tuple[Event, Event, Event, Event]
    """Before the upload, the kernels and the download, and at the end."""


class Express:
    """One batch at a time, on a stream of its own. Whatever comes meanwhile makes up the next."""

    def __init__(
        self,
        device: Device,
        busy_poll: float,
        deliver: Callable[[Completion], object],
        hand_over: Callable[[Job], object],
        on_loss: Callable[[BaseException], object],
    ) -> None:
        self.waited_seconds = 0.0
        """At least how long the batch in flight has taken, not counting any pause of the process."""
        self._deliver = deliver
        self._hand_over = hand_over
        self._on_loss = on_loss
        self._loop = asyncio.get_running_loop()
        self._most_weights = device.express_weights
        self._upload, self._download = device.bind_express()
        self._input, self._output = DeviceBuffer(device, _BATCH_BYTES), DeviceBuffer(device, _BATCH_BYTES)
        self._workspace = device.allocate(_WORKSPACE_BYTES)
        self._host_input = HostBuffer(device, _BATCH_BYTES)
        # One is read by the callbacks while the next batch fills the other.
        self._host_outputs = deque(HostBuffer(device, _BATCH_BYTES) for _ in range(2))
        # In order of turn: a plan that has had its turn goes to the end.
        self._waiting: dict[Plan, deque[Job]] = {}
        self._flight: _Flight | None = None
        self._stepping = False
        # Waking the loop costs a caller a fifth of a small call. It is kept awake only while that pays:
        # when the last call came within this long of the answer before it.
        self._busy_poll = busy_poll if device.torch_device.type == "cuda" else 0.0
        self._awake_seconds = self._landed = 0.0

    def takes(self, job: Job) -> bool:
        plan = job.plan
        return plan.few and plan.weights <= self._most_weights and job.rows * plan.row_bytes <= _BATCH_BYTES

    def submit(self, job: Job) -> None:
        jobs = self._waiting.get(job.plan)
        if jobs is None:
            jobs = self._waiting[job.plan] = deque()
        jobs.append(job)
        self._awake_seconds = self._busy_poll if job.submitted < self._landed + self._busy_poll else 0.0
        if not self._stepping:
            self._stepping = True
            self._loop.call_soon(self._step)

    def flush(self) -> None:
        """Launch a batch unless one is in flight. No callback comes before this returns."""
        while self._waiting and self._flight is None:
            plan, jobs, rows = self._take()
            try:
                if jobs:
                    self._flight = self._launch(plan, jobs, rows)
            except Exception as error:
                # The runner tries smaller batches, and knows which errors the device survives.
                logger.debug("a small batch failed", extra={"layer": plan.name, "cause": repr(error)})
                for job in jobs:
                    self._hand_over(job)

    def stop(self) -> None:
        self._waiting.clear()

    def _step(self) -> None:
        self.flush()
        try:
            flight = self._flight
            if flight is not None and flight.marks[-1].reached():
                self._flight, self.waited_seconds = None, 0.0
                self.flush()
                self._deliver(_land(flight))
                self._landed = time.monotonic()
        except Exception as error:
            self._on_loss(error)
            return
        if self._flight is not None and time.monotonic() > self._flight.launched + _EAGER_SECONDS:
            self.waited_seconds += _POLL_SECONDS
            self._loop.call_later(_POLL_SECONDS, self._step)
        elif (
            self._flight is not None or self._waiting or time.monotonic() < self._landed + self._awake_seconds
        ):
            self._loop.call_soon(self._step)
        else:
            self._stepping = False

    def _take(self) -> tuple[Plan, list[Job], int]:
        """The next plan's jobs that fit in a batch. Those that nobody waits for are answered unrun."""
        plan = next(iter(self._waiting))
        waiting = self._waiting.pop(plan)
        capacity = min(plan.batch_rows, _BATCH_BYTES // plan.row_bytes)
        now, rows = time.monotonic(), 0
        jobs: list[Job] = []
        while waiting and (not rows or rows + waiting[0].rows <= capacity):
            job = waiting.popleft()
            if job.abandoned(now):
                self._loop.call_soon(self._deliver, Completion([job], [], None))
            else:
                job.queue_seconds = now - job.submitted
                rows += job.rows
                jobs.append(job)
        if waiting:
            self._waiting[plan] = waiting
        return plan, jobs, rows

    def _launch(self, plan: Plan, jobs: list[Job], rows: int) -> _Flight:
        staged, size = self._host_input.view, 0
        for job in jobs:
            start, size = size, size + job.input.size
            staged[start:size] = job.input.data
        upload, download = self._upload, self._download
        began = upload.mark()
        upload.copy(self._input.address, self._host_input.address, size)
        uploaded = upload.mark()
        target = None if plan.operation is Operation.TOP_K else self._output
        results = plan.run(self._input, target, rows, self._workspace)
        computed = download.mark()

        host, offsets, end = self._host_outputs[0], [], rows * plan.output_row_bytes
        # From the back, which puts top-k's indices first, where they are aligned.
        for result, row_size in zip(results, plan.output_row_sizes, strict=True):
            end -= rows * row_size
            offsets.append(end)
            download.copy(host.address + end, result.data_ptr(), rows * row_size)
        marks = (began, uploaded, computed, download.mark())
        self._host_outputs.rotate()
        return _Flight(plan, jobs, rows, time.monotonic(), host, offsets, results, marks)


def _land(flight: _Flight) -> Completion:
    """Give each job its rows of the output."""
    plan, memory = flight.plan, flight.host.array
    began, uploaded, computed, done = flight.marks
    compute_seconds = computed.seconds_since(uploaded)
    for index, offset in enumerate(flight.offsets):
        dtype, row_size = plan.output_dtypes[index], plan.output_row_sizes[index]
        for job in flight.jobs:
            job.compute_seconds = compute_seconds
            if job.out is None:
                job.outputs += (np.ndarray(job.shape, dtype, memory, offset),)
            else:
                job.out[index][:] = memory[offset : offset + job.rows * row_size]
            offset += job.rows * row_size
    transfer_seconds = done.seconds_since(began) - compute_seconds
    return Completion(flight.jobs, [], Timing(plan.name, flight.rows, compute_seconds, transfer_seconds))

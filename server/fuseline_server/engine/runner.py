"""The one thread that drives the device."""

import logging
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from fuseline_server.engine.batch import Batch, Timing
from fuseline_server.engine.batcher import Batcher, Lane
from fuseline_server.engine.buffers import Buffers, HostBuffer
from fuseline_server.engine.device import Device, is_out_of_memory
from fuseline_server.engine.jobs import Job
from fuseline_server.errors import InternalError, Overloaded, ServerError

logger = logging.getLogger(__name__)

# One batch going up, one computing, one coming down, and one to cover the host's delays.
_MAX_IN_FLIGHT = 4
# The runner blocks on a batch shorter than this. Behind a longer one it polls, so as to take new work.
_BLOCKING_SECONDS = 0.001
_POLL_SECONDS = 0.0001
_IDLE_SECONDS = 1.0


class Completion(NamedTuple):
    """Jobs that the runner is done with, and the buffers that their outputs are views of."""

    jobs: list[Job]
    buffers: list[HostBuffer]
    timing: Timing | None


class Runner:
    def __init__(
        self,
        device: Device,
        buffers: Buffers,
        on_completion: Callable[[Completion], object],
        on_death: Callable[[BaseException], object],
    ) -> None:
        self.progress = 0
        """Grows at least once a second, unless the thread or the device is stuck."""
        self._device = device
        self._buffers = buffers
        self._on_completion = on_completion
        self._on_death = on_death
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._batcher = Batcher()
        self._in_flight: deque[tuple[Lane, Batch]] = deque()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="runner", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def submit(self, job: Job) -> None:
        self._inbox.put(job)

    def stop(self) -> None:
        self._stopping = True
        self._inbox.put(None)

    def _run(self) -> None:
        try:
            self._device.bind_runner()
            while not self._stopping:
                self._step()
        except BaseException as error:
            self._on_death(error)

    def _step(self) -> None:
        while self._in_flight and self._in_flight[0][1].done.reached():
            self._retire()
        for _ in range(self._inbox.qsize()):
            self._receive(None)

        if len(self._in_flight) < _MAX_IN_FLIGHT and (lane := self._batcher.next_to_launch()):
            self._advance(lane, launch=True)
        elif not self._in_flight:
            self.progress += 1
            if not self._receive(_IDLE_SECONDS):
                # A GPU can be lost while nothing runs on it.
                self._device.synchronize()
                self._buffers.host.shrink()
                self._buffers.device.shrink()
        elif lane := self._batcher.next_to_upload():
            self._advance(lane, launch=False)
        elif self._in_flight[0][1].plan.seconds < _BLOCKING_SECONDS:
            self._in_flight[0][1].done.wait()
            self._retire()
        else:
            self._receive(_POLL_SECONDS)

    def _receive(self, timeout: float | None) -> bool:
        try:
            job = self._inbox.get(timeout=timeout)
        except queue.Empty:
            return False
        if job is not None:
            self._batcher.add(job)
        return True

    def _advance(self, lane: Lane, launch: bool) -> None:
        dropped: list[Job] = []
        pieces = lane.take(dropped)
        if dropped:
            self._on_completion(Completion(dropped, [], None))
        if pieces and lane.open is None:
            # A batch that leaves at once needs no room to grow.
            capacity = sum([count for _, _, count in pieces]) if launch else lane.capacity
            lane.open = Batch(lane.plan, capacity, self._device, self._buffers)

        if (batch := lane.open) is not None:
            failure: ServerError | None = None
            try:
                if pieces:
                    batch.add(pieces)
                if launch:
                    batch.launch()
                    self._in_flight.append((lane, batch))
                    lane.open = None
                    lane.running += 1
            except Exception as error:
                # If this raises too, the error is sticky and the runner dies.
                self._device.synchronize()
                failure = self._explain(error, batch)
            # Outside the handler, whose traceback would keep the failed call's tensors alive.
            if failure is not None:
                self._recover(lane, batch, failure)
        self._batcher.tidy(lane)

    def _retire(self) -> None:
        lane, batch = self._in_flight.popleft()
        timing = batch.finish()
        self.progress += 1
        lane.running -= 1
        self._batcher.tidy(lane)
        self._on_completion(Completion(_finished_jobs(batch), batch.host_outputs, timing))

    def _explain(self, error: Exception, batch: Batch) -> ServerError:
        fields = {"layer": batch.plan.name, "rows": batch.rows}
        if is_out_of_memory(error):
            logger.warning("a batch ran out of memory", extra=fields)
            return Overloaded(f"out of memory on {self._device.torch_device}, even for one row at a time")
        logger.error("a batch failed", extra=fields, exc_info=error)
        return InternalError()

    def _recover(self, lane: Lane, batch: Batch, failure: ServerError) -> None:
        """Try smaller batches, so that only a row which fails by itself fails its call."""
        while self._in_flight:
            self._retire()
        batch.discard()
        self.progress += 1
        lane.open = None
        self._buffers.device.shrink(0)
        self._buffers.host.shrink(0)
        self._device.trim()
        if batch.rows > 1 or lane.capacity > 1:
            lane.put_back(batch)
            lane.shrink(max(1, batch.rows // 2))
        else:
            batch.pieces[0][0].error = failure
            self._on_completion(Completion(_finished_jobs(batch), [], None))


def _finished_jobs(batch: Batch) -> list[Job]:
    finished = []
    for job, _, _ in batch.pieces:
        job.running -= 1
        if not job.running and job.taken == job.rows:
            finished.append(job)
    return finished

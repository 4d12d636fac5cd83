"""The one door from the transports to the device. Every method is for the event loop's thread."""

import asyncio
import logging
from functools import partial

from fuseline_server.engine.admission import Admission
from fuseline_server.engine.buffers import Buffers, HostBuffer
from fuseline_server.engine.device import Device
from fuseline_server.engine.express import Express
from fuseline_server.engine.jobs import Job
from fuseline_server.engine.library import Library
from fuseline_server.engine.loader import Loader
from fuseline_server.engine.plans import Planner
from fuseline_server.engine.registry import Registry
from fuseline_server.engine.requests import Array, Callback, Lease, Request, Result
from fuseline_server.engine.runner import Completion, Runner
from fuseline_server.errors import Overloaded, ServerError, Unavailable
from fuseline_server.metrics import Metrics
from fuseline_server.settings import Settings

logger = logging.getLogger(__name__)

# Far beyond any batch, even on the CPU.
_STUCK_SECONDS = 120

_STARTING = "the server is starting"
_DRAINING = "the server is shutting down"
_LOST = "the server has lost its device and is shutting down"


class Engine:
    def __init__(self, device: Device, settings: Settings, metrics: Metrics) -> None:
        self.device = device
        self.admission = Admission(
            settings.max_queue_bytes, settings.max_queue_calls, settings.max_message_bytes
        )
        self.lost = asyncio.Event()
        """Set when the device or the runner is gone for good."""
        self._loop = asyncio.get_running_loop()
        self._metrics = metrics
        self._refusal: str | None = _STARTING
        self._buffers = Buffers(device)
        self._watchdog: asyncio.Task[None] | None = None

        def on_completion(completion: Completion) -> None:
            self._loop.call_soon_threadsafe(self._deliver, completion)

        def on_loss(cause: BaseException) -> None:
            self._loop.call_soon_threadsafe(self._give_up, cause)

        registry = Registry()
        self._planner = Planner(registry, device.slice_products)
        self._runner = Runner(device, self._buffers, on_completion, on_loss)
        self._express = Express(device, settings.busy_poll, self._deliver, self._runner.submit, self._give_up)
        loader = Loader(device, self._buffers, on_loss)
        self.library = Library(registry, self._planner, loader, metrics, device.total_memory)

        metrics.queue_depth.set_function(lambda: len(self.admission.jobs))
        metrics.queue_bytes.set_function(lambda: self.admission.bytes)
        metrics.queue_limit_bytes.set(settings.max_queue_bytes)
        metrics.ready.set_function(lambda: self._refusal is None)

    def start(self) -> None:
        self._runner.start()
        self._watchdog = asyncio.create_task(self._watch_runner())
        if self._refusal is _STARTING:
            self._refusal = None

    def check_serving(self) -> None:
        if self._refusal is not None:
            raise Unavailable(self._refusal)

    def submit(self, request: Request, callback: Callback) -> Job:
        """Accept a request, or raise the reason why not. Once accepted, it gets exactly one callback."""
        if self._refusal is not None and not (request.continues and self._refusal is _DRAINING):
            raise Unavailable(self._refusal)
        job = Job(request, self._planner, callback)
        self.admission.admit(job, request.max_output_bytes)
        if not job.rows:
            self._loop.call_soon(self._deliver, Completion([job], [], None))
        elif self._express.takes(job):
            self._express.submit(job)
        else:
            self._runner.submit(job)
        return job

    def flush(self) -> None:
        """Start the small calls just submitted now, not at the loop's next turn. Callbacks come later."""
        self._express.flush()

    async def pin(self, region: Array) -> None:
        """Let requests use this memory in place. It must stay mapped until `unpin` has returned."""
        try:
            await asyncio.to_thread(self.device.pin, region)
        except MemoryError as error:
            logger.warning("shared memory could not be pinned", extra={"cause": str(error)})
            raise Overloaded(f"the server cannot pin another {region.nbytes} bytes of memory") from None

    async def unpin(self, region: Array) -> None:
        if not self.lost.is_set():
            await asyncio.to_thread(self.device.unpin, region)

    def refuse_new_calls(self) -> None:
        """Start to drain. Accepted calls still finish, and so do calls that have sent their first chunk."""
        if self._refusal is not _LOST:
            self._refusal = _DRAINING

    async def wait_until_idle(self) -> None:
        while self.admission.jobs:
            await asyncio.sleep(0.01)

    def stop(self) -> None:
        self._runner.stop()
        self._express.stop()
        if self._watchdog is not None:
            self._watchdog.cancel()

    async def _watch_runner(self) -> None:
        """A hung GPU raises no error. Seconds are counted, not read, so that a paused process is spared."""
        seen, still = -1, 0
        while max(still, self._express.waited_seconds) < _STUCK_SECONDS:
            await asyncio.sleep(1)
            progress = self._runner.progress
            seen, still = progress, still + 1 if progress == seen else 0
        self._give_up(TimeoutError(f"no batch has finished for {_STUCK_SECONDS} seconds"))

    def _deliver(self, completion: Completion) -> None:
        if self.lost.is_set():
            return
        jobs, buffers, timing = completion
        if timing is not None:
            self._metrics.record_batch(*timing, [job.queue_seconds for job in jobs])
        lease = Lease(partial(self._give_back, buffers)) if buffers else None
        for job in jobs:
            outcome = job.error or Result(
                job.outputs, job.plan.versions, job.queue_seconds, job.compute_seconds, lease
            )
            self._answer(job, outcome)
            job.release()
        if lease is not None:
            lease.release()

    def _give_back(self, buffers: list[HostBuffer]) -> None:
        for buffer in buffers:
            self._buffers.host.give(buffer)

    def _answer(self, job: Job, outcome: Result | ServerError) -> None:
        self.admission.release(job)
        try:
            job.callback(outcome)
        except Exception:
            logger.exception("a transport failed to take its answer")

    def _give_up(self, cause: BaseException) -> None:
        if self.lost.is_set():
            return
        logger.critical("the device can no longer be used", exc_info=cause)
        self._refusal = _LOST
        self.lost.set()
        self.stop()
        for job in list(self.admission.jobs):
            self._answer(job, Unavailable(_LOST))

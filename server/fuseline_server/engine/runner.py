"""The one thread that drives the device: it reads runs, launches batches, and signals their end."""

import asyncio
import ctypes
import logging
import pickle
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from fuseline_server.engine.device import COMPUTED, UPLOADED, Device, is_out_of_memory
from fuseline_server.engine.regions import Regions
from fuseline_server.engine.scheduler import Piece, Run, Scheduler
from fuseline_server.engine.slots import Slot, Slots
from fuseline_server.ledger import Ledger
from fuseline_server.messages import DONE, RUN, Outcome

logger = logging.getLogger(__name__)

STUCK_SECONDS = 120  # far beyond any batch, even on the CPU
# The runner polls for a batch's end without a pause for so long, and then naps between polls.
_EAGER_SECONDS, _NAP_SECONDS = 0.02, 0.001


class Connection:
    """A gateway's socket for runs. It is never waited for, since that gateway may be busy or stopped."""

    def __init__(self, own_end: socket.socket) -> None:
        self.socket = own_end
        self.runs: dict[int, Run] = {}
        self.received, self.unsent = b"", bytearray()
        self.closed = False

    def finish(self, run: Run) -> None:
        del self.runs[run.number]
        self.unsent += DONE.pack(run.number, run.outcome, run.started, run.compute_seconds, *run.batch)


class Runner:
    def __init__(
        self, device: Device, slots: Slots, regions: Regions, ledger: Ledger, busy_poll: float
    ) -> None:
        self._device, self._slots, self._regions = device, slots, regions
        self._ledger, self._busy_poll = ledger, busy_poll
        self._scheduler = Scheduler(slots.capacity.scratch_bytes, slots.fit)
        self._poller = select.epoll()
        self._connections: dict[int, Connection] = {}
        self._progress = 0
        self._launched = self._ended = self._awake_until = 0.0
        self._following = False

    def connect(self, own_end: socket.socket) -> Connection:
        own_end.setblocking(False)
        connection = self._connections[own_end.fileno()] = Connection(own_end)
        self._poller.register(own_end, select.EPOLLIN)
        return connection

    def is_busy(self) -> bool:
        return bool(self._slots.busy) or time.monotonic() < self._ended + _EAGER_SECONDS

    async def run(self, lose: Callable[[BaseException], object]) -> None:
        """Start the thread and watch it, since a hung GPU raises no error. `lose` is called on any thread."""
        threading.Thread(target=self._run, args=(lose,), name="runner", daemon=True).start()
        seen, still = -1, 0
        while still < STUCK_SECONDS:  # counted, not read, so that a paused process is spared
            await asyncio.sleep(1)
            seen, still = self._progress, still + 1 if self._progress == seen else 0
        lose(TimeoutError(f"no batch has finished for {STUCK_SECONDS} seconds"))

    def _run(self, lose: Callable[[BaseException], object]) -> None:
        try:
            while True:
                try:
                    self._step()
                except Exception:
                    self._device.synchronize()  # which raises if the fault is the device's
                    logger.exception("the runner met an error")
        except BaseException as error:
            lose(error)

    def _step(self) -> None:
        slots = self._slots
        for slot in slots.busy[:]:
            if slot.stream.ended():
                self._end(slot)
        pieces, now = self._scheduler.take(slots.room), time.monotonic()
        unsent = self._send()
        if pieces:
            # Staying awake saves the next call a wake-up, and pays only while calls follow one another.
            self._launched, self._following = (
                now,
                pieces[0][0].plan.quick and now < self._ended + self._busy_poll,
            )
            self._launch(pieces)
        elif slots.busy:
            self._receive(0 if now < self._launched + _EAGER_SECONDS else _NAP_SECONDS)
        else:
            self._progress += 1
            if now < self._awake_until:
                self._receive(0)
            elif not self._receive(_NAP_SECONDS if unsent else 1.0):
                self._device.synchronize()  # a GPU can be lost while nothing runs on it

    def _launch(self, pieces: list[Piece]) -> None:
        slot = self._slots.take(pieces)
        self._charge(slot.scratch_bytes)
        try:
            slot.compute()
            # On the CPU the kernels have run by now, and a caller who left meanwhile must get no output.
            self._receive(0)
            slot.download()
            return
        except Exception as error:
            self._device.synchronize()
            fields = {"layer": slot.plan.name, "rows": slot.rows}
            if is_out_of_memory(error):
                outcome = Outcome.OUT_OF_MEMORY
                logger.warning("a batch ran out of memory", extra=fields)
            else:
                outcome = Outcome.FAILED
                logger.error("a batch failed", extra=fields, exc_info=error)
        # Outside the handler, whose traceback would keep the batch's tensors.
        self._free(slot)
        self._scheduler.retry(pieces, outcome)
        if outcome is Outcome.OUT_OF_MEMORY:
            self._slots.trim()

    def _end(self, slot: Slot) -> None:
        pieces, seconds = slot.pieces, 0.0
        try:
            seconds = slot.stream.seconds(UPLOADED, COMPUTED)
        finally:
            self._free(slot)
            self._scheduler.finish(pieces, seconds)
        self._send()
        slot.record(seconds)
        self._ended = time.monotonic()
        self._awake_until = self._ended + self._following * self._busy_poll

    def _free(self, slot: Slot) -> None:
        self._progress += 1
        self._charge(-slot.scratch_bytes)
        self._slots.give(slot)

    def _charge(self, scratch_bytes: int) -> None:
        if scratch_bytes:
            self._scheduler.scratch_left -= scratch_bytes
            self._ledger.charge(scratch_bytes)

    def _receive(self, timeout: float) -> bool:
        ready = self._poller.poll(timeout)
        for descriptor, _ in ready:
            connection, data = self._connections[descriptor], b""
            with suppress(ConnectionError):
                data = connection.socket.recv(1 << 16)
            if not data:
                self._disconnect(connection)
                continue
            data = connection.received + data
            whole = len(data) - len(data) % RUN.size
            connection.received = data[whole:]
            for record in RUN.iter_unpack(data[:whole]):
                self._accept(connection, *record)
        return bool(ready)

    def _accept(self, connection: Connection, number: int, key: bytes, rows: int, *rest: int) -> None:
        if not rows:
            if number in connection.runs:
                self._scheduler.drop(connection.runs[number], Outcome.DROPPED)
            elif not number:
                self._awake_until = time.monotonic() + self._busy_poll
            return
        deadline, source_region, source_offset, target_region, target_offset, *place = rest
        try:
            plan = self._slots.plans[key]
            source = self._address(source_region, source_offset, rows * plan.input_row_bytes)
            target = self._address(target_region, target_offset, rows * plan.output_row_bytes)
            filters = pickle.loads(ctypes.string_at(self._address(*place), place[2])) if place[2] else ()
        except LookupError:
            logger.exception("a gateway sent a run that cannot be served")
            connection.unsent += DONE.pack(number, Outcome.FAILED, 0, 0, 0, 0)
            return
        run = Run(number, plan, rows, deadline, source, target, filters, connection.finish)
        # Top-k is left out, since its kernels must be able to trust the indices that they have written.
        if (on_gpu := self._regions.on_gpu) and len(plan.output_dtypes) == 1:
            with suppress(KeyError):
                run.on_gpu = on_gpu[source_region][source_offset:], on_gpu[target_region][target_offset:]
        connection.runs[number] = run
        self._scheduler.add(run)

    def _address(self, region: int, offset: int, size: int) -> int:
        """Raises IndexError unless the bytes lie within their region."""
        return self._regions.addresses[region][offset + size - 1] - (size - 1)

    def _send(self) -> bool:
        """Says whether anything is left to send."""
        left = False
        for connection in list(self._connections.values()):
            if connection.unsent:
                with suppress(BlockingIOError, ConnectionError):
                    del connection.unsent[: connection.socket.send(connection.unsent)]
                left = left or bool(connection.unsent)
        return left

    def _disconnect(self, connection: Connection) -> None:
        self._poller.unregister(connection.socket)
        del self._connections[connection.socket.fileno()]
        connection.socket.close()
        for run in list(connection.runs.values()):
            self._scheduler.drop(run, Outcome.DROPPED)
        connection.closed = True

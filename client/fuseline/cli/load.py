"""A closed-loop load generator: callers on threads, spread over processes."""

import math
import multiprocessing
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Literal

import numpy as np

from fuseline.checkpoints.errors import suggestion
from fuseline.cli.caller import Caller, Tally
from fuseline.errors import FuselineError, LayerNotFoundError

_TICK_SECONDS = 0.1

#: Starts a group of callers at a time on the monotonic clock, and returns what waits for their tallies.
_Start = Callable[[float], Callable[[], list[Tally]]]


@dataclass(frozen=True)
class Load:
    """What to send. `connect` makes one `Client` for each process, so it must be picklable."""

    connect: Callable[[], AbstractContextManager[Any]]
    layers: tuple[str, ...]
    method: Literal["dense", "matvec", "top-k"] = "dense"
    rows: int = 1
    callers: int = 1
    processes: int = 1
    duration: float = 5.0
    warmup: float = 1.0
    dtype: str = "float32"
    k: int = 10
    in_place: bool = False

    def __post_init__(self) -> None:
        if self.processes > self.callers:
            raise ValueError(f"{self.processes} processes need at least as many callers, not {self.callers}")
        if self.method == "matvec" and (self.rows, len(self.layers)) != (1, 1):
            raise ValueError("matvec takes one layer and one row")
        if not (0 < self.duration < math.inf and 0 <= self.warmup < math.inf):
            raise ValueError("the duration must be above 0, the warm-up at least 0, and both finite")


@dataclass(frozen=True)
class Report:
    """Rates and latencies cover the measured calls that were answered; failures cover the warm-up too."""

    transport: str
    calls: int
    calls_per_second: float
    bytes_per_second: float
    p50_ms: float | None
    p99_ms: float | None
    errors: dict[str, int]
    wrong: int


def run_load(load: Load, progress: Callable[[float], object] = lambda seconds: None) -> Report:
    """Run the load. `progress` is told the seconds gone. Raises if a first, quiet call fails."""
    with ExitStack() as stack:
        if load.processes == 1:
            groups = [stack.enter_context(_threads(load, range(load.callers)))]
        else:
            shares = [range(first, load.callers, load.processes) for first in range(load.processes)]
            pipes = [stack.enter_context(_process(load, share)) for share in shares]
            groups = [(_receive(pipe), partial(_start_process, pipe)) for pipe in pipes]
        began = time.monotonic()
        waits = [start(began) for _, start in groups]
        while (gone := time.monotonic() - began) < load.warmup + load.duration:
            progress(gone)
            time.sleep(_TICK_SECONDS)
        return _report(groups[0][0], [tally for wait in waits for tally in wait()])


@contextmanager
def _threads(load: Load, seeds: Sequence[int]) -> Iterator[tuple[str, _Start]]:
    """Callers that are ready to start, and the transport that they use."""
    stop = threading.Event()
    with load.connect() as client, ThreadPoolExecutor(len(seeds)) as pool:
        widths = {info.name: info.in_features for info in client.layers()}
        if (first := load.layers[0]) not in widths:
            raise LayerNotFoundError(f"no layer is called {first!r}{suggestion(first, widths)}")
        callers = [Caller(client, load, widths[first], seed) for seed in seeds]

        def start(began: float) -> Callable[[], list[Tally]]:
            measured = began + load.warmup
            runs = [pool.submit(caller.run, measured, measured + load.duration, stop) for caller in callers]
            return lambda: [run.result() for run in runs]

        try:
            yield client.transport, start
        finally:
            stop.set()


@contextmanager
def _process(load: Load, seeds: Sequence[int]) -> Iterator[Connection]:
    # Not forked: gRPC's threads do not survive a fork.
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve_parent, args=(load, seeds, theirs), daemon=True)
    with ours:
        with theirs:
            process.start()
        try:
            yield ours
        finally:
            process.terminate()
            process.join()


def _serve_parent(load: Load, seeds: Sequence[int], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    try:
        with _threads(load, seeds) as (transport, start):
            pipe.send(transport)
            pipe.send(start(pipe.recv())())
    except (FuselineError, ValueError, MemoryError) as error:
        pipe.send(error)


def _start_process(pipe: Connection, began: float) -> Callable[[], list[Tally]]:
    pipe.send(began)
    return partial(_receive, pipe)


def _receive(pipe: Connection) -> Any:
    try:
        message = pipe.recv()
    except EOFError:
        raise ChildProcessError("a process of callers ended without a result") from None
    if isinstance(message, Exception):
        raise message
    return message


def _report(transport: str, tallies: Sequence[Tally]) -> Report:
    latencies = np.concatenate([tally.latencies for tally in tallies]) * 1e3
    p50, p99 = np.percentile(latencies, (50, 99)).tolist() if latencies.size else (None, None)
    # Each caller's rate is taken over its own whole calls, so a call that straddles an end skews nothing.
    rate = sum(len(tally.latencies) / tally.seconds for tally in tallies if tally.latencies)
    return Report(
        transport=transport,
        calls=latencies.size,
        calls_per_second=rate,
        bytes_per_second=rate * tallies[0].bytes_per_call,
        p50_ms=p50,
        p99_ms=p99,
        errors=dict(sum((tally.errors for tally in tallies), Counter())),
        wrong=sum(tally.wrong for tally in tallies),
    )

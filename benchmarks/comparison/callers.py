"""One measurement: closed-loop callers on threads, in fresh processes."""

import contextlib
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.comparison import allocator
from benchmarks.comparison.clients import CONNECT
from benchmarks.comparison.workloads import Run, Workload
from fuseline.codec import Array

_PROCESSES = min(os.cpu_count(), 8)
# Large calls settle after about this many, once the buffers on both ends have been touched.
_WARM_CALLS = 3
_WARM_SECONDS = 0.25
_FEWEST_CALLS = 3
_WRONG = 1e-4

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([__name__, "tritonclient.grpc"])


@contextlib.contextmanager
def child(tuned: bool, function: Callable[..., None], *arguments: object) -> Iterator[tuple[Any, Connection]]:
    """Run `function(*arguments, pipe)` in a process, and yield its id and the other end of the pipe."""
    ours, theirs = CONTEXT.Pipe()
    process = CONTEXT.Process(target=_child, args=(tuned, function, arguments, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        yield process.pid, ours
    finally:
        process.kill()
        process.join()


def receive(pipe: Connection, deadline: float) -> Any:
    if not pipe.poll(max(deadline - time.monotonic(), 0)):
        raise TimeoutError("the run took too long")
    if isinstance(message := pipe.recv(), Exception):
        raise message
    return message


def measure(
    run: Run,
    workload: Workload,
    address: str,
    folder: Path,
    *,
    tuned: bool,
    seconds: float,
    deadline: float,
    watch: Callable[[int], contextlib.AbstractContextManager[dict[str, Any]]],
) -> dict[str, Any]:
    """The figures of a run. `watch(pid)` is entered around the timed part, with one caller's process."""
    count = min(run.callers, _PROCESSES)
    with contextlib.ExitStack() as stack:
        shares = [range(first, run.callers, count) for first in range(count)]
        children = [
            stack.enter_context(child(tuned, _call, run, workload, address, folder, share))
            for share in shares
        ]
        pipes = [pipe for _, pipe in children]
        for pipe in pipes:
            receive(pipe, deadline)
        with watch(children[0][0]) as observed:
            start = time.monotonic() + _WARM_SECONDS
            for pipe in pipes:
                pipe.send((start, start + seconds))
            tallies = [tally for pipe in pipes for tally in receive(pipe, deadline)]
    latencies = np.concatenate([times for times, _ in tallies]) * 1e3
    return {
        "p50_ms": float(np.median(latencies)),
        "p99_ms": float(np.percentile(latencies, 99)),
        "calls": latencies.size,
        "calls_per_second": sum(len(times) / sum(times) for times, _ in tallies),
        "error": None if run.side == "echo" else max(error for _, error in tallies),
        **observed,
    }


def _child(
    tuned: bool, function: Callable[..., None], arguments: tuple[object, ...], pipe: Connection
) -> None:
    if tuned:
        allocator.tune_this_process()
    try:
        function(*arguments, pipe)
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc(limit=-2)))


def _call(run: Run, workload: Workload, address: str, folder: Path, share: range, pipe: Connection) -> None:
    inputs, answers = (np.load(folder / name, mmap_mode="r") for name in ("inputs.npy", "answers.npy"))
    with CONNECT[run.side](address, run, workload) as bind, ThreadPoolExecutor(len(share)) as pool:
        calls = [bind(np.array(inputs[number])) for number in share]
        list(pool.map(_warm, calls))
        pipe.send("ready")
        ended = list(pool.map(partial(_repeat, *pipe.recv()), calls))
        tallies = [
            (times, y is not None and _error(y, answers[number], workload))
            for (times, y), number in zip(ended, share, strict=True)
        ]
    pipe.send(tallies)
    pipe.poll(None)  # until it is killed, since it may still be watched


def _warm(call: Callable[[], object]) -> None:
    for _ in range(_WARM_CALLS):
        call()


def _repeat(start: float, end: float, call: Callable[[], Array | None]) -> tuple[list[float], Array | None]:
    """Each call's time runs to the start of the next, so that the times add up to the whole run."""
    times, began = [], time.monotonic()
    while True:
        y = call()
        now = time.monotonic()
        if now >= start:
            times.append(now - began)
        if now >= end and len(times) >= _FEWEST_CALLS:
            return times, y
        y, began = None, now


def _error(y: Array, exact: Array, workload: Workload) -> float:
    rows = y.reshape(workload.rows, workload.out_features)[workload.checked_rows]
    error = float(np.linalg.norm(rows - exact) / np.linalg.norm(exact))
    if not error < _WRONG:
        raise ValueError(f"a wrong answer: its relative error is {error:.1e}")
    return error

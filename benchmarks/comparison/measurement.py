"""One run: its client processes, the rounds that they are timed in, and the figures that result."""

import os
import time
from typing import Any

import numpy as np

from benchmarks.comparison import callers
from benchmarks.comparison.callers import Round
from benchmarks.comparison.cases import Run
from benchmarks.comparison.layers import Layer
from benchmarks.comparison.processes import Child
from benchmarks.comparison.profiles import Profiler
from benchmarks.comparison.watch import Service, Watch

Figures = dict[str, Any]

_PROCESSES = min(os.cpu_count(), 8)
# Large calls settle after about this many, once the buffers on both ends have been touched.
_WARM_CALLS = 4
# Many callers need a while to open their connections and to fall into batches.
_LEAD_SECONDS, _LONE_LEAD_SECONDS = 0.5, 0.02
_FEWEST_CALLS = 2
_SPARE_SECONDS = 10
_WARM_UP_SECONDS, _MANY_ROWS_WARM_UP_SECONDS = 15, 40


class Measurement:
    def __init__(self, run: Run, layer: Layer, service: Service) -> None:
        """Starts the client processes, and does not wait for them."""
        count = min(run.callers, _PROCESSES)
        self._run, self._layer = run, layer
        self._children = [
            Child(service.tree, callers.main, run, layer, service.address, range(first, run.callers, count))
            for first in range(count)
        ]
        self._watch = Watch(service, run, self._children[0].pid)
        self._rounds: list[list[list[float]]] = []
        self._watched_caller_calls = 0

    def warm_up(self) -> None:
        seconds = _WARM_UP_SECONDS if self._layer.workload.rows == 1 else _MANY_ROWS_WARM_UP_SECONDS
        deadline = time.monotonic() + seconds
        self._gather(deadline)
        self._send(Round(0, 0, _WARM_CALLS))
        self._gather(deadline)

    def time_round(self, seconds: float) -> None:
        with self._watch.metrics():
            round_ = self._begin(seconds)
            time.sleep(max(round_.start - time.monotonic(), 0))
            with self._watch.processes():
                replies = self._gather(round_.end + _SPARE_SECONDS)
        self._rounds.append([times for reply in replies for times in reply])
        self._watched_caller_calls += sum(map(len, replies[0]))

    def profile(self, profiler: Profiler) -> None:
        """In a round of its own, since sampling slows what it samples."""
        round_ = self._begin(profiler.seconds)
        time.sleep(max(round_.start - time.monotonic(), 0))
        profiler.record(str(self._run), self._watch.worth_profiling())
        self._gather(time.monotonic() + profiler.seconds + _SPARE_SECONDS)

    def finish(self) -> Figures:
        self._send(None)
        error = max(self._gather(time.monotonic() + _SPARE_SECONDS))
        self.close(time.monotonic() + 1)
        rounds = [np.concatenate(each) * 1e3 for each in self._rounds]
        latencies = np.concatenate(rounds)
        rates = [sum(len(times) / sum(times) for times in each) for each in self._rounds]
        return {
            "p50_ms": float(np.median(latencies)),
            "p99_ms": float(np.percentile(latencies, 99)),
            "p50_ms_by_round": [float(np.median(each)) for each in rounds],
            "calls": latencies.size,
            "calls_per_second": float(np.mean(rates)),
            "error": error,
            **self._watch.figures(latencies.size, self._watched_caller_calls),
        }

    def close(self, deadline: float = 0) -> None:
        while self._children:
            self._children.pop().close(deadline)

    def _begin(self, seconds: float) -> Round:
        start = time.monotonic() + (_LONE_LEAD_SECONDS if self._run.callers == 1 else _LEAD_SECONDS)
        round_ = Round(start, start + seconds, _FEWEST_CALLS)
        self._send(round_)
        return round_

    def _send(self, message: Round | None) -> None:
        for child in self._children:
            child.send(message)

    def _gather(self, deadline: float) -> list[Any]:
        return [child.receive(deadline) for child in self._children]

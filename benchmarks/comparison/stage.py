"""Starts every server side by side, and hands each run the one that it needs."""

import time
from collections import Counter
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TypeVar

from benchmarks.comparison import triton_build
from benchmarks.comparison.cases import Run, Side
from benchmarks.comparison.fuseline_service import FuselineService
from benchmarks.comparison.layers import Layer
from benchmarks.comparison.processes import in_background
from benchmarks.comparison.triton_service import TritonService
from benchmarks.comparison.workloads import WORKLOADS

T = TypeVar("T")

# A first start on a GPU compiles the kernels.
_START_SECONDS = 150
_MOST_RESTARTS = 2
_LOG_LINES = 15


class Stage:
    """A Fuseline server for each tree, and a Triton server for each workload."""

    def __init__(
        self, runs: list[Run], trees: dict[Side, Path], architecture: str | None, folder: Path
    ) -> None:
        self._runs, self._trees = runs, trees
        self.layers = {
            name: Layer(WORKLOADS[name] if architecture else WORKLOADS[name].shrunk(), folder / name)
            for name in dict.fromkeys(run.workload for run in runs)
        }
        self._deadline = time.monotonic() + _START_SECONDS
        self._written = {name: in_background(layer.write) for name, layer in self.layers.items()}
        self._fuselines = {side: in_background(FuselineService, tree) for side, tree in trees.items()}
        self._tritons: dict[str, TritonService] = {}
        self._restarts: Counter[Side] = Counter()
        if any(run.side == "triton" for run in runs):
            self._backends = in_background(triton_build.build, folder / "backends", architecture)
        pairs = dict.fromkeys((run.side, run.workload) for run in runs)
        self._ready = {pair: in_background(self._prepare, *pair) for pair in pairs}

    def wait(self) -> None:
        """Until nothing is loading, since that would disturb the runs. A failure is left for its runs."""
        wait(self._ready.values(), self._seconds_left())

    def service(self, run: Run) -> FuselineService | TritonService:
        pair = (run.side, run.workload)
        if pair not in self._ready:
            self._deadline = time.monotonic() + _START_SECONDS
            self._ready[pair] = in_background(self._prepare, *pair)
        service = self._result(self._ready[pair])
        if not service.running:
            raise RuntimeError("the server has stopped")
        return service

    def recover(self, run: Run, error: Exception) -> str:
        """Replaces a Fuseline server that has died or may be stuck. Returns the end of the server's log."""
        if run.side == "triton":
            return _log_tail(self._tritons.get(run.workload))
        service = _outcome(self._fuselines[run.side])
        log = _log_tail(service)
        if service and (isinstance(error, TimeoutError) or not service.running):
            # Once it is left stopped, its other runs fail at once instead of each waiting for a timeout.
            service.close()
            if self._restarts[run.side] < _MOST_RESTARTS:
                self._restart(run.side)
        return log

    def close(self) -> None:
        for service in (*self._tritons.values(), *filter(None, map(_outcome, self._fuselines.values()))):
            service.close()

    def _restart(self, side: Side) -> None:
        """Layers are loaded again only as runs ask for them."""
        self._restarts[side] += 1
        self._ready = {pair: ready for pair, ready in self._ready.items() if pair[0] != side}
        self._fuselines[side] = in_background(FuselineService, self._trees[side])
        wait([self._fuselines[side]], _START_SECONDS)

    def _prepare(self, side: Side, workload: str) -> FuselineService | TritonService:
        layer = self.layers[workload]
        self._result(self._written[workload])
        if side == "triton":
            models = {run.model for run in self._runs if (run.side, run.workload) == (side, workload)}
            service = self._tritons[workload] = TritonService(layer, models, self._result(self._backends))
        else:
            service = self._result(self._fuselines[side])
        service.load(layer, self._deadline)
        return service

    def _result(self, future: Future[T]) -> T:
        if not wait([future], self._seconds_left()).done:
            raise RuntimeError(f"the server was not ready in {_START_SECONDS} s")
        return future.result()

    def _seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)


def _outcome(future: Future[T]) -> T | None:
    return future.result() if future.done() and not future.exception() else None


def _log_tail(service: FuselineService | TritonService | None) -> str:
    return "\n".join(line[:300] for line in service.log.splitlines()[-_LOG_LINES:]) if service else ""

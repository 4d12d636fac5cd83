"""Where the time goes during a run: each process's CPU load and page faults, and the server's own means."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from benchmarks.comparison.cases import Run
from benchmarks.comparison.processes import family, in_background

_METRICS_SECONDS = 2
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


class Service(Protocol):
    """A server that is ready for a run."""

    address: str
    pid: int
    tree: Path | None
    """Where its callers find `fuseline`."""

    def totals(self, run: Run) -> Counter[str]:
        """Running totals. NAME_sum and NAME_count give a mean."""


class Watch:
    """Adds up what it sees over the rounds of one run."""

    def __init__(self, service: Service, run: Run, caller: int) -> None:
        self._service, self._run, self._caller = service, run, caller
        self._seconds = 0.0
        self._ticks: Counter[int] = Counter()
        self._faults: Counter[int] = Counter()
        self._totals: Counter[str] = Counter()
        self._children: list[int] = []

    @contextlib.contextmanager
    def metrics(self) -> Iterator[None]:
        """Goes around the whole round, so that no scrape competes with timed calls."""
        self._children = [process.pid for process in family(self._service.pid)[1:]]
        before = self._read_totals()
        yield
        if before is not None and (after := self._read_totals()) is not None:
            self._totals += after - before

    @contextlib.contextmanager
    def processes(self) -> Iterator[None]:
        pids = [self._service.pid, *self._children, self._caller]
        began, (ticks, faults) = time.monotonic(), _usage(pids)
        yield
        later_ticks, later_faults = _usage(pids)
        self._seconds += time.monotonic() - began
        self._ticks += later_ticks - ticks
        self._faults += later_faults - faults

    def worth_profiling(self) -> dict[str, int]:
        busiest = {"gateway": max(self._children, key=self._ticks.__getitem__)} if self._children else {}
        return {"engine": self._service.pid, **busiest, "caller": self._caller}

    def figures(self, calls: int, caller_calls: int) -> dict[str, Any]:
        """A server process's faults are divided by all the calls, and the caller's by its own."""
        children = sorted(self._children, key=self._ticks.__getitem__, reverse=True)
        return {
            "server": self._process_figures(self._service.pid, calls),
            "server_children": [self._process_figures(pid, calls) for pid in children],
            "caller": self._process_figures(self._caller, caller_calls),
            "server_means": {
                name.removesuffix("_sum"): float(f"{total / count:.5g}")
                for name, total in self._totals.items()
                if name.endswith("_sum") and (count := self._totals[name.removesuffix("_sum") + "_count"])
            },
        }

    def _process_figures(self, pid: int, calls: int) -> dict[str, float]:
        return {
            "load": round(self._ticks[pid] / _TICKS_PER_SECOND / self._seconds, 2),
            "faults_per_call": round(self._faults[pid] / calls, 1),
        }

    def _read_totals(self) -> Counter[str] | None:
        """A run's times are worth having even where its metrics are not to be had."""
        with contextlib.suppress(Exception):
            return in_background(self._service.totals, self._run).result(_METRICS_SECONDS)
        return None


def _usage(pids: list[int]) -> tuple[Counter[int], Counter[int]]:
    """Each process's CPU ticks and minor faults. psutil does not give the faults."""
    ticks, faults = Counter(), Counter()
    for pid in pids:
        with contextlib.suppress(OSError):
            # Numbered as in proc(5), from 3: the command's name before them may hold spaces.
            fields = dict(enumerate(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split(), 3))
            ticks[pid], faults[pid] = int(fields[14]) + int(fields[15]), int(fields[10])
    return ticks, faults

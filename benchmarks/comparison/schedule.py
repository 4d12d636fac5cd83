"""Takes the runs of each case in an order that is fair to them, and lets a run fail alone."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from benchmarks.comparison.cases import Run
from benchmarks.comparison.measurement import Figures, Measurement
from benchmarks.comparison.profiles import Profiler
from benchmarks.comparison.stage import Stage

_LONE_ROUNDS = 3


@dataclass
class Schedule:
    stage: Stage
    seconds: float
    deadline: float
    profiler: Profiler | None
    ended: Callable[[Run], None]
    results: dict[Run, Figures] = field(default_factory=dict)
    failures: dict[Run, str] = field(default_factory=dict)
    _open: dict[Run, Measurement] = field(default_factory=dict)

    def measure(self, runs: list[Run]) -> None:
        """The runs of one case. Those that an earlier case needed are not repeated."""
        new = [run for run in runs if run not in self.results and run not in self.failures]
        if runs[0].callers == 1:
            # A lone caller's time drifts with the host's state, so the sides take turns.
            self._alternate(new, _LONE_ROUNDS)
        else:
            for run in new:
                self._alternate([run], 1)

    def _alternate(self, runs: list[Run], rounds: int) -> None:
        for run in runs:
            with self._alone(run):
                if time.monotonic() > self.deadline:
                    raise RuntimeError("the budget was spent before this run")
                self._open[run] = Measurement(run, self.stage.layers[run.workload], self.stage.service(run))
        self._each(lambda _, measurement: measurement.warm_up())
        for _ in range(rounds):
            self._each(lambda _, measurement: measurement.time_round(self.seconds / rounds))
        self._each(self._finish)

    def _each(self, step: Callable[[Run, Measurement], None]) -> None:
        for run, measurement in list(self._open.items()):
            with self._alone(run):
                step(run, measurement)

    def _finish(self, run: Run, measurement: Measurement) -> None:
        if self.profiler and run.side == "fuseline":
            measurement.profile(self.profiler)
        self.results[run] = measurement.finish()
        del self._open[run]
        self.ended(run)

    @contextlib.contextmanager
    def _alone(self, run: Run) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if run in self._open:
                self._open.pop(run).close()
            message = f"{type(error).__name__}: {error}".strip()
            if time.monotonic() < self.deadline and (log := self.stage.recover(run, error)):
                message += f"\nThe server's log ends:\n{log}"
            self.failures[run] = message
            self.ended(run)

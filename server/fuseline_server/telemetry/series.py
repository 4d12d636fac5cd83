"""The series that calls and batches write to.

prometheus_client takes locks and walks the buckets for each observation, which would be a tenth of a small
call's cost. Each of these has one thread that writes it.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

# Layer names cannot hold parentheses.
NO_LAYER, OTHER_LAYERS = "(none)", "(other)"

_SECONDS = (
    *(0.0001, 0.00025, 0.0005, 0.00075, 0.001, 0.0015, 0.0025, 0.005, 0.0075, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0),
)
_ROWS = tuple(float(1 << power) for power in range(15))


class Histogram:
    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: Sequence[float] = _SECONDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value

    def add(self, other: "Histogram") -> None:
        self.counts = [own + more for own, more in zip(self.counts, other.counts, strict=True)]
        self.sum += other.sum


class Counts:
    """What a gateway has seen since it last told the engine."""

    def __init__(self) -> None:
        self.calls: defaultdict[tuple[str, str, str], Histogram] = defaultdict(Histogram)
        """Durations, by method, layer and code."""
        self.waits: defaultdict[str, Histogram] = defaultdict(Histogram)
        """Times in the queue, by layer."""


class LayerSeries:
    """What the engine's process keeps for every layer."""

    def __init__(self) -> None:
        self.version = ""
        self.resident_bytes = 0
        self.codes: defaultdict[tuple[str, str], int] = defaultdict(int)


class LayerHistograms:
    """What it keeps for a layer that is in use, or for several together."""

    def __init__(self) -> None:
        self.used = 0.0
        self.durations: defaultdict[str, Histogram] = defaultdict(Histogram)
        self.queue, self.compute, self.transfer = Histogram(), Histogram(), Histogram()
        self.batch_rows = Histogram(_ROWS)

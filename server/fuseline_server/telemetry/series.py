"""The series that calls and batches write to.

prometheus_client takes locks and walks the buckets for each observation, which would be a tenth of a small
call's cost. Each of these has one thread that writes it.
"""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Sequence

# Layer names cannot hold parentheses.
NO_LAYER, OTHER_LAYERS = "(none)", "(other)"

# A layer's buckets are over a hundred series, so only so many layers have their own. The rest share.
HISTOGRAM_LAYERS = 100
IDLE_SECONDS = 300.0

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


class LayerHistograms:
    """What the engine's process keeps for a layer that is in use, or for several together."""

    def __init__(self) -> None:
        self.used = 0.0
        self.durations: defaultdict[str, Histogram] = defaultdict(Histogram)
        self.queue, self.compute, self.transfer = Histogram(), Histogram(), Histogram()
        self.batch_rows = Histogram(_ROWS)


class HistogramTable:
    def __init__(self, served: Container[str]) -> None:
        self._served = served
        self.by_layer: dict[str, LayerHistograms] = {}

    def find(self, layer: str) -> LayerHistograms:
        """A name becomes a label only while it is being served, and while there is a place for it."""
        if (own := self.by_layer.get(layer)) is None:
            if layer not in self._served:
                layer = NO_LAYER
            elif len(self.by_layer.keys() - {NO_LAYER, OTHER_LAYERS}) >= HISTOGRAM_LAYERS:
                layer = OTHER_LAYERS
            own = self.by_layer.get(layer) or self.by_layer.setdefault(layer, LayerHistograms())
        own.used = time.monotonic()
        return own

    def make_room(self) -> None:
        """A layer that has long been idle gives its place to one that is in use."""
        if shared := self.by_layer.get(OTHER_LAYERS):
            for layer, own in self.by_layer.copy().items():
                if layer != NO_LAYER and shared.used - own.used > IDLE_SECONDS:
                    self.by_layer.pop(layer, None)

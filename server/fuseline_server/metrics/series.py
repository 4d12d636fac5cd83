"""The series that calls write to.

prometheus_client takes locks and walks the buckets for each observation, which would be a tenth of a small
call's cost. These are written by the event loop alone, and copied by the thread that answers a scrape.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

# Layer names cannot hold parentheses.
NO_LAYER = "(none)"

_SECONDS = (
    *(0.0001, 0.00025, 0.0005, 0.00075, 0.001, 0.0015, 0.0025, 0.005, 0.0075, 0.01, 0.025, 0.05),
    *(0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0),
)
_ROWS = tuple(float(1 << power) for power in range(15))


class Histogram:
    __slots__ = ("_bounds", "_counts", "_sum")

    def __init__(self, bounds: Sequence[float] = _SECONDS) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def __bool__(self) -> bool:
        return any(self._counts)

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def add_to(self, family: HistogramMetricFamily, labels: Sequence[str]) -> None:
        bounds = [*map(floatToGoString, self._bounds), "+Inf"]  # type: ignore[no-untyped-call,unused-ignore]
        family.add_metric(labels, list(zip(bounds, accumulate(self._counts[:]), strict=True)), self._sum)


class MethodSeries:
    __slots__ = ("codes", "duration")

    def __init__(self) -> None:
        self.codes: dict[str, int] = {}
        self.duration = Histogram()


class LayerSeries:
    def __init__(self) -> None:
        self.version = ""
        self.resident_bytes = 0
        self.methods: dict[str, MethodSeries] = {}
        self.queue = Histogram()
        self.compute = Histogram()
        self.transfer = Histogram()
        self.batch_rows = Histogram(_ROWS)


class LayerCollector(Collector):
    def __init__(self) -> None:
        self.layers = {NO_LAYER: LayerSeries()}

    def collect(self) -> Iterator[Metric]:
        layers = self.layers.copy()
        yield from _calls(layers)
        del layers[NO_LAYER]
        # A checkpoint may bring thousands of idle layers, whose empty buckets would be most of a scrape.
        used = {layer: series for layer, series in layers.items() if series.batch_rows}
        for name, field, text in (
            (
                "queue_duration_seconds",
                "queue",
                "Time from a call's (or chunk's) admission to its first batch.",
            ),
            ("gpu_duration_seconds", "compute", "Time that a batch's kernels took."),
            (
                "transfer_duration_seconds",
                "transfer",
                "Time that a batch's copies to and from the device took.",
            ),
            ("batch_rows", "batch_rows", "Rows in a batch."),
        ):
            family = HistogramMetricFamily(f"fuseline_{name}", text, labels=["layer"])
            for layer, series in used.items():
                getattr(series, field).add_to(family, [layer])
            yield family

        resident = GaugeMetricFamily(
            "fuseline_resident_bytes", "Memory that a layer holds.", labels=["layer"]
        )
        info = GaugeMetricFamily("fuseline_layer_info", "Each layer's version.", labels=["layer", "version"])
        for layer, series in layers.items():
            resident.add_metric([layer], series.resident_bytes)
            info.add_metric([layer, series.version], 1)
        yield from (resident, info, GaugeMetricFamily("fuseline_layers", "Layers being served.", len(layers)))


def _calls(layers: dict[str, LayerSeries]) -> Iterator[Metric]:
    total = CounterMetricFamily("fuseline_requests", "Calls, by outcome.", labels=["method", "layer", "code"])
    duration = HistogramMetricFamily(
        "fuseline_request_duration_seconds",
        "Time from a call's arrival to its answer.",
        labels=["method", "layer"],
    )
    for layer, series in layers.items():
        for method, calls in series.methods.copy().items():
            calls.duration.add_to(duration, [method, layer])
            for code, count in calls.codes.copy().items():
                total.add_metric([method, layer, code], count)
    yield from (total, duration)

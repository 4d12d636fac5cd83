"""Where the engine and the transports record what happens. For the event loop's thread."""

import time
from collections import OrderedDict
from collections.abc import Hashable, Iterable

import torch
from prometheus_client import CollectorRegistry, Gauge, ProcessCollector

from fuseline_server.metrics.gpu import GpuCollector
from fuseline_server.metrics.series import NO_LAYER, LayerCollector, LayerSeries, MethodSeries

_REMEMBERED_CALLS = 4096


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        collector = LayerCollector()
        self.registry.register(collector)
        ProcessCollector(registry=self.registry)
        self._layers = collector.layers
        self._no_layer = self._layers[NO_LAYER]
        # When each chunked call began, or None once it has been counted.
        self._chunked_calls: OrderedDict[Hashable, float | None] = OrderedDict()

        self.ready = self._gauge("ready", "1 while the server takes calls.")
        self.queue_depth = self._gauge("queue_depth", "Calls and chunks accepted and not yet answered.")
        self.queue_bytes = self._gauge("queue_bytes", "Bytes that they are charged.")
        self.queue_limit_bytes = self._gauge("queue_limit_bytes", "The most that they may be charged.")
        self.shared_memory_bytes = self._gauge("shared_memory_bytes", "Shared memory that clients hold.")

    def describe_device(self, version: str, device: torch.device, name: str, kernel_path: str) -> None:
        labels = {"version": version, "device": str(device), "device_name": name, "kernel_path": kernel_path}
        self._gauge("server_info", "The release, device and kernels.", labels).labels(**labels).set(1)
        self._gauge("serving_on_cpu", "1 if the layers run on the CPU.").set(device.type == "cpu")
        if device.type == "cuda":
            self.registry.register(GpuCollector(device))

    def add_layer(self, name: str, version: str, resident_bytes: int) -> None:
        series = self._layers.get(name) or LayerSeries()
        series.version, series.resident_bytes = version, resident_bytes
        self._layers[name] = series

    def remove_layer(self, name: str) -> None:
        del self._layers[name]

    def record(self, method: str, layer: str, code: str, seconds: float) -> None:
        """Count a call. `layer` is as the caller sent it, and becomes a label only if it is being served."""
        methods = self._layers.get(layer, self._no_layer).methods
        series = methods.get(method)
        if series is None:
            series = methods[str(method)] = MethodSeries()
        series.codes[code] = series.codes.get(code, 0) + 1
        series.duration.observe(seconds)

    def record_chunk(
        self, call_id: Hashable, last: bool, method: str, layer: str, code: str, seconds: float
    ) -> None:
        """Count a chunked call once: at its first failure, or else when its last chunk ends."""
        now = time.monotonic()
        began = self._chunked_calls.setdefault(call_id, now - seconds)
        if len(self._chunked_calls) > _REMEMBERED_CALLS:
            self._chunked_calls.popitem(last=False)
        if began is not None and (last or code != "OK"):
            self._chunked_calls[call_id] = None
            self.record(method, layer, code, max(seconds, now - began))

    def record_batch(
        self, layer: str, rows: int, compute_seconds: float, transfer_seconds: float, waits: Iterable[float]
    ) -> None:
        series = self._layers.get(layer)
        if series is not None:
            series.batch_rows.observe(rows)
            series.compute.observe(compute_seconds)
            series.transfer.observe(transfer_seconds)
            for seconds in waits:
                series.queue.observe(seconds)

    def _gauge(self, name: str, text: str, labels: Iterable[str] = ()) -> Gauge:
        return Gauge(f"fuseline_{name}", text, labels, registry=self.registry)

"""The GPU's own gauges, read at each scrape."""

import contextlib
import logging
from collections.abc import Iterator

import pynvml  # type: ignore[import-untyped]
import torch
from prometheus_client.metrics_core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

logger = logging.getLogger(__name__)


class GpuCollector(Collector):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._handle = None
        try:
            pynvml.nvmlInit()
            # By UUID, because NVML's numbering ignores CUDA_VISIBLE_DEVICES.
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(
                f"GPU-{torch.cuda.get_device_properties(device).uuid}"
            )
        except pynvml.NVMLError as error:
            logger.warning("GPU utilisation will not be reported", extra={"cause": str(error)})

    def collect(self) -> Iterator[Metric]:
        try:
            free, total = torch.cuda.mem_get_info(self._device)
        except RuntimeError:
            return  # The GPU is lost, which is when the other metrics are needed most.
        for name, value, text in (
            ("total", total, "The GPU's memory."),
            ("used", total - free, "GPU memory in use, by any process."),
            ("reserved", torch.cuda.memory_reserved(self._device), "GPU memory that this server holds."),
        ):
            yield GaugeMetricFamily(f"fuseline_gpu_memory_{name}_bytes", text, value)
        if self._handle is not None:
            # A MIG slice has no utilisation of its own.
            with contextlib.suppress(pynvml.NVMLError):
                busy = pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu / 100
                yield GaugeMetricFamily(
                    "fuseline_gpu_utilization_ratio", "Share of time that a kernel ran.", busy
                )

"""What the dashboard and the alerts need of a server with a GPU.

A machine with a GPU may have no Prometheus, so its gauges are recorded there and replayed here.
"""

import re
from pathlib import Path

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.parser import text_string_to_metric_families

from fuseline import Client
from tests.deploy.files import DOCKER, GPU_GAUGE, alert_queries, autoscaler_query, metrics_in, panel_queries
from tests.deploy.programs import prometheus, run
from tests.harness import wait_until


@pytest.mark.gpu
def test_a_gpu_server_has_every_metric_that_is_queried(start_server):
    server = start_server("--device", "cuda", "--config", DOCKER / "weights/layers.yaml")
    with Client(server.address) as client:
        assert client.dense("example", [1, 1, 1, 1]).tolist() == pytest.approx([5, 0, 1.5])
        client.put_layer("wide", np.ones((2048, 2048), np.float32))
        for _ in range(50):
            client.dense("wide", np.ones((1024, 2048), np.float32))

    # With -s, this prints the lines of gpu_metrics.txt.
    print("", *re.findall(f".*{GPU_GAUGE.pattern}.*", server.metrics_text()), sep="\n")
    queried = metrics_in(*panel_queries().values(), *alert_queries().values(), autoscaler_query(""))
    assert queried <= {sample.name for sample in server.samples()}

    held, used, total = (
        server.metric(f"fuseline_gpu_memory_{n}_bytes") for n in ("reserved", "used", "total")
    )
    assert 2048 * 2048 * 4 <= server.metric("fuseline_resident_bytes") <= held <= used <= total
    assert 0 <= server.metric("fuseline_gpu_utilization_ratio") <= 1
    assert server.metric("fuseline_serving_on_cpu") == 0
    for stage in ("queue", "gpu", "transfer"):
        assert server.metric(f"fuseline_{stage}_duration_seconds_sum", layer="wide") > 0


def test_the_gpu_queries_return_data_from_recorded_gauges(tmp_path):
    recorded = Path(__file__).with_name("gpu_metrics.txt").read_text()
    assert run("promtool", "check", "metrics", input=recorded) == ""
    queries = {name: query for name, query in panel_queries().items() if GPU_GAUGE.search(query)}
    queries["full"] = alert_queries()["FuselineGpuMemory"].rpartition(">")[0]

    class Recording:
        def collect(self):
            return text_string_to_metric_families(recorded)

    registry = CollectorRegistry()
    registry.register(Recording())
    replay, _ = start_http_server(0, "127.0.0.1", registry)
    job = {"job_name": "fuseline", "static_configs": [{"targets": [f"127.0.0.1:{replay.server_port}"]}]}
    try:
        with prometheus(tmp_path, [job]) as api:
            wait_until(lambda: api.values("up == 1"), 60, "a scrape")
            shown = {name: api.values(query) for name, query in queries.items()}
    finally:
        replay.shutdown()
        replay.server_close()

    total, used, held = (
        registry.get_sample_value(f"fuseline_gpu_memory_{name}_bytes")
        for name in ("total", "used", "reserved")
    )
    assert shown == {
        "GPU memory/A": [total],
        "GPU memory/B": [used],
        "GPU memory/C": [held],
        "GPU use/A": [registry.get_sample_value("fuseline_gpu_utilization_ratio")],
        "full": [used / total],
    }

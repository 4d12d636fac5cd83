"""What the dashboard and the alerts need of a server with a GPU. It takes no Prometheus."""

import re

import numpy as np
import pytest

from fuseline import Client
from tests.deploy.files import DOCKER, alert_queries, autoscaler_query, metrics_in, panel_queries


@pytest.mark.gpu
def test_a_gpu_server_has_every_metric_that_is_queried(start_server):
    server = start_server("--device", "cuda", "--config", DOCKER / "weights/layers.yaml")
    with Client(server.address) as client:
        assert client.dense("example", [1, 1, 1, 1]).tolist() == pytest.approx([5, 0, 1.5])
        client.put_layer("wide", np.ones((2048, 2048), np.float32))
        for _ in range(50):
            client.dense("wide", np.ones((1024, 2048), np.float32))

    # With -s, this prints the lines of gpu_metrics.txt.
    print("", *re.findall(r".*fuseline_gpu_(?:memory|utilization).*", server.metrics_text()), sep="\n")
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

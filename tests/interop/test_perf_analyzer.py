"""NVIDIA's load generator runs against the server. Nothing here depends on how fast."""

import re
import subprocess

import pytest

from tests import needs
from tests.weight_files import random

# Three windows of at least 50 requests, which need not agree with one another.
# --request-count can hang: see docs/reference/open-inference.md.
_WINDOWS = ("--measurement-mode", "count_windows", "--stability-percentage", "1000000")


@pytest.mark.parametrize(
    ("name", "rows", "flags"),
    [
        ("sync", 1, ()),
        ("batched", 8, ("--concurrency-range", "4")),
        ("async", 1, ("--async", "--concurrency-range", "8")),
        ("streaming", 2, ("--async", "--streaming", "--concurrency-range", "8")),
        ("http", 1, ()),
        ("http.async", 4, ("--async", "--concurrency-range", "8")),
        ("http.json", 2, ("--input-tensor-format", "json", "--output-tensor-format", "json")),
    ],
)
def test_perf_analyzer_measures_a_layer(server, client, name, rows, flags):
    program, layer = needs.program("perf_analyzer"), f"perf.{name}"
    client.put_layer(layer, random(32, 64))
    protocol, port = ("http", server.http_port) if name.startswith("http") else ("grpc", server.port)
    command = [
        program,
        "-i",
        protocol,
        "-u",
        f"127.0.0.1:{port}",
        "-m",
        layer,
        "-b",
        str(rows),
        *_WINDOWS,
        *flags,
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    report = re.search(r"Request count: (\d+)\s+Throughput: [\d.]+ infer/sec", result.stdout)
    assert report, result.stdout

    labels = {"method": "DenseLayer", "layer": layer}
    served = server.metric("fuseline_requests_total", **labels)
    assert served >= int(report[1]) >= 150  # it sends on until it has left the last window
    assert server.metric("fuseline_requests_total", code="OK", **labels) == served
    assert server.metric("fuseline_batch_rows_sum", layer=layer) == served * rows

"""Nothing that a release named has gone: Python names and arguments, flags and metrics."""

import json
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fuseline import Client
from tests.released.caller import whole
from tests.released.releases import CURRENT

# A valid value for each placeholder in the server's usage line. Any other takes a name or a path.
VALUES = {"N": "1", "PORT": "0", "SECONDS": "0.5", "SIZE": "64MiB", "LEVEL": "info", "HOST": "127.0.0.1"}


@pytest.fixture(scope="module")
def interfaces(release):
    return [json.loads(tree.python(Path(__file__).with_name("interface.py"))) for tree in (release, CURRENT)]


@pytest.mark.parametrize(
    ("kind", "example"), [("names", "Client.top_k(k at 3)"), ("flags", "fuseline put --no-transpose")]
)
def test_the_client_package_keeps_its_interface(interfaces, kind, example):
    released, current = (set(interface[kind]) for interface in interfaces)
    assert example in released
    assert sorted(released - current) == []


def test_the_server_accepts_every_flag(release):
    usage = release.python("-m", "fuseline_server", "--help").partition("\n\n")[0]
    arguments = []
    for flag, placeholder in re.findall(r"\[(--[\w-]+) ?([^\s\[\]]*)", usage):
        choices = placeholder.split("|") if "|" in placeholder else [VALUES.get(placeholder, placeholder)]
        arguments += [f"{flag}={choice}" if choice else flag for choice in choices]
    # With --version among them, the server exits once it has parsed them all, and opens nothing.
    assert {"--version", "--port=0", "--log-format=json"} <= set(arguments)
    assert CURRENT.python("-m", "fuseline_server", *arguments).startswith("fuseline-server ")


def exported(server):
    """Each series' name, type and label names, once a layer has been called."""
    with Client(server.address) as client:
        client.put_layer("released/metrics", whole(4, 4), replace=True)
        client.dense("released/metrics", whole(2, 4))
        families = list(text_string_to_metric_families(server.metrics_text()))
        client.delete_layer("released/metrics")
    return {
        (sample.name, family.type, label)
        for family in families
        for sample in family.samples
        for label in ("", *sample.labels)
    }


def test_the_server_exports_every_metric(released_server, server):
    released = exported(released_server)
    assert ("fuseline_batch_rows_bucket", "histogram", "layer") in released
    assert sorted(released - exported(server)) == []

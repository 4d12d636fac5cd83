"""Three real replicas under load, reached directly and through Traefik, while one of them leaves."""

import contextlib
import signal
import time

import numpy as np
import pytest

from fuseline import Client
from tests.deploy.load import FEATURES, ROWS, WEIGHT, Load, calls_served, start_replica
from tests.deploy.programs import need, traefik


@pytest.fixture(scope="module")
def steady(tmp_path_factory):
    with (
        start_replica(tmp_path_factory.mktemp("first")) as first,
        start_replica(tmp_path_factory.mktemp("second")) as second,
    ):
        yield [first, second]


@pytest.fixture(params=["direct", "traefik"])
def client_of(request, tmp_path):
    if request.param == "traefik":
        need("traefik")
    with contextlib.ExitStack() as stack:

        def connect(servers):
            target = "ipv4:" + ",".join(server.address for server in servers)
            if request.param == "traefik":
                target = stack.enter_context(traefik(tmp_path, servers))
            return stack.enter_context(Client(target))

        yield connect


def test_calls_spread_and_outlive_a_drain_and_a_rollout(steady, client_of, tmp_path):
    with start_replica(tmp_path) as third:
        servers = [*steady, third]
        client = client_of(servers)
        with Load(client) as load:
            load.until_all_serve(servers)
            before = calls_served(servers)
            load.until(
                lambda: ((calls_served(servers) - before).sum(axis=0) > [300, 30]).all(), "enough calls"
            )
            served = calls_served(servers) - before
            assert (served / served.sum(axis=0)).min() > 0.2, served
            assert client.transport == "grpc"

            third.terminate()
            load.until(lambda: third.process.poll() is not None, "the drain")
        assert third.wait() == 0
        assert "calls still open" not in third.log

    # It comes back with new weights, and no answer may be part old and part new.
    with (
        Load(client, [WEIGHT, WEIGHT + 1]) as load,
        start_replica(tmp_path, "--port", third.port, weight=WEIGHT + 1) as third,
    ):
        load.until(lambda: (calls_served([third]) > [50, 5]).all(), "calls to the new replica")
        third.terminate()
        load.until(lambda: third.process.poll() is not None, "the second drain")


@pytest.mark.parametrize("killed", [True, False], ids=["killed", "silent"])
def test_calls_outlive_a_replica(steady, client_of, tmp_path, killed):
    """A silent one is like a host that has lost power: only pings can find it."""
    with start_replica(tmp_path) as third, Load(client_of([*steady, third])) as load:
        load.until_all_serve([*steady, third])
        third.process.send_signal(signal.SIGSTOP)
        time.sleep(0.3)  # for every caller to be waiting on it
        if killed:
            third.kill()
        load.until_all_serve(steady)


def test_a_chunked_call_counts_once_over_all_replicas(steady, client_of):
    def counted():
        return sum(server.metric("fuseline_requests_total", layer="chunked") for server in steady)

    client, before = client_of(steady), counted()
    for _ in range(20):
        client.dense("chunked", np.ones((ROWS["chunked"], FEATURES), np.float32))
    assert counted() - before == 20

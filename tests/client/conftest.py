import contextlib

import pytest

from fuseline import Client
from tests.client.kit import KINDS, TRANSPORTS, put_fc, unique_name
from tests.server.faults import FaultyServer


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture(params=KINDS)
def connect(request):
    """Makes clients of each kind in turn, and closes them after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(KINDS[request.param](*arguments, **options))


@pytest.fixture
def client(server, connect, transport):
    return connect(server.address, transport=transport)


@pytest.fixture(scope="session")
def layer(server):
    """The name, on the shared server, of the layer whose answers `kit.fc` gives."""
    with Client(server.address) as client:
        return put_fc(client, unique_name()).name


@pytest.fixture(scope="session")
def gated_server(tmp_path_factory):
    with FaultyServer(tmp_path_factory.mktemp("faults")) as server:
        with Client(server.address, transport="grpc") as client:
            put_fc(client)
            put_fc(client, "gated")
        yield server


@pytest.fixture
def gated(gated_server):
    """A server whose layer `gated` holds the device while the switch "gate" is on. It also serves `fc`."""
    gated_server.wait_for_queue(0)  # or the last test's work could still be at the gate
    return gated_server

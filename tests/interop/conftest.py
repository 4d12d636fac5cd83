import pytest

from fuseline import Client


@pytest.fixture(scope="session")
def client(server):
    with Client(server.address) as connected:
        yield connected

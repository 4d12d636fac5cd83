import pytest

from tests.server.stubs import Stubs


@pytest.fixture
def stubs(server):
    with Stubs(server.address) as connected:
        yield connected

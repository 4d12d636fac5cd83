import contextlib

import pytest

from tests.server.stubs import Stubs


@pytest.fixture
def stubs(server):
    with Stubs(server.address) as connected:
        yield connected


@pytest.fixture
def each(server):
    """Stubs on each of the server's gateways, in the order of `server.gateways()`."""
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Stubs.on(server, gateway)) for gateway in server.gateways()]

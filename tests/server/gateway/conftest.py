import pytest


@pytest.fixture
def server(hasty_server):
    hasty_server.wait_until_empty()
    return hasty_server

import pytest

from tests.released.releases import RELEASES, released_tree


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    return released_tree(request.param, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="session")
def released_server(release):
    """The release's counterpart of the `server` fixture."""
    with release.server() as running:
        yield running

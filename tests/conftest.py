import contextlib
import functools

import pytest

from tests.harness import Server


@functools.cache
def _has_gpu():
    import torch

    return torch.cuda.is_available()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def server():
    """One server with default settings for the whole run. Tests that share it use their own layer names."""
    with Server() as running:
        yield running


@pytest.fixture
def start_server():
    """Starts servers with the given flags, and ends them after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(Server(*flags, **options))

"""What the client's tests share."""

import asyncio
import contextlib
import inspect
import itertools
import threading

import numpy as np
import pytest

from fuseline import AsyncClient, Client, FuselineError
from tests.server.stubs import integers

IN, OUT = 48, 80
W, BIAS = integers(OUT, IN), integers(OUT)
# A call that travels in its message, one that is staged whole, and one that every transport cuts into chunks.
SMALL, MEDIUM, LARGE = 3, 1_000, 30_001
SIZES = (SMALL, MEDIUM, LARGE)
TRANSPORTS = ("grpc", "shm")

_names = itertools.count()


def unique_name():
    return f"client.{next(_names)}"


def put_fc(client, name="fc"):
    return client.put_layer(name, W, BIAS, epilogue="relu(y) / 2", replace=True)


def fc(x):
    """The exact answer of the layer that `put_fc` makes."""
    return np.maximum(np.asarray(x, np.float32) @ W.T + BIAS, 0) / 2


def assert_same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)


@contextlib.contextmanager
def fails(code, *phrases):
    with pytest.raises(FuselineError) as caught:
        yield
    assert caught.value.code.name == code, caught.value
    for phrase in phrases:
        assert phrase in str(caught.value)


class BlockingAsyncClient:
    """An AsyncClient on a loop of its own, with Client's interface, so that one test serves both."""

    def __init__(self, *arguments, **options):
        self._client = AsyncClient(*arguments, **options)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def __getattr__(self, name):
        member = getattr(self._client, name)
        if not inspect.iscoroutinefunction(member):
            return member
        return lambda *a, **k: asyncio.run_coroutine_threadsafe(member(*a, **k), self._loop).result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


KINDS = {"sync": Client, "async": BlockingAsyncClient}

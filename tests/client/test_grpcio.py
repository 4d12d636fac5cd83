"""Streams run on grpcio's core API, and as well on its public one where the other is not as expected."""

import threading
import types
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from fuseline import Client
from tests.client.kit import IN, LARGE, SIZES, assert_same, fails, fc, unique_name
from tests.harness import wait_until
from tests.server.stubs import integers


@pytest.fixture
def public_streams(monkeypatch):
    """The streams that are opened through the public API."""

    def stream_stream(channel, path, real=grpc._channel.Channel.stream_stream):
        opened.append(path)
        return real(channel, path)

    opened = []
    monkeypatch.setattr(grpc._channel.Channel, "stream_stream", stream_stream)
    return opened


@pytest.fixture
def client(gated, connect, monkeypatch, public_streams):
    # grpcio's own modules have imported the real one already.
    monkeypatch.setattr(grpc._cython, "cygrpc", types.ModuleType("cygrpc"))
    yield connect(gated.address, transport="grpc")
    assert public_streams


def test_the_installed_grpcio_needs_no_fallback(gated, public_streams):
    with Client(gated.address, transport="grpc") as client:
        assert_same(client.dense("fc", x := integers(LARGE, IN)), fc(x))
    assert not public_streams


def test_the_fallback_gives_each_of_many_threads_its_own_answer(client):
    inputs = [integers(rows, IN, seed=seed) for seed, rows in enumerate((*SIZES, *[1] * 30) * 3)]
    with ThreadPoolExecutor(16) as pool:
        for x, y in zip(inputs, pool.map(lambda x: client.dense("fc", x), inputs), strict=True):
            assert_same(y, fc(x))


def test_the_fallback_sends_a_wide_row_in_pieces(client):
    weight, v = integers(2, 1 << 20), integers(1 << 20)
    name = client.put_layer(unique_name(), weight).name
    assert_same(client.matvec(name, v), weight @ v)
    client.delete_layer(name)


def test_the_fallback_goes_on_after_a_refusal_and_a_timeout(gated, client):
    x = integers(LARGE, IN)
    with fails("NOT_FOUND"):
        client.dense("absent", x)
    with gated.switch("gate"), fails("DEADLINE_EXCEEDED"):
        client.dense("gated", x, timeout=0.2)
    assert_same(client.dense("gated", -x), fc(-x))


def test_closing_the_fallback_fails_its_calls_and_ends_its_threads(gated, client):
    threads = set(threading.enumerate())
    with ThreadPoolExecutor() as pool, gated.switch("gate"):
        call = pool.submit(client.dense, "gated", integers(LARGE, IN))
        gated.wait_until_held()
        client.close()
        with fails("CANCELLED", "closed"):
            call.result()
    wait_until(lambda: set(threading.enumerate()) <= threads, what="the threads to end")

"""A server that says nothing is given up, and one that is only slow, or far away, is not."""

import asyncio
import contextlib
import math
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from queue import SimpleQueue

import numpy as np
import pytest

from fuseline import AsyncClient, Client, DeadlineExceededError, UnavailableError, _control
from tests.client.kit import IN, LARGE, MEDIUM, OUT, SIZES, SMALL, W, assert_same, fc, put_fc, unique_name
from tests.harness import stopped
from tests.server.stubs import Stubs, integers

X = integers(LARGE, IN)


@pytest.fixture
def server(hasty_server, hasty_clients):
    hasty_server.wait_until_empty()
    return hasty_server


def test_a_silent_server_is_given_up_by_calls_that_have_no_timeout(server, every_client):
    old, new = every_client(server.address, timeout=None), every_client(server.address, timeout=None)
    name = put_fc(old[0], unique_name()).name
    outs = [client.empty((LARGE, OUT)) for client in old]
    for client in old:
        client.dense(name, X)
    work = [partial(client.dense, name, X, out=out) for client, out in zip(old, outs, strict=True)]
    for client in old + new:
        work += [client.layers, partial(put_fc, client, name)]
        work += [partial(client.dense, name, X[:rows]) for rows in (SMALL, LARGE)]
    with ThreadPoolExecutor(len(work)) as pool, stopped(*server.family()):
        calls = [pool.submit(each) for each in work]
        for each, call in zip(work, calls, strict=True):
            assert isinstance(call.exception(60), UnavailableError), each


def test_a_server_that_is_busy_for_longer_is_waited_for(server, every_client):
    clients = every_client(server.address)
    name = put_fc(clients[0], f"gated.{unique_name()}").name
    with ThreadPoolExecutor(len(clients)) as pool, server.switch("gate"):
        calls = [pool.submit(client.dense, name, X[0]) for client in clients]
        server.wait_for_queue(len(calls))
        assert not wait(calls, 3).done
    for call in calls:
        assert_same(call.result(), fc(X[0]))
    assert server.metric("fuseline_requests_total", layer=name, method="DenseLayer") == len(calls)


def test_a_client_that_closes_while_it_asks_after_the_server_spares_the_others_stream(server, monkeypatch):
    def reaches(control, *arguments, real=_control.Control.reaches):
        asks.put(None)
        closed.wait(60)
        return real(control, *arguments)

    asks, closed = SimpleQueue(), threading.Event()
    monkeypatch.setattr(_control.Control, "reaches", reaches)
    with (
        Client(server.address, transport="grpc") as first,
        Client(server.address, transport="grpc") as second,
    ):
        left, kept = (put_fc(first, f"gated.{unique_name()}").name for _ in range(2))
        first.dense(left, X[0])
        second.dense(kept, X[0])
        time.sleep(0.5)  # for the search for replicas to end, so that both calls take one stream
        with ThreadPoolExecutor() as pool, server.switch("gate"):
            pool.submit(first.dense, left, X[0])
            asks.get(timeout=60)
            call = pool.submit(second.dense, kept, X[0])
            server.wait_for_queue(2)
            first.close()
            closed.set()
            asks.get(timeout=60)
        assert_same(call.result(), fc(X[0]))
    assert server.metric("fuseline_requests_total", layer=kept, method="DenseLayer") == 2


def test_an_uploads_timeout_holds_while_it_asks_after_a_silent_server(gated, monkeypatch):
    monkeypatch.setattr(_control, "QUIET_SECONDS", 1.5)
    monkeypatch.setattr(_control, "PROBE_SECONDS", 600.0)
    with ThreadPoolExecutor() as pool, Client(gated.address) as client, gated.switch("slow-load"):
        upload = pool.submit(client.put_layer, unique_name(), W, timeout=2)
        gated.wait_until_held()
        with stopped(*gated.family()):
            assert isinstance(upload.exception(10), DeadlineExceededError)


def test_a_coroutines_timeout_holds_however_many_others_wait_for_a_silent_server(gated, transport):
    async def run():
        async with AsyncClient(gated.address, transport=transport) as client:
            await client.dense("fc", x)
            kinds = [client.layers, client.health, partial(client.put_layer, "fc2", W, replace=True)]
            kinds += [partial(client.dense, "fc", X[:rows]) for rows in SIZES]
            kinds += [partial(client.dense, "fc", x, out=np.empty((MEDIUM, OUT), np.float32, "F"))]
            with stopped(*gated.family()):
                # More than any pool has threads.
                others = [asyncio.create_task(kind()) for kind in kinds * 12]
                await asyncio.sleep(0.1)
                ends = await asyncio.gather(*(kind(timeout=0.1) for kind in kinds), return_exceptions=True)
                assert [type(end) for end in ends] == [DeadlineExceededError] * len(kinds)
                assert not any(other.done() for other in others)
                for other in others:
                    other.cancel()
                await asyncio.wait(others)

    x = X[:MEDIUM]
    asyncio.run(run())


def test_so_does_that_of_a_call_with_out_while_others_wait_for_shared_memory(gated, connect):
    client, x = connect(gated.address, transport="shm"), X[:MEDIUM]
    outs = [client.empty((MEDIUM, OUT)), *np.empty((17, MEDIUM, OUT), np.float32)]
    client.dense("fc", x)
    with ThreadPoolExecutor(len(outs)) as pool, stopped(*gated.family()):
        others = [pool.submit(client.dense, "fc", x, out=out) for out in outs[2:]]
        for out in outs[:2]:
            with pytest.raises(DeadlineExceededError):
                client.dense("fc", x, out=out, timeout=0.1)
        assert not any(other.done() for other in others)
    for other in others:
        assert_same(other.result(), fc(x))


@contextlib.contextmanager
def slow_link(port, bytes_a_second):
    """Yields the address of a relay to a port. As a router does, it takes data at once and queues it."""

    def take(source, queued):
        with contextlib.suppress(OSError):
            while data := source.recv(8192):
                queued.put(data)
        queued.put(None)

    def give(queued, target):
        with contextlib.suppress(OSError):
            for data in iter(queued.get, None):
                time.sleep(len(data) / bytes_a_second)
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def start(function, *arguments):
        (thread := threading.Thread(target=function, args=arguments, daemon=True)).start()
        return thread

    def accept():
        with contextlib.suppress(OSError):
            while True:
                near = stack.enter_context(listener.accept()[0])
                far = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
                for source, target in ((near, far), (far, near)):
                    start(take, source, queued := SimpleQueue())
                    start(give, queued, target)

    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:
        stack.callback(start(accept).join)
        try:
            yield "{}:{}".format(*listener.getsockname())
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def test_calls_on_a_slow_link_outlast_the_keep_alives_of_both_ends(server):
    """Each message takes 6 s, and a ping waits behind it. The hastened keep-alives are 3.3 s at most."""
    wide, narrow = integers(150_000, 1), integers(1, 150_000)
    with Stubs(server.address) as near:
        down, up = near.new_layer(wide), near.new_layer(narrow)
    with (
        slow_link(server.port, wide.nbytes / 6) as address,
        Client(address, transport="grpc", timeout=math.inf) as client,
        Stubs(address) as stubs,
        ThreadPoolExecutor(5) as pool,
    ):
        upload = pool.submit(client.put_layer, unique_name(), wide)
        downloads = [pool.submit(each.dense, down, np.ones(1, np.float32)) for each in (client, stubs)]
        sums = [pool.submit(each.dense, up, narrow[0]) for each in (client, stubs)]
        assert upload.result(60).out_features == len(wide)
        for download, total in zip(downloads, sums, strict=True):
            assert_same(download.result(60), wide[:, 0])
            assert_same(total.result(60), narrow @ narrow[0])
    # None was sent twice.
    for name in (down, up):
        assert server.metric("fuseline_requests_total", layer=name, method="DenseLayer") == 2

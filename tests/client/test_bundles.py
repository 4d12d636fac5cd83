"""Threads that call in a loop come to share messages. Nothing that a caller can see may change."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fuseline import Client, DeadlineExceededError, LayerNotFoundError
from tests.client.kit import IN, OUT, W, assert_same, unique_name
from tests.harness import wait_until
from tests.server.stubs import integers

THREADS = 16


@pytest.fixture
def client(gated, road):
    with Client(gated.address, transport=road) as client:
        yield client


@contextlib.contextmanager
def looping(server, layer, call):
    """Threads repeat `call(number)`. Yields once their calls are being bundled, with each one's count."""

    def repeat(number):
        while not stop.is_set():
            call(number)
            counts[number] += 1

    def bundled():
        """The queue sees a bundle as one."""
        calls = server.metric("fuseline_requests_total", layer=layer)
        return calls > server.metric("fuseline_queue_duration_seconds_count", layer=layer) + 100

    stop, counts = threading.Event(), [0] * THREADS
    with ThreadPoolExecutor(THREADS) as pool:
        threads = [pool.submit(repeat, number) for number in range(THREADS)]
        try:
            wait_until(lambda: bundled() or any(each.done() for each in threads), what="calls to be bundled")
            yield counts
        finally:
            stop.set()
            for thread in threads:
                thread.result()


def test_a_bundled_call_has_the_bits_that_it_has_alone_and_counts_once(gated, client):
    random = np.random.default_rng(0)
    name = client.put_layer(unique_name(), random.normal(size=(OUT, IN)), epilogue="gelu(y)").name
    shapes = [(IN,), (1, IN), (2, 3, IN), (40, IN)]
    dtypes = [(np.float32, None), (np.float32, None), (np.float32, np.float16), (np.float16, None)]
    calls = [(random.normal(size=shape).astype(given), asked) for shape in shapes for given, asked in dtypes]
    alone = [client.dense(name, x, dtype=dtype) for x, dtype in calls]

    def call(number):
        x, dtype = calls[number]
        assert_same(client.dense(name, x, dtype=dtype), alone[number])

    with looping(gated, name, call) as counts:
        pass
    assert gated.metric("fuseline_requests_total", layer=name, method="DenseLayer") == THREADS + sum(counts)


def test_bundles_follow_a_swap_and_each_caller_hears_of_a_deletion(gated, client):
    name, seen = client.put_layer(unique_name(), W).name, {}

    def call(number):
        x = integers(IN, seed=number)
        try:
            y = client.dense(name, x)
        except LayerNotFoundError:
            seen[number] = None
        else:
            seen[number] = len(y)
            assert_same(y, W[: len(y)] @ x)

    with looping(gated, name, call), Client(gated.address) as other:
        other.put_layer(name, W[:7], replace=True)
        wait_until(lambda: list(seen.values()) == [7] * THREADS, what="every caller to get the new layer")
        other.delete_layer(name)
        wait_until(lambda: not any(seen.values()), what="every caller to be refused")


def test_a_short_timeout_cuts_no_other_call_short(gated, client):
    name, late = client.put_layer(f"gated.{unique_name()}", W).name, set()

    def call(number):
        x = integers(IN, seed=number)
        try:
            assert_same(client.dense(name, x, timeout=0.3 if number % 2 else 60), W @ x)
        except DeadlineExceededError:
            late.add(number)

    with looping(gated, name, call), gated.switch("gate"):
        wait_until(lambda: len(late) >= THREADS // 2, what="the short timeouts to pass")
    assert late == set(range(1, THREADS, 2))


def test_a_held_call_goes_although_the_callers_that_it_waited_for_never_come_back(gated, client):
    def call(number):
        x = integers(IN, seed=number)
        for _ in range(1 + number % 3):
            assert_same(client.dense("gated", x, timeout=20), expected[number])

    expected = [client.dense("gated", integers(IN, seed=number)) for number in range(THREADS)]
    for _ in range(5):
        with ThreadPoolExecutor(THREADS) as pool:
            with gated.switch("gate"):
                calls = pool.map(call, range(THREADS))
                gated.wait_for_queue(THREADS)
            list(calls)

"""Many callers at once, some of whom misbehave."""

import asyncio
import contextlib
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np

from fuseline import AsyncClient, Client, DeadlineExceededError
from tests.client.kit import IN, LARGE, MEDIUM, W, assert_same, fails, fc, unique_name
from tests.server.stubs import integers

CALLERS, CALLS_EACH = 64, 6
ROWS = (1, 1, 1, 2, 33, 65, MEDIUM)
DTYPES = (np.float32, np.float16, ml_dtypes.bfloat16)
OTHER = integers(7, IN, seed=1)


def work(caller, layer, other):
    """One caller's calls, each as a method's name, its arguments, and its exact answer."""
    choose = random.Random(caller).choice
    for turn in range(CALLS_EACH):
        rows = LARGE if (caller % 16, turn) == (0, 1) else choose(ROWS)
        x = integers(rows, IN, seed=caller * CALLS_EACH + turn)
        dtype = choose(DTYPES)
        yield choose(
            [
                ("dense", (layer, x.astype(dtype)), fc(x).astype(dtype)),
                ("dense", (other, x.astype(dtype)), (x @ OTHER.T).astype(dtype)),
                ("matvec", (layer, x[0].astype(dtype)), (W @ x[0]).astype(dtype)),
                ("top_k", (layer, x.astype(dtype), 1), fc(x).max(1, keepdims=True)),
            ][: 2 if rows == LARGE else None]
        )


def check(answer, expected):
    assert_same(answer[0] if isinstance(answer, tuple) else answer, expected)


async def misbehave(client, layer, stop):
    for rows in itertools.cycle((1, 40, MEDIUM, LARGE)):
        x = integers(rows, IN)
        with fails("INVALID_ARGUMENT"):
            await client.dense(layer, x[:, 1:])
        with contextlib.suppress(DeadlineExceededError):
            await client.dense(layer, x, timeout=0.001)
        call = asyncio.create_task(client.dense(layer, x))
        await asyncio.sleep(0.001)
        call.cancel()
        x = x.copy()
        x[0, 0] = np.nan
        y = await client.dense(layer, x)
        assert np.isnan(y[0]).all()
        assert_same(y[1:], fc(x[1:]))
        if stop.is_set():
            return


def test_64_coroutines_get_their_own_answers_while_others_misbehave_on_their_client(server, layer, transport):
    async def caller(client, number, other):
        for method, arguments, expected in work(number, layer, other):
            check(await getattr(client, method)(*arguments), expected)

    async def run():
        async with AsyncClient(server.address, transport=transport) as client, asyncio.TaskGroup() as group:
            other, stop = (await client.put_layer(unique_name(), OTHER)).name, asyncio.Event()
            for _ in range(4):
                group.create_task(misbehave(client, layer, stop))
            await asyncio.wait([group.create_task(caller(client, each, other)) for each in range(CALLERS)])
            stop.set()

    asyncio.run(run())


def test_64_threads_share_a_client_while_another_client_misbehaves(server, layer, transport):
    def caller(number):
        for method, arguments, expected in work(number, layer, other):
            check(getattr(client, method)(*arguments), expected)

    async def neighbour():
        async with AsyncClient(server.address, transport=transport) as client:
            await asyncio.gather(*(misbehave(client, layer, stop) for _ in range(4)))

    stop = threading.Event()
    with Client(server.address, transport=transport) as client, ThreadPoolExecutor(CALLERS + 1) as pool:
        other = client.put_layer(unique_name(), OTHER).name
        trouble = pool.submit(asyncio.run, neighbour())
        try:
            list(pool.map(caller, range(CALLERS)))
        finally:
            stop.set()
        trouble.result()

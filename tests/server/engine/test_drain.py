"""One signal, or one to each of the server's processes, is one drain of all its gateways."""

import asyncio
import contextlib
import os
import signal
import time

from fuseline import AsyncClient
from tests.client.kit import IN, LARGE, OUT, TRANSPORTS, W, assert_same
from tests.harness import has_ended, wait_until
from tests.server.faults import FaultyServer
from tests.server.stubs import Stubs, integers, output, refused

X = integers(LARGE, IN)


def test_tokens_hold_on_every_gateway_and_a_signal_to_the_whole_group_is_one_drain(tmp_path):
    (tmp_path / "token").write_text("secret")
    flags = ("--front-ends", 3, "--token-file", tmp_path / "token", "--admin-token-file", tmp_path / "token")
    with FaultyServer(tmp_path, *flags, process_group=0) as server, contextlib.ExitStack() as stack:
        gateways = server.gateways()
        each = [stack.enter_context(Stubs.on(server, gateway, token="secret")) for gateway in gateways]
        each[0].put("gated", W)
        for gateway in gateways:
            with Stubs.on(server, gateway, token="wrong") as stranger, refused("UNAUTHENTICATED"):
                stranger.dense("gated", X[0])
        with server.switch("gate"):
            # The last gateway has no call, and must still answer until the others have finished.
            calls = [stubs.start_dense("gated", X[0]) for stubs in each[:-1]]
            server.wait_for_queue(len(calls))
            for number in (signal.SIGTERM, signal.SIGINT):
                os.killpg(server.pid, number)
            for stubs in each:
                wait_until(lambda stubs=stubs: stubs.health() == "NOT_SERVING")
                with refused("UNAVAILABLE", "shutting down"):
                    stubs.dense("gated", X[0])
        for call in calls:
            assert_same(output(call), W @ X[0])
        assert server.wait() == 0
        assert all(map(has_ended, gateways))
        assert server.log.count("draining") == 1
        assert " ERROR " not in server.log


def test_half_answered_calls_finish_even_if_their_caller_pauses(tmp_path):
    async def run():
        async with contextlib.AsyncExitStack() as stack:
            clients = [
                await stack.enter_async_context(AsyncClient(server.address, transport=transport))
                for transport in TRANSPORTS
            ]
            await clients[0].put_layer("gated", W)
            source, out = await clients[-1].empty(X.shape), await clients[-1].empty((LARGE, OUT))
            source[...] = X
            with server.switch("gate"):
                calls = [client.dense("gated", X) for client in clients]
                calls = asyncio.gather(*calls, clients[-1].dense("gated", source, out=out))
                await asyncio.to_thread(server.wait_for_queue, 3)
            # The calls send no further chunk while this coroutine keeps the loop.
            server.wait_until_empty()
            assert server.metric("fuseline_batch_rows_sum") < LARGE
            server.terminate()
            wait_until(lambda: not server.metric("fuseline_ready"))
            time.sleep(2)  # an idle stream is ended after one
            return await calls

    # With so short a queue a call has one chunk in flight.
    with FaultyServer(tmp_path, "--max-queue-bytes", "8MiB") as server:
        for y in asyncio.run(run()):
            assert_same(y, X @ W.T)
        assert server.wait() == 0

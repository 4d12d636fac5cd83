"""A call that the server writes in place does not raise while the server may still write, or else says so."""

import asyncio
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from fuseline import AsyncClient, DeadlineExceededError, _call
from tests.client.kit import IN, LARGE, MEDIUM, OUT
from tests.server.stubs import integers

WARNING = "out may still be written"


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(_call, "_CONFIRM_SECONDS", 60.0)


def assert_left_alone(server, out):
    out[...] = -1
    server.wait_until_empty()
    assert (out == -1).all()


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("rows", [MEDIUM, LARGE])
def test_a_call_that_times_out_on_the_device_raises_only_once_that_has_let_go(gated, connect, rows):
    client = connect(gated.address, transport="shm")
    x, out = integers(rows, IN), client.empty((rows, OUT))
    client.dense("gated", x, out=out)
    with ThreadPoolExecutor() as pool, gated.switch("gate"):
        call = pool.submit(client.dense, "gated", x, out=out, timeout=0.5)
        gated.wait_until_held()
        assert not wait([call], 0.8).done
    assert isinstance(call.exception(), DeadlineExceededError)
    assert WARNING not in str(call.exception())
    assert_left_alone(gated, out)


@pytest.mark.usefixtures("patient")
def test_so_does_a_coroutine_that_is_cancelled(gated):
    async def run():
        async with AsyncClient(gated.address, transport="shm") as client:
            out = await client.empty((MEDIUM, OUT))
            with gated.switch("gate"):
                call = asyncio.create_task(client.dense("gated", integers(MEDIUM, IN), out=out))
                await asyncio.to_thread(gated.wait_until_held)
                call.cancel()
                await asyncio.sleep(0.3)
                assert not call.done()
            with pytest.raises(asyncio.CancelledError):
                await call
            assert_left_alone(gated, out)

    asyncio.run(run())


def test_a_call_whose_end_the_server_does_not_confirm_says_so(gated, connect, monkeypatch):
    monkeypatch.setattr(_call, "_CONFIRM_SECONDS", 0.1)
    client = connect(gated.address, transport="shm")
    x, out = integers(MEDIUM, IN), client.empty((MEDIUM, OUT))
    client.dense("gated", x, out=out)
    with gated.switch("gate"), pytest.raises(DeadlineExceededError, match=WARNING):
        client.dense("gated", x, out=out, timeout=0.5)

"""AsyncClient leaves large arrays to other threads. Whichever first touches a fresh page takes its fault."""

import asyncio
import math
import mmap
import resource

import numpy as np
import pytest
import torch

from fuseline import AsyncClient
from tests.client.kit import IN, OUT, fc, unique_name

SIDE = 250
ROWS = SIDE * SIDE


def untouched(*shape, dtype=np.float32):
    """Zeros, in small pages that nothing has read or written."""
    memory = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


async def off_the_loop(call, array):
    def faults():
        whose = (resource.RUSAGE_THREAD, resource.RUSAGE_SELF)
        return np.array([resource.getrusage(who).ru_minflt for who in whose])

    before, pages = faults(), array.nbytes // mmap.PAGESIZE
    result = await call
    on_the_loop, in_all = faults() - before
    assert on_the_loop < pages / 8 < pages <= in_all
    return result


INPUTS = {
    "plain": lambda: untouched(ROWS, IN),
    "transposed": lambda: untouched(IN, ROWS).T,
    "no matrix without a copy": lambda: untouched(IN, SIDE, SIDE).T,
    "integers": lambda: untouched(ROWS, IN, dtype=np.int32),
    "tensor": lambda: torch.from_numpy(untouched(IN, SIDE, SIDE).T),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_an_input_is_read_on_other_threads(server, layer, transport, kind):
    async def run():
        async with AsyncClient(server.address, transport=transport) as client:
            await client.dense(layer, np.zeros(IN, np.float32))
            return await off_the_loop(client.dense(layer, x := INPUTS[kind]()), x)

    assert (np.asarray(asyncio.run(run())) == fc(np.zeros(IN))).all()


@pytest.mark.parametrize("order", ["C", "F"])
def test_out_is_written_on_other_threads(server, layer, transport, order):
    async def run():
        async with AsyncClient(server.address, transport=transport) as client:
            await client.dense(layer, x[0])
            await off_the_loop(client.dense(layer, x, out=out), out)

    x, out = np.ones((ROWS, IN), np.float32), untouched(ROWS * OUT).reshape((ROWS, OUT), order=order)
    asyncio.run(run())
    assert (out == fc(x[0])).all()


def test_a_weight_is_read_on_another_thread(server):
    async def run():
        async with AsyncClient(server.address) as client:
            info = await off_the_loop(client.put_layer(unique_name(), weight), weight)
            await client.delete_layer(info.name)
            assert (info.out_features, info.in_features) == weight.shape

    weight = untouched(IN, ROWS).T
    asyncio.run(run())


def test_a_small_last_chunk_brings_no_large_one_onto_the_loop(server, layer):
    async def run():
        async with AsyncClient(server.address, transport="grpc") as client:
            await client.dense(layer, np.zeros(IN, np.float32))
            # It takes a few tries for the last chunk to find another still unsent.
            for _ in range(20):
                await off_the_loop(client.dense(layer, x := untouched(IN, 1 << 16).T), x)

    asyncio.run(run())

"""The runner's ordering, in process, on a device that (like a GPU) does its copies later."""

import asyncio
import contextlib
import ctypes
import random
import threading
import weakref

import numpy as np
import pytest
import torch

from fuseline_server.engine import plans, registry
from fuseline_server.engine.device import CpuDevice, CpuStream
from fuseline_server.engine.devices import open_device
from fuseline_server.engine.engine import Engine
from fuseline_server.engine.requests import Operation, Request, Result
from fuseline_server.errors import (
    CallAborted,
    Cancelled,
    DeadlineExceeded,
    InvalidRequest,
    Unavailable,
    VersionMismatch,
)
from fuseline_server.layers import LayerSpec
from fuseline_server.metrics import Metrics
from fuseline_server.settings import Settings
from tests.server.stubs import Weight, integers


class LateStream:
    """Copies only when somebody has waited for an event behind the copy."""

    def __init__(self, moving):
        self.moving, self.copies, self.made = moving, [], 0

    def copy(self, target, source, size):
        self.copies.append((target, source, size))

    def mark(self):
        return LateEvent(self, len(self.copies))

    def follow(self, event):
        event.stream.catch_up(event.position)

    def catch_up(self, position):
        for copy in self.copies[self.made : position]:
            ctypes.memmove(*copy)
            self.made += 1


class LateEvent:
    def __init__(self, stream, position):
        self.stream, self.position, self.polls = stream, position, 0

    def reached(self):
        self.polls += 1
        if self.polls < 5 or not self.stream.moving.is_set():
            return False
        self.wait()
        return True

    def wait(self):
        self.stream.moving.wait()
        self.stream.catch_up(self.position)

    def seconds_since(self, earlier):
        return 0.01


class LateDevice(CpuDevice):
    def __init__(self):
        super().__init__()
        self.moving = threading.Event()
        self.moving.set()
        self.upload, self.compute, self.download = (LateStream(self.moving) for _ in range(3))

    def bind_express(self):
        # Its kernels run as they are queued, so the upload before them must too.
        return CpuStream(), LateStream(self.moving)

    def synchronize(self):
        for stream in (self.upload, self.download):
            stream.catch_up(len(stream.copies))


@contextlib.asynccontextmanager
async def running(device, **weights):
    metrics = Metrics()
    engine = Engine(device, Settings(), metrics)
    for name, weight in weights.items():
        await engine.library.load(LayerSpec(name, Weight(weight)))
    engine.start()
    engine.batches = lambda layer: metrics.registry.get_sample_value(
        "fuseline_batch_rows_count", {"layer": layer}
    )
    try:
        yield engine
    finally:
        engine.stop()


def submit(engine, layer, x, operation=Operation.DENSE, **fields):
    future = asyncio.get_running_loop().create_future()

    def answer(outcome):
        future.set_result(
            [part.copy() for part in outcome.outputs] if isinstance(outcome, Result) else outcome
        )

    return future, engine.submit(Request(operation, (layer,), x, **fields), answer)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.mark.parametrize("short_of_memory", [False, True])
@pytest.mark.parametrize("make_device", [LateDevice, lambda: open_device("auto")], ids=["late", "real"])
def test_a_random_mix_of_requests_each_gets_its_own_answer(monkeypatch, make_device, short_of_memory):
    monkeypatch.setattr(plans, "_BATCH_BOUNDS", ((1 << 30, 100),))
    rng, real_run = random.Random(0), plans.Plan.run
    weights = {"a": integers(24, 1024), "b": integers(40, 1024)}

    def run(plan, source, target, rows, workspace=None):
        on_loop = threading.current_thread() is threading.main_thread()
        if (rows > 20 or on_loop) and random.random() < 0.3:
            raise torch.OutOfMemoryError
        return real_run(plan, source, target, rows, workspace)

    if short_of_memory:
        monkeypatch.setattr(plans.Plan, "run", run)

    async def caller(engine, region, seed):
        for turn in range(20):
            name, rows = rng.choice("ab"), rng.choice([1, 1, 2, 30, 64, 65, 99, 250])
            x = integers(rows, 1024, seed=seed * 100 + turn)
            expected, fields = [x @ weights[name].T], {}
            if rng.random() < 0.3:
                order = np.argsort(-expected[0], axis=1, kind="stable")[:, :3]
                expected = [np.take_along_axis(expected[0], order, 1), order]
                fields = {"operation": Operation.TOP_K, "k": 3}
            if rng.random() < 0.5:
                region[: x.nbytes] = x.reshape(-1).view(np.uint8)
                x, fields["input_pinned"] = region[: x.nbytes].view(np.float32).reshape(x.shape), True
            if rng.random() < 0.5:
                starts = (1 << 20, 3 << 19)
                fields["out"] = [
                    region[at : at + part.nbytes] for at, part in zip(starts, expected, strict=False)
                ]
            future, job = submit(engine, name, x, **fields)
            if cancelled := rng.random() < 0.2:
                await asyncio.sleep(rng.random() / 100)
                job.cancel()
            outcome = await future
            # The callback has come, so the memory is the caller's again.
            region[:] = 0xFF
            if not (cancelled and isinstance(outcome, Cancelled)):
                for part, wanted in zip(outcome, expected, strict=True):
                    np.testing.assert_array_equal(part, wanted, strict=True)

    async def main():
        async with running(make_device(), **weights) as engine:
            memory = np.zeros(16 << 21, np.uint8)
            await engine.pin(memory)
            await asyncio.gather(
                *(caller(engine, part, seed) for seed, part in enumerate(np.split(memory, 16)))
            )
            await engine.unpin(memory)
            assert engine.admission.bytes == 0
            assert (memory == 0xFF).all()

    asyncio.run(main())


def test_wide_vectors_are_uploaded_behind_a_running_batch_and_share_the_next():
    weight, vectors = integers(2, 1 << 20), integers(33, 1 << 20)

    async def main():
        device = LateDevice()
        async with running(device, wide=weight) as engine:
            await submit(engine, "wide", vectors[0], Operation.MATVEC)[0]
            device.moving.clear()
            futures = []
            for count, vector in enumerate(vectors, 2):
                futures.append(submit(engine, "wide", vector, Operation.MATVEC, input_pinned=True)[0])
                await until(lambda count=count: len(device.upload.copies) == count)
            device.moving.set()
            outputs = [output for (output,) in await asyncio.gather(*futures)]
            np.testing.assert_array_equal(outputs, vectors @ weight.T)
            assert engine.batches("wide") == 3

    asyncio.run(main())


def test_a_small_call_does_not_wait_for_the_whole_of_a_large_one(monkeypatch):
    monkeypatch.setattr(plans, "_BATCH_BOUNDS", ((1 << 30, 100),))

    async def main():
        device = LateDevice()
        async with running(device, large=integers(8, 8), small=integers(8, 8)) as engine:
            device.moving.clear()
            large, small = (
                submit(engine, "large", integers(5000, 8))[0],
                submit(engine, "small", integers(70, 8))[0],
            )
            order = []
            for future in (large, small):
                future.add_done_callback(order.append)
            device.moving.set()
            await asyncio.gather(large, small)
            assert order == [small, large]
            assert engine.batches("large") == 50

    asyncio.run(main())


def test_small_calls_wait_for_one_batch_then_share_the_next_and_the_abandoned_are_not_run():
    weight, x = integers(4, 8), integers(10, 8)

    async def main():
        device = LateDevice()
        async with running(device, a=weight, b=-weight) as engine:
            device.moving.clear()
            calls = [submit(engine, "a", x[0])]
            engine.flush()
            calls += [submit(engine, "ab"[row % 2], x[row]) for row in range(1, 10)]
            cancelled, job = submit(engine, "a", x)
            job.cancel()
            late, _ = submit(engine, "b", x, deadline=0)
            await asyncio.sleep(0.01)
            assert not any(future.done() for future, _ in calls)
            device.moving.set()
            for row, (future, _) in enumerate(calls):
                np.testing.assert_array_equal(await future, [(-1) ** row * weight @ x[row]])
            assert isinstance(await cancelled, Cancelled)
            assert isinstance(await late, DeadlineExceeded)
            assert (engine.batches("a"), engine.batches("b"), engine.admission.bytes) == (2, 1, 0)

    asyncio.run(main())


def test_a_small_batch_that_never_ends_loses_the_device(monkeypatch):
    monkeypatch.setattr("fuseline_server.engine.engine._STUCK_SECONDS", 0.05)

    async def main():
        device = LateDevice()
        async with running(device, fc=integers(4, 8)) as engine:
            device.moving.clear()
            assert isinstance(await submit(engine, "fc", integers(8))[0], Unavailable)
            assert engine.lost.is_set()

    asyncio.run(main())


@pytest.mark.parametrize("rows", [1, 100])
def test_a_kept_result_outlives_later_batches(rows):
    weight, x, kept = integers(4, 8), integers(rows, 8), []

    async def main():
        async with running(CpuDevice(), fc=weight) as engine:
            engine.submit(
                Request(Operation.DENSE, ("fc",), x), lambda result: kept.extend([result, result.keep()])
            )
            await until(lambda: kept)
            for _ in range(3):
                await submit(engine, "fc", -x)[0]
            result, release = kept
            np.testing.assert_array_equal(result.outputs, [x @ weight.T])
            release()

    asyncio.run(main())


def test_a_replaced_version_lingers_for_chunks_and_is_then_freed(monkeypatch):
    monkeypatch.setattr(registry, "LINGER_SECONDS", 3600)
    weight, x = integers(4, 8), integers(2, 8)

    async def main():
        async with running(CpuDevice(), fc=weight) as engine:
            old = weakref.ref(engine.library.layers()[0])
            chunk = {"total_rows": 100, "versions": (old().version,)}
            await submit(engine, "fc", x, **chunk)[0]
            await engine.library.put(LayerSpec("fc", Weight(-weight)), replace=True)

            np.testing.assert_array_equal(
                await submit(engine, "fc", x, continues=True, **chunk)[0], [x @ weight.T]
            )
            np.testing.assert_array_equal(await submit(engine, "fc", x, total_rows=100)[0], [-x @ weight.T])
            with pytest.raises(VersionMismatch):
                submit(engine, "fc", x, **chunk)

            monkeypatch.setattr(registry, "LINGER_SECONDS", 0)
            await until(lambda: old() is None)
            with pytest.raises(CallAborted):
                submit(engine, "fc", x, continues=True, **chunk)

    asyncio.run(main())


def test_a_drain_admits_only_the_chunks_of_calls_under_way():
    weight, x = integers(4, 8), integers(2, 8)

    async def main():
        async with running(CpuDevice(), fc=weight) as engine:
            with pytest.raises(InvalidRequest, match="takes 32 bytes, but its buffer has 31"):
                submit(engine, "fc", x, out=[np.empty(31, np.uint8)])
            with pytest.raises(InvalidRequest, match="cannot be part of 1 rows"):
                submit(engine, "fc", x, total_rows=1)
            engine.refuse_new_calls()
            with pytest.raises(Unavailable):
                submit(engine, "fc", x)
            future, _ = submit(engine, "fc", x, total_rows=4, continues=True)
            np.testing.assert_array_equal(await future, [x @ weight.T])

    asyncio.run(main())

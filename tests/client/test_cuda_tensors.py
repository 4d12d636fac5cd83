"""CUDA tensors that stay on the GPU. Without one, these tests run on stand_in_gpu.py."""

import asyncio
import ctypes
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import psutil
import pytest
import torch

from fuseline import AsyncClient, Client, _arrays, _cuda, _gpu_staging
from fuseline._transports import regions, shared_memory
from fuseline.torch import RemoteLinear
from fuseline.v1 import fuseline_pb2 as pb
from tests.client import stand_in_gpu
from tests.client.kit import IN, LARGE, MEDIUM, OUT, SMALL, W, assert_same, fails, fc, put_fc
from tests.client.peers import SocketPeer, dense
from tests.client.stand_in_gpu import DEVICE, REAL
from tests.harness import ROOT, open_paths, server_environment, stopped, wait_until
from tests.server.faults import FaultyServer
from tests.server.stubs import integers

MIB = 1 << 20


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return None if REAL else stand_in_gpu.build_driver(tmp_path_factory.mktemp("driver"))


def start(folder, driver, *flags):
    if driver:
        (folder / driver.name).symlink_to(driver)
    server = FaultyServer(folder, "--front-ends", 1, "--max-shared-memory-bytes", "256MiB", *flags)
    with Client(server.address, transport="grpc") as client:
        put_fc(client)
        put_fc(client, "gated")
    return server


@pytest.fixture(scope="module")
def neighbour(tmp_path_factory, driver):
    with start(tmp_path_factory.mktemp("faults"), driver) as server:
        yield server


@pytest.fixture(autouse=True)
def downloads(monkeypatch, driver, neighbour):
    """The shapes of the tensors that the client has brought to the host. No test may leave a region."""
    if driver:
        stand_in_gpu.pretend(monkeypatch.setattr, driver)
    shapes, real = [], _arrays._tensor_to_numpy
    monkeypatch.setattr(_arrays, "_tensor_to_numpy", lambda x: shapes.append(tuple(x.shape)) or real(x))
    yield shapes
    _gpu_staging._gpu.cache_clear()
    wait_until_freed(neighbour)


@pytest.fixture
def client(neighbour, connect):
    return connect(neighbour.address)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(regions, "_LARGEST_GPU_BLOCK", 4 * MIB)


def on_gpu(server):
    return server.metric("fuseline_shared_gpu_memory_bytes")


def wait_until_freed(server):
    def mapped(process):
        paths = [each.path for each in process.memory_maps(grouped=False)] + list(open_paths(process.pid))
        return any("stand-in-gpu" in path for path in paths)

    server.wait_until_empty()
    wait_until(lambda: not server.metric("fuseline_shared_memory_bytes"), what="the regions to be freed")
    assert not on_gpu(server)
    assert not any(map(mapped, [psutil.Process(), *server.family()]))


def rows(*shape, seed=0):
    return torch.from_numpy(integers(*shape, seed=seed)).to(DEVICE)


def check(got, x):
    assert (got.device, got.dtype, got.requires_grad) == (DEVICE, torch.float32, False)
    assert_same(got.cpu().numpy(), fc(x.detach().cpu().numpy()))


def test_a_large_call_stays_on_the_gpu_and_reuses_its_block(client, neighbour, downloads):
    inputs = [rows(LARGE, IN, seed=seed) for seed in range(3)]
    results = [client.dense("fc", x) for x in inputs]
    assert not downloads
    assert on_gpu(neighbour) == neighbour.metric("fuseline_shared_memory_bytes") == 16 * MIB
    client.close()
    wait_until_freed(neighbour)
    for y, x in zip(results, inputs, strict=True):
        check(y, x)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("count", [MEDIUM + 1, LARGE])
def test_each_method_gives_the_bits_that_host_memory_does(client, neighbour, downloads, dtype, count):
    generator = torch.Generator().manual_seed(0)
    x, v = (torch.randn(count, width, generator=generator).to(DEVICE, dtype) for width in (IN, OUT))
    calls = [
        lambda client: [client.dense("fc", x)],
        lambda client: [client.dense("fc", x, dtype=torch.float16)],
        lambda client: [client.product("fc", x)],
        lambda client: [client.product("fc", v, transpose=True)],
        lambda client: client.top_k("fc", x, 7),
    ]
    results = [call(client) for call in calls]
    assert not downloads
    with Client(neighbour.address, transport="grpc") as remote:
        for call, result in zip(calls, results, strict=True):
            torch.testing.assert_close(result, call(remote), rtol=0, atol=0)
    assert len(downloads) == len(calls)


def test_one_row_stays_on_the_gpu_if_it_or_its_result_is_wide(client, downloads):
    client.put_layer("tall", tall := integers(20_000, 8), replace=True)
    short, long = rows(8), rows(20_000, 1)
    assert_same(client.matvec("tall", short).cpu().numpy(), tall @ short.cpu().numpy())
    assert_same(client.matvec("tall", long, transpose=True).cpu().numpy(), tall.T @ long.cpu().numpy())
    assert not downloads


@pytest.mark.usefixtures("small_chunks")
def test_any_strides_axes_and_gradients_do(client, downloads):
    inputs = (
        rows(IN, LARGE).T,
        rows(MEDIUM, 2 * IN + 1)[:, 1::2],
        rows(7, MEDIUM, IN).transpose(0, 1),
        rows(IN).expand(MEDIUM, IN),
        torch.nn.Parameter(rows(MEDIUM, IN)),
    )
    for x in inputs:
        check(client.dense("fc", x), x)
    assert not downloads


@pytest.mark.usefixtures("small_chunks")
def test_out_may_be_strided_or_overlap_the_input(client, downloads):
    x, both = rows(LARGE, IN), torch.empty(LARGE * OUT, device=DEVICE)
    for out in (torch.empty(LARGE, OUT, device=DEVICE), torch.empty(OUT, LARGE, device=DEVICE).T):
        assert client.dense("fc", x, out=out) is out
        check(out, x)
    inside = both[: x.numel()].view_as(x).copy_(x)
    check(client.dense("fc", inside, out=both.view(LARGE, OUT)), x)
    with fails("INVALID_ARGUMENT", f"expected out to have shape ({LARGE}, {OUT})"):
        client.dense("fc", x, out=torch.empty(LARGE, IN, device=DEVICE))
    assert not downloads


def test_other_calls_go_through_host_memory(client, neighbour, downloads):
    for x in (rows(SMALL, IN), rows(0, IN), rows(MEDIUM, IN).int()):
        check(client.dense("fc", x), x)
    out = client.dense("fc", x := rows(MEDIUM, IN), out=np.empty((MEDIUM, OUT), np.float32))
    assert_same(out, fc(x.cpu().numpy()))
    client.create_table("table", IN, metric="dot", replace=True)
    client.upsert("table", range(OUT), W)
    scores, _ = client.search("table", x, 1)
    assert_same(scores.cpu().numpy()[:, 0], (x.cpu().numpy() @ W.T).max(1))
    assert len(downloads) == 5
    assert not on_gpu(neighbour)


def test_refusals_name_the_callers_shape(client):
    with fails("INVALID_ARGUMENT", f"expects an input of shape (..., {IN}), got (2, {MEDIUM}, {IN + 1})"):
        client.dense("fc", rows(2, MEDIUM, IN + 1))
    with fails("NOT_FOUND"):
        client.dense("absent", rows(MEDIUM, IN))


def test_a_replaced_layer_is_followed(client, neighbour, downloads):
    x = rows(MEDIUM, IN)
    with Client(neighbour.address) as other:
        for width in (OUT, 2 * OUT):
            other.put_layer("changing", weight := integers(width, IN), replace=True)
            assert_same(client.dense("changing", x).cpu().numpy(), x.cpu().numpy() @ weight.T)
    assert not downloads


def test_threads_that_share_a_client_get_their_own_answers(client, downloads):
    inputs = [rows(MEDIUM + seed, IN, seed=seed) for seed in range(64)]
    with ThreadPoolExecutor(8) as pool:
        for y, x in zip(pool.map(lambda x: client.dense("fc", x), inputs), inputs, strict=True):
            check(y, x)
    assert not downloads


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_inference_mode_holds_on_the_async_clients_threads(neighbour, transport):
    async def call(x, out):
        async with AsyncClient(neighbour.address, transport=transport) as client:
            return await client.dense("fc", x), await client.dense("fc", x, out=out)

    with torch.inference_mode():
        for y in asyncio.run(call(x := rows(MEDIUM, IN), torch.empty(OUT, MEDIUM, device=DEVICE).T)):
            check(y, x)


def test_a_remote_linear_stays_on_the_gpu(neighbour, downloads):
    with Client(neighbour.address) as client:
        module, x = RemoteLinear(client, "fc"), rows(2, MEDIUM, IN)
        check(module(x).detach_(), x)
        check(module(x).add_(torch.zeros(OUT, device=DEVICE, requires_grad=True)).detach(), x)
        check(module(x.requires_grad_()).relu_().detach(), x)
    assert not downloads


def test_a_lone_caller_keeps_one_block_that_grows_and_goes_only_when_idle(neighbour, monkeypatch):
    monkeypatch.setattr(shared_memory, "_IDLE_SECONDS", 1.0)
    monkeypatch.setattr(shared_memory, "_LISTEN_MILLISECONDS", 10_000)  # so that it reads every reply itself
    real, sizes = _cuda.Gpu.open, []
    monkeypatch.setattr(
        _cuda.Gpu, "open", lambda gpu, file, size: sizes.append(size) or real(gpu, file, size)
    )
    with Client(neighbour.address) as client:
        client.dense("fc", x := rows(MEDIUM, IN))
        client.dense("fc", rows(LARGE, IN))
        until = time.monotonic() + 2.5
        while time.monotonic() < until:
            client.dense("fc", x)
        assert (sizes, on_gpu(neighbour)) == ([2 * MIB, 16 * MIB], 16 * MIB)
        wait_until_freed(neighbour)


def test_a_server_on_another_gpu_is_not_asked_for_memory(client, neighbour, downloads, monkeypatch):
    monkeypatch.setattr(_gpu_staging._gpu(0), "uuid", bytes(16))
    check(client.dense("fc", x := rows(MEDIUM, IN)), x)
    assert downloads == [x.shape]
    assert not on_gpu(neighbour)


def test_a_full_gpu_means_host_memory_for_a_while(client, neighbour, downloads, monkeypatch):
    x, refused = rows(MEDIUM, IN), neighbour.counted("RESOURCE_EXHAUSTED", method="Allocate")
    monkeypatch.setattr(regions, "_SECONDS_AFTER_REFUSAL", 600)
    with neighbour.switch("no-gpu-memory"):
        for _ in range(3):
            check(client.dense("fc", x), x)
    assert len(downloads) == 3
    assert neighbour.counted("RESOURCE_EXHAUSTED", method="Allocate") == refused + 1

    monkeypatch.setattr(regions, "_SECONDS_AFTER_REFUSAL", 1)
    with Client(neighbour.address) as other:
        with neighbour.switch("no-gpu-memory"):
            check(other.dense("fc", x), x)
        wait_until(lambda: check(other.dense("fc", x), x) or on_gpu(neighbour), what="the next request")


def test_a_call_takes_smaller_chunks_where_its_block_is_refused(client, neighbour, downloads):
    with Client(neighbour.address) as other:
        held = other.empty(250 * MIB // 4)
        check(client.dense("fc", x := rows(LARGE, IN)), x)
        assert (on_gpu(neighbour), held.nbytes) == (4 * MIB, 250 * MIB)
    assert not downloads


@pytest.mark.usefixtures("small_chunks")
def test_a_call_that_loses_the_gpu_halfway_starts_again_and_counts_once(client, neighbour, monkeypatch):
    x, out = rows(LARGE, IN), torch.empty(LARGE, OUT, device=DEVICE)
    monkeypatch.setattr(regions.Regions, "give_block", lambda *_: None)  # as if another thread took each
    before = neighbour.counted("OK", layer="gated")
    with ThreadPoolExecutor(1) as pool, ExitStack() as full:
        with neighbour.switch("gate"):
            call = pool.submit(client.dense, "gated", x, out=out)
            neighbour.wait_until_held()
            assert on_gpu(neighbour) == 4 * MIB
            full.enter_context(neighbour.switch("no-gpu-memory"))
        check(call.result(), x)
    assert neighbour.counted("OK", layer="gated") == before + 1


def test_a_server_that_cannot_share_is_warned_of_once(client, neighbour, downloads, recwarn):
    with neighbour.switch("no-sharing"):
        for _ in range(2):
            check(client.dense("fc", x := rows(MEDIUM, IN)), x)
    (warning,) = (each for each in recwarn if "through host memory" in str(each.message))
    assert "CUDA_ERROR_NOT_SUPPORTED" in str(warning.message)
    assert len(downloads) == 2


@pytest.mark.skipif(REAL, reason="only the stand-in can be made to refuse")
def test_a_client_that_cannot_map_gives_the_region_back(neighbour, driver):
    refused = ctypes.c_int.in_dll(ctypes.CDLL(driver), "imports_are_refused")
    refused.value = 1
    try:
        with Client(neighbour.address) as client:
            with pytest.warns(UserWarning, match="cannot map .* CUDA_ERROR_NOT_SUPPORTED") as caught:
                check(client.dense("fc", x := rows(MEDIUM, IN)), x)
            assert caught[0].filename == __file__
            wait_until(lambda: not on_gpu(neighbour), what="the region to be freed")
    finally:
        refused.value = 0


def test_a_late_answer_reaches_neither_out_nor_the_next_call(client, neighbour):
    x, other, out = rows(MEDIUM, IN), rows(MEDIUM, IN, seed=1), torch.zeros(MEDIUM, OUT, device=DEVICE)
    client.dense("gated", x)
    with neighbour.switch("gate"), fails("DEADLINE_EXCEEDED"):
        client.dense("gated", x, out=out, timeout=0.5)
    check(client.dense("gated", other), other)
    assert not out.any()


@pytest.mark.usefixtures("hasty_clients")
def test_a_silent_server_is_given_up_while_a_block_is_awaited(neighbour):
    with Client(neighbour.address, timeout=120) as client:
        client.dense("fc", rows(SMALL, IN))
        with stopped(*neighbour.family()), fails("UNAVAILABLE"):
            client.dense("fc", rows(MEDIUM, IN))


def test_a_client_killed_in_mid_call_leaks_nothing_and_harms_nobody(neighbour, driver):
    program = f"""
import torch, fuseline
from tests.client import stand_in_gpu
if not stand_in_gpu.REAL:
    stand_in_gpu.pretend(setattr, {str(driver)!r})
fuseline.Client({neighbour.address!r}).dense("gated", torch.ones({LARGE}, {IN}, device=stand_in_gpu.DEVICE))
"""
    command = [sys.executable, "-c", program]
    with neighbour.switch("gate"), subprocess.Popen(command, cwd=ROOT, env=server_environment()) as process:
        try:
            neighbour.wait_until_held()
            assert on_gpu(neighbour) == 16 * MIB
        finally:
            process.kill()
    wait_until_freed(neighbour)
    with Client(neighbour.address) as client:
        check(client.dense("gated", x := rows(LARGE, IN)), x)


def test_a_client_outlives_its_server_and_shares_the_next_ones_memory(tmp_path_factory, driver, downloads):
    x = rows(MEDIUM, IN)
    with start(tmp_path_factory.mktemp("first"), driver) as first, Client(first.address) as client:
        kept = client.dense("gated", x)
        with first.switch("gate"), ThreadPoolExecutor(1) as pool:
            call = pool.submit(client.dense, "gated", x)
            first.wait_until_held()
            first.kill()
            with fails("UNAVAILABLE"):
                call.result()
        del call
        with start(tmp_path_factory.mktemp("second"), driver, "--port", first.port) as second:
            wait_until(lambda: client.transport == "shm")
            downloads.clear()
            check(client.dense("gated", x), x)
            assert on_gpu(second)
            assert not downloads
    check(kept, x)


def test_calls_leave_each_other_room_in_a_short_queue(tmp_path, driver, downloads):
    x = rows(LARGE, IN)
    with start(tmp_path, driver, "--max-queue-bytes", "8MiB") as server, Client(server.address) as client:
        client.dense("gated", x[:MEDIUM])
        with ThreadPoolExecutor(3) as pool, server.switch("gate"):
            calls = [pool.submit(client.dense, "gated", x) for _ in range(3)]
            server.wait_for_queue(3)
        for call in calls:
            check(call.result(), x)
    assert not downloads


def test_a_region_on_the_gpu_starts_as_zeros_and_keeps_to_the_limits(neighbour):
    sizes = {1: 2 * MIB, 2: MIB, 3: 512 * MIB}
    with SocketPeer(neighbour) as peer:
        gpu = _cuda.Gpu(0)
        assert peer.greeting.gpu_uuid == gpu.uuid
        answers = {}
        for number in sorted(sizes, reverse=True):
            peer.send(allocate=[pb.Allocation(id=number, size=sizes[number], on_gpu=True)])
            answers |= peer.answers(1)
        assert [answers[number][0] for number in sizes] == ["OK", "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"]
        memory = gpu.open(peer.descriptors[0], sizes[1])
        assert not torch.as_tensor(memory, device=DEVICE).any()
        memory.unmap()


@pytest.mark.parametrize("count", [SMALL, MEDIUM, 70_001])
def test_spans_may_lie_anywhere_in_a_region_and_nothing_beside_them_changes(neighbour, count):
    with SocketPeer(neighbour) as peer:
        peer.send(allocate=[pb.Allocation(id=1, size=64 * MIB, on_gpu=True)])
        assert peer.answers(1)[1][0] == "OK"
        memory = _cuda.Gpu(0).open(peer.descriptors[0], 64 * MIB)
        words = torch.as_tensor(memory, device=DEVICE).view(torch.float32)
        for source, target in ((0, 4 * MIB), (1, 4 * MIB), (1, 4 * MIB + 3), (8 * MIB + 2, 1)):
            x = rows(count, IN, seed=source + target)
            words.fill_(-1)[source : source + count * IN] = x.flatten()
            wanted = words.cpu().numpy().copy()
            wanted[target : target + count * OUT] = fc(x.cpu().numpy()).ravel()
            spans = {
                "input": pb.Span(region=1, offset=4 * source, size=4 * count * IN),
                "output": pb.Span(region=1, offset=4 * target, size=4 * count * OUT),
            }
            assert peer.ask(dense(2, count, **spans))[0] == "OK"
            assert np.array_equal(words.cpu().numpy(), wanted)
        memory.unmap()


@pytest.mark.skipif(REAL, reason="the shared server has the GPU")
def test_a_server_on_the_cpu_names_no_gpu_and_grants_none(server, layer, downloads):
    with SocketPeer(server) as peer:
        assert not peer.greeting.gpu_uuid
        peer.send(allocate=[pb.Allocation(id=1, size=2 * MIB, on_gpu=True)])
        assert peer.answers(1)[1][0] == "UNIMPLEMENTED"
    with Client(server.address) as client:
        check(client.dense(layer, x := rows(MEDIUM, IN)), x)
    assert downloads == [x.shape]


@pytest.mark.gpu
def test_a_call_is_ordered_with_the_callers_stream(neighbour, downloads):
    blocking, waiting = Client(neighbour.address), AsyncClient(neighbour.address)
    for call in (lambda x: blocking.dense("fc", x), lambda x: asyncio.run(waiting.dense("fc", x))):
        wanted, x = rows(LARGE, IN), torch.zeros(LARGE, IN, device=DEVICE)
        torch.cuda.synchronize()
        with torch.cuda.stream(side := torch.cuda.Stream()):
            call(x).clone()  # connecting and allocating might wait for the stream by chance
            torch.cuda._sleep(2 * 10**9)  # about a second, in which the rows are still zeros
            x.copy_(wanted)
            assert not side.query()
            y = call(x).clone()
            x.zero_()
        side.synchronize()
        check(y, wanted)
    blocking.close()
    asyncio.run(waiting.close())
    assert not downloads


@pytest.mark.gpu
def test_the_gpu_gets_a_regions_memory_back(neighbour):
    x = rows(400_000, IN)
    with Client(neighbour.address) as client:
        out = client.dense("fc", x)
    wait_until_freed(neighbour)
    free, descriptors = torch.cuda.mem_get_info()[0], psutil.Process().num_fds()
    for _ in range(40):
        with Client(neighbour.address) as client:
            client.dense("fc", x, out=out)
            assert on_gpu(neighbour) == 256 * MIB
        wait_until_freed(neighbour)
    # A leak would be 10 GiB. The margin is for other tests on the same GPU.
    assert torch.cuda.mem_get_info()[0] > free - (5 << 30)
    assert psutil.Process().num_fds() < descriptors + 20

"""Runs the real server with faults that a model's name switches on. FAULTS is a folder for signals.

They are injected where every batch passes: in what `Model.bind` returns, and in the `Device`.

| name begins with | what happens to its batches |
|---|---|
| `gated` | wait while the file `gate` exists, having made the file `waiting` |
| `fussy` | as `gated`, and then likewise at `last-gate` if a row holds an infinity |
| `tight` | run out of memory above 2 rows |
| `huge` | always run out of memory |
| `broken` | raise an error that the device survives |
| `picky` | raise that error if a row holds a NaN |
| `sticky` | wait at the gate, then lose the device: on a GPU, to a real failed assertion |
| `fatal` | wait at the gate, then kill the runner's thread |

In a group, a name that ends in `.rank1` has its fault on that rank alone. Each rank but 0 has its own
switches, in a subfolder such as `rank1`.

Preparing any layer waits while the file `slow-load` exists, and runs out of memory while `no-memory` does.
Preparing a block runs out of memory while `no-block-memory` exists.
While `small-gpu` exists, preparing a layer leaves torch 128 MiB of the GPU, for good: its allocator then
really runs out, and other processes do not. `modest-gpu` leaves 1 GiB.
An upload that has been written to the state folder waits before its commit while `slow-store` exists.
A table's change waits while `slow-write` exists, and while `no-memory` does, runs out of memory above 2 rows.
Tidying a table that has rows waits while `slow-tidy` exists, and the end of a swap while `slow-switch` does.
Each step that changes a table's files takes one from the number in `fuse`, and the engine is killed at zero.
Only the steps of a compaction count in `compaction-fuse`. If `small-files` exists at the start, a few hundred
bytes count as large.
The device is lost as soon as the file `lost` exists.
If `impatient` exists at the start, a batch counts as stuck, and a gateway as hung, after 3 s. Whatever --host
says, gRPC listens on loopback alone. If `hasty-gateways` exists at the start, they run faulty_gateway.py.
If a `libcuda.so.1` is there at the start, the CPU passes for a GPU whose memory that library shares. Sharing
a GPU's memory runs out while `no-gpu-memory` exists, and is not supported while `no-sharing` does.
"""

import asyncio
import os
import runpy
import signal
import threading
import time
from dataclasses import replace
from functools import partialmethod
from pathlib import Path
from types import SimpleNamespace

import torch

from fuseline import _cuda
from fuseline_kernels.tables.table import Table
from fuseline_server.__main__ import main
from fuseline_server.access import Access
from fuseline_server.catalog import StateFolder
from fuseline_server.engine import process, regions, runner, supervisor, table_writer, tables
from fuseline_server.engine.cpu import CpuDevice
from fuseline_server.engine.cuda import CudaDevice
from fuseline_server.engine.loader import Loader
from fuseline_server.models.block import Block
from fuseline_server.models.layer import Layer
from fuseline_server.tables import compaction, records, store

RANK = os.environ.get("RANK", "0")
FOLDER = Path(os.environ["FAULTS"], "" if RANK == "0" else f"rank{RANK}")
FOLDER.mkdir(exist_ok=True)


def wait_at(gate):
    if (FOLDER / gate).exists():
        (FOLDER / "waiting").touch()
    while (FOLDER / gate).exists():
        time.sleep(0.005)


def bind(layer, operation, x, *rest, real):
    kind, launch = layer.info.name.partition(".")[0], real(layer, operation, x, *rest)
    if layer.info.name.partition(".rank")[2] not in ("", RANK):
        return launch

    def faulty():
        if kind in ("gated", "fussy", "sticky", "fatal"):
            wait_at("gate")
        if kind == "fussy" and x.isinf().any():
            wait_at("last-gate")
        if kind == "huge" or (kind == "tight" and len(x) > 2):
            raise torch.OutOfMemoryError("CUDA out of memory")
        if kind == "sticky" and x.is_cuda:
            torch._assert_async(torch.zeros(1, device="cuda"))
        elif kind == "sticky":
            (FOLDER / "lost").touch()
        if kind == "broken" or (kind == "picky" and x.isnan().any()) or (FOLDER / "lost").exists():
            raise RuntimeError(f"CUDA error in {__file__}")
        if kind == "fatal":
            raise SystemExit
        launch()

    return faulty


def prepare(loader, spec, may_borrow, real=Loader._prepare):
    for switch, mebibytes in (("small-gpu", 128), ("modest-gpu", 1024)):
        if (FOLDER / switch).exists():
            torch.cuda.set_per_process_memory_fraction((mebibytes << 20) / torch.cuda.mem_get_info()[1])
    layer = real(loader, spec, may_borrow)
    wait_at("slow-load")
    if (FOLDER / "no-memory").exists():
        raise torch.OutOfMemoryError("CUDA out of memory")
    return layer


def prepare_block(loader, *arguments, real=Loader._prepare_block):
    if (FOLDER / "no-block-memory").exists():
        raise torch.OutOfMemoryError("CUDA out of memory")
    return real(loader, *arguments)


def stage(folder, spec, real=StateFolder.stage):
    staged = real(folder, spec)
    wait_at("slow-store")
    return staged


def change(table, rows, *deleted, real=Table.change):
    wait_at("slow-write")
    if (FOLDER / "no-memory").exists() and rows and len(rows.ids) > 2:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return real(table, rows, *deleted)


def tidy(compactor, dead_rows, live_bytes, real=compaction.Compactor.tidy):
    if live_bytes:
        wait_at("slow-tidy")
    return real(compactor, dead_rows, live_bytes)


async def broadcast(owner, name, *arguments, real=supervisor.Supervisor.broadcast):
    await real(owner, name, *arguments)
    if name == "switch":
        await asyncio.to_thread(wait_at, "slow-switch")


def burn():
    fuse = FOLDER / ("compaction-fuse" if "compactor" in threading.current_thread().name else "fuse")
    if fuse.exists():
        if (left := int(fuse.read_text() or 0)) <= 0:
            os.kill(os.getpid(), signal.SIGKILL)
        fuse.write_text(str(left - 1))


def fused(real):
    def step(*arguments):
        burn()
        result = real(*arguments)
        burn()
        return result

    return step


def losable(real):
    def synchronize(device):
        if (FOLDER / "lost").exists():
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        real(device)

    return synchronize


def sharing(real):
    def share(device, size):
        if (FOLDER / "no-gpu-memory").exists():
            raise MemoryError("cuMemCreate failed with CUDA_ERROR_OUT_OF_MEMORY")
        if (FOLDER / "no-sharing").exists():
            raise RuntimeError("cuMemCreate failed with CUDA_ERROR_NOT_SUPPORTED")
        return real(device, size)

    return share


def serve(settings, *ranks, real=process.serve):
    process.Access = lambda _: Access(settings)
    return real(replace(settings, host="127.0.0.1"), *ranks)


def spawn(*command, real=asyncio.create_subprocess_exec, **options):
    at = command.index("-m")
    return real(*command[:at], Path(__file__).with_name("faulty_gateway.py"), *command[at + 2 :], **options)


if (FOLDER / "hasty-gateways").exists():
    asyncio.create_subprocess_exec = spawn
if (FOLDER / _cuda.LIBRARY).exists():
    as_tensor = runpy.run_path(Path(__file__).parents[1] / "client/stand_in_gpu.py")["as_tensor"]
    _cuda.LIBRARY, regions.torch = str(FOLDER / _cuda.LIBRARY), SimpleNamespace(as_tensor=as_tensor)
    CpuDevice.uuid, CpuDevice.share = (gpu := _cuda.Gpu(0)).uuid, lambda _, size: gpu.create(size)
if (FOLDER / "impatient").exists():
    runner.STUCK_SECONDS = supervisor.HUNG_SECONDS = 3
if (FOLDER / "small-files").exists():
    store.FILE_BYTES, store.LARGE_BYTES, table_writer._GROUP_BYTES = 128, 512, 1024
    compaction.SLACK_BYTES, compaction.SLACK_RECORDS, compaction.MERGED_BYTES = 0, 4, 2048
    tables.TIDY_SECONDS = 0.01
Table.change, compaction.Compactor.tidy, supervisor.Supervisor.broadcast = change, tidy, broadcast
for owner, name in ((store.TableStore, "_commit"), (store.TableStore, "replace"), (records, "write_file")):
    setattr(owner, name, fused(getattr(owner, name)))
process.serve = serve
for model in (Layer, Block):
    model.bind = partialmethod(bind, real=model.bind)
Loader._prepare, Loader._prepare_block = prepare, prepare_block
StateFolder.stage = stage
for device in (CpuDevice, CudaDevice):
    device.synchronize = losable(device.synchronize)
    device.share = sharing(device.share)
main()

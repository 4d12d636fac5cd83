"""Runs the real server with faults that a layer's name switches on. FAULTS is a folder for signals.

| name begins with | what happens to its batches |
|---|---|
| `gated` | wait while the file `gate` exists, having made the file `waiting` |
| `tight` | run out of memory above 2 rows |
| `huge` | always run out of memory |
| `broken` | raise an error that the device survives |
| `sticky` | wait at the gate, then lose the device: on a GPU, to a real failed assertion |
| `fatal` | wait at the gate, then kill the runner's thread |

Preparing any layer waits while the file `slow-load` exists, and runs out of memory while `no-memory` does.
While `small-gpu` exists, preparing a layer leaves torch 128 MiB of the GPU, for good: its allocator then
really runs out, and other processes do not. `modest-gpu` leaves 1 GiB.
The device is lost as soon as the file `lost` exists.
If `impatient` exists at the start, a batch counts as stuck after 3 s. Whatever --host says, gRPC listens on
loopback alone.
"""

import os
import time
from dataclasses import replace
from pathlib import Path

import torch

from fuseline_server.__main__ import main
from fuseline_server.engine import engine
from fuseline_server.engine.cuda import CudaDevice
from fuseline_server.engine.device import CpuDevice
from fuseline_server.engine.express import Express
from fuseline_server.engine.loader import Loader
from fuseline_server.engine.plans import Plan
from fuseline_server.transports.server import Server

FOLDER = Path(os.environ["FAULTS"])


def wait_at(gate):
    if (FOLDER / gate).exists():
        (FOLDER / "waiting").touch()
    while (FOLDER / gate).exists():
        time.sleep(0.005)


def run(plan, source, target, rows, workspace=None, real=Plan.run):
    kind = plan.name.partition(".")[0]
    if kind in ("gated", "sticky", "fatal"):
        wait_at("gate")
    if kind == "huge" or (kind == "tight" and rows > 2):
        raise torch.OutOfMemoryError("CUDA out of memory")
    if kind == "sticky" and plan.layers[0].module.device.type == "cuda":
        torch._assert_async(torch.zeros(1, device="cuda"))
    elif kind == "sticky":
        (FOLDER / "lost").touch()
    if kind == "broken" or (FOLDER / "lost").exists():
        raise RuntimeError(f"CUDA error in {__file__}")
    if kind == "fatal":
        raise SystemExit
    return real(plan, source, target, rows, workspace)


def takes(express, job, real=Express.takes):
    """At the gate a call must hold up the runner, and everything else, but not the event loop."""
    return not (FOLDER / "gate").exists() and real(express, job)


def prepare(loader, spec, may_borrow, real=Loader._prepare):
    for switch, mebibytes in (("small-gpu", 128), ("modest-gpu", 1024)):
        if (FOLDER / switch).exists():
            torch.cuda.set_per_process_memory_fraction((mebibytes << 20) / torch.cuda.mem_get_info()[1])
    layer = real(loader, spec, may_borrow)
    wait_at("slow-load")
    if (FOLDER / "no-memory").exists():
        raise torch.OutOfMemoryError("CUDA out of memory")
    return layer


def losable(real):
    def synchronize(device):
        if (FOLDER / "lost").exists():
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        real(device)

    return synchronize


def listen(server, settings, real=Server._listen):
    return real(server, replace(settings, host="127.0.0.1"))


if (FOLDER / "impatient").exists():
    engine._STUCK_SECONDS = 3
Server._listen = listen
Express.takes = takes
Plan.run = run
Loader._prepare = prepare
for device in (CpuDevice, CudaDevice):
    device.synchronize = losable(device.synchronize)
main()

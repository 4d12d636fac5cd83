"""Starts the servers of one workload, and measures runs against them."""

import contextlib
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.comparison import allocator, callers, echo, layers, triton_server
from benchmarks.comparison.watch import watch
from benchmarks.comparison.workloads import Run, Workload
from fuseline import Client
from tests.harness import Server


class Stage(contextlib.ExitStack):
    """Every server and caller of a workload gets the same malloc settings."""

    def __init__(self, workload: Workload, runs: list[Run], device: str, tuned: bool) -> None:
        super().__init__()
        self._workload, self._runs, self._device = workload, runs, device
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._tuned = tuned and workload.large
        self._environment = allocator.ENVIRONMENT if self._tuned else {}
        self._addresses, self._servers, self._failures = {}, {}, {}

    def start(self, deadline: float) -> None:
        """In turn, since loading takes more GPU memory than serving. A failed side fails only its runs."""
        ways = {"triton": self._start_triton, "echo": self._start_echo, "fuseline": self._start_fuseline}
        for side, start in ways.items():
            try:
                if setups := {run.setup for run in self._runs if run.side == side}:
                    self._addresses[side] = start(setups, deadline)
            except Exception as error:
                self._failures[side] = error

    def measure(self, run: Run, seconds: float, deadline: float, profile: Path | None) -> dict[str, Any]:
        if run.side in self._failures:
            raise RuntimeError(f"the server did not start: {self._failures[run.side]}")
        address, watcher = self._addresses[run.side], lambda _: contextlib.nullcontext({})
        if run.side == "fuseline":
            server = self._servers[run.setup]
            address, watcher = server.address, partial(watch, server, run, profile)
        options = {"tuned": self._tuned, "seconds": seconds, "deadline": deadline, "watch": watcher}
        return callers.measure(run, self._workload, address, self._folder, **options)

    def _start_fuseline(self, setups: set[str], deadline: float) -> None:
        """One server for each set of flags."""

        def start(flags: str) -> None:
            server = Server(*flags.split(), "--device", self._device, env=self._environment)
            self._servers[flags] = self.enter_context(server)

        with ThreadPoolExecutor(len(setups)) as pool:
            starting = pool.map(start, setups)
            parameters = list(layers.parameters(self._workload, self._device))
            layers.save_samples(self._workload, *parameters, self._folder)
            list(starting)
        for server in self._servers.values():
            with Client(server.address, deadline - time.monotonic()) as client:
                client.put_layer(self._workload.name, *parameters, self._workload.epilogue or "y")
        parameters.clear()
        torch.cuda.empty_cache()

    def _start_triton(self, setups: set[str], deadline: float) -> str:
        serving = triton_server.serve(self._workload, setups, self._device, self._folder, self._environment)
        address, wait = self.enter_context(serving)
        wait(deadline - time.monotonic())
        return address

    def _start_echo(self, _: set[str], deadline: float) -> str:
        share = self._workload.out_features / self._workload.in_features
        _, pipe = self.enter_context(callers.child(self._tuned, echo.serve, share))
        return f"127.0.0.1:{callers.receive(pipe, deadline)}"

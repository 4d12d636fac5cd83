"""Starts the servers of one workload, and measures runs against them."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from benchmarks.comparison import allocator, callers, echo, layers, triton_server
from benchmarks.comparison.watch import watch
from fuseline import Client
from tests.harness import Server


class Stage(contextlib.ExitStack):
    """Every server and caller of a workload gets the same malloc settings."""

    def __init__(self, workload, runs, device, folder, tuned):
        super().__init__()
        self._workload, self._device, self._folder = workload, device, folder
        self._runs = [run for run in runs if run.workload == workload.name]
        self._tuned = tuned and workload.large
        self._environment = allocator.ENVIRONMENT if self._tuned else {}
        self._addresses, self._servers, self._failures = {}, {}, {}
        folder.mkdir()

    def starts(self, deadline):
        """Functions that each start one side, and may run at once. A side that fails fails only its runs."""
        ways = {"fuseline": self._start_fuseline, "triton": self._start_triton, "echo": self._start_echo}

        def start(side):
            try:
                self._addresses[side] = ways[side](
                    {run.setup for run in self._runs if run.side == side}, deadline
                )
            except Exception as error:
                self._failures[side] = error
            return f"{self._workload.name} {side}"

        return [partial(start, side) for side in {run.side for run in self._runs}]

    def measure(self, run, seconds, deadline, profile):
        if run.side in self._failures:
            raise RuntimeError(f"the server did not start: {self._failures[run.side]}")
        address, watcher = self._addresses[run.side], lambda _: contextlib.nullcontext({})
        if run.side == "fuseline":
            server = self._servers[run.setup]
            address, watcher = server.address, partial(watch, server, run, profile)
        options = {"tuned": self._tuned, "seconds": seconds, "deadline": deadline, "watch": watcher}
        return callers.measure(run, self._workload, address, self._folder, **options)

    def _start_fuseline(self, setups, deadline):
        """One server for each set of flags."""

        def start(flags):
            server = Server(*flags.split(), "--device", self._device, env=self._environment)
            self._servers[flags] = self.enter_context(server)

        def upload(server):
            with Client(server.address, deadline - time.monotonic()) as client:
                client.put_layer(self._workload.name, *parameters, self._workload.epilogue or "y")

        with ThreadPoolExecutor(len(setups)) as pool:
            starting = pool.map(start, setups)
            parameters = list(layers.parameters(self._workload, self._device))
            layers.save_samples(self._workload, *parameters, self._folder)
            list(starting)
            list(pool.map(upload, self._servers.values()))
        parameters.clear()
        torch.cuda.empty_cache()

    def _start_triton(self, setups, deadline):
        serving = triton_server.serve(self._workload, setups, self._device, self._folder, self._environment)
        address, wait = self.enter_context(serving)
        wait(deadline - time.monotonic())
        return address

    def _start_echo(self, _, deadline):
        share = self._workload.out_features / self._workload.in_features
        _, pipe = self.enter_context(callers.child(self._tuned, echo.serve, share))
        return f"127.0.0.1:{callers.receive(pipe, deadline)}"

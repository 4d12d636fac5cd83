"""Starts the servers of one workload, and measures runs against them."""

import contextlib
import time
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
        self._addresses, self._failures = {}, {}
        folder.mkdir()

    def starts(self, deadline):
        """Functions that each start one side, and may run at once. A side that fails fails only its runs."""
        ways = {"fuseline": self._start_fuseline, "triton": self._start_triton, "echo": self._start_echo}

        def start(side):
            try:
                self._addresses[side] = ways[side](deadline)
            except Exception as error:
                self._failures[side] = error
            return f"{self._workload.name} {side}"

        return [partial(start, side) for side in {run.side for run in self._runs}]

    def measure(self, run, seconds, deadline, profile):
        if run.side in self._failures:
            raise RuntimeError(f"the server did not start: {self._failures[run.side]}")
        ours = run.side == "fuseline"
        return callers.measure(
            run,
            self._workload,
            self._addresses[run.side],
            self._folder,
            tuned=self._tuned,
            seconds=seconds,
            deadline=deadline,
            watch=partial(watch, self._server, run, profile)
            if ours
            else lambda _: contextlib.nullcontext({}),
        )

    def _start_fuseline(self, deadline):
        workload, files = self._workload, []
        weight, bias = layers.parameters(workload, self._device)
        layers.save_samples(workload, weight, bias, self._folder)
        if workload.epilogue is None:  # 8 GiB load sooner from a file than they upload
            files.append(self._folder / f"{workload.name}.npy")
            layers.save_weight(weight, files[0])
            weight = None
            torch.cuda.empty_cache()
        self._server = self.enter_context(Server(*files, "--device", self._device, env=self._environment))
        if not files:
            with Client(self._server.address, deadline - time.monotonic()) as client:
                client.put_layer(workload.name, weight, bias, workload.epilogue)
        return self._server.address

    def _start_triton(self, deadline):
        setups = {run.setup for run in self._runs if run.side == "triton"}
        serving = triton_server.serve(self._workload, setups, self._device, self._folder, self._environment)
        address, wait = self.enter_context(serving)
        wait(deadline - time.monotonic())
        return address

    def _start_echo(self, deadline):
        share = self._workload.out_features / self._workload.in_features
        _, pipe = self.enter_context(callers.child(self._tuned, echo.serve, share))
        return f"127.0.0.1:{callers.receive(pipe, deadline)}"

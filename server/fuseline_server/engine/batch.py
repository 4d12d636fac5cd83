"""One batch's way through the device: gather and upload, compute, download and share out."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from fuseline_server.engine.buffers import Buffers, DeviceBuffer, HostBuffer
from fuseline_server.engine.device import Device, Event
from fuseline_server.engine.jobs import Job
from fuseline_server.engine.plans import Plan
from fuseline_server.engine.requests import Operation
from fuseline_server.engine.staging import Run, extend_runs, staging

Piece: TypeAlias = tuple[Job, int, int]
"""A job, the first of its rows in this batch, and how many."""


class Timing(NamedTuple):
    layer: str
    rows: int
    compute_seconds: float
    transfer_seconds: float


class Batch:
    """Pieces lie one after another in the device buffers, in the order that they were added."""

    def __init__(self, plan: Plan, capacity: int, device: Device, buffers: Buffers) -> None:
        self.plan = plan
        self.capacity = capacity
        self.rows = 0
        self.pieces: list[Piece] = []
        self.host_outputs: list[HostBuffer] = []
        """Results are views of these, so they go back to the pool only after the callbacks."""
        self._device = device
        self._buffers = buffers
        self._host_inputs: list[HostBuffer] = []
        self._input: DeviceBuffer | None = None
        self._output: DeviceBuffer | None = None
        self._results: Sequence[torch.Tensor] = ()
        self._first_staged_row = 0
        self._uploads: list[tuple[Event, Event]] = []

    def add(self, pieces: list[Piece]) -> None:
        """Start to upload these rows. More may follow, until `launch`."""
        row_bytes = self.plan.input_row_bytes
        offset = self.rows * row_bytes
        self.pieces += pieces
        self.rows += sum([count for _, _, count in pieces])
        if self._input is None:
            self._input = self._buffers.device.take(self.capacity * row_bytes)

        pinned: list[tuple[int, int, int]] = []
        runs: list[Run] = []
        for job, first, count in pieces:
            start, size = first * row_bytes, count * row_bytes
            if job.input_pinned:
                pinned.append((offset, job.input.ctypes.data + start, size))
            else:
                extend_runs(runs, offset, job.input[start : start + size])
            offset += size
        if pinned:
            self._upload(self._input, pinned)
        hosts = [self._take_host(run.size) for run in runs]
        with staging(runs, hosts) as staged:
            for run, host in staged:
                self._upload(self._input, [(run.offset, host.address, run.size)])

    def launch(self) -> None:
        """Queue the kernels and the download behind the uploads."""
        if self._input is None:
            raise RuntimeError("an empty batch cannot be launched")
        plan, compute, download = self.plan, self._device.compute, self._device.download
        if plan.operation is not Operation.TOP_K:
            self._output = self._buffers.device.take(self.rows * plan.output_row_bytes)
        compute.follow(self._uploads[-1][1])
        self._started = compute.mark()
        self._results = plan.run(self._input, self._output, self.rows)
        self._computed = compute.mark()
        download.follow(self._computed)
        self._download([result.data_ptr() for result in self._results])
        self.done = download.mark()

    def finish(self) -> Timing:
        """Once `done` is reached, give each job its rows of the output."""
        plan = self.plan
        compute_seconds = self._computed.seconds_since(self._started)
        transfer_seconds = self.done.seconds_since(self._computed)
        for start, end in self._uploads:
            transfer_seconds += end.seconds_since(start)
        plan.seconds = compute_seconds + transfer_seconds

        staged = list(zip(plan.output_dtypes, self.host_outputs, plan.output_row_sizes, strict=False))
        row = -self._first_staged_row
        for job, first, count in self.pieces:
            job.compute_seconds += compute_seconds
            if job.out is None:
                if count == job.rows:
                    job.outputs = tuple(
                        [np.ndarray(job.shape, dtype, host.array, row * size) for dtype, host, size in staged]
                    )
                else:
                    job.outputs = job.outputs or tuple(np.empty(job.shape, dtype) for dtype, _, _ in staged)
                    for output, (_, host, size) in zip(job.outputs, staged, strict=True):
                        target = output.reshape(-1).view(np.uint8)[first * size : (first + count) * size]
                        target[:] = host.array[row * size : (row + count) * size]
            row += count
        self._give_back()
        return Timing(plan.name, self.rows, compute_seconds, transfer_seconds)

    def discard(self) -> None:
        """Give back every buffer of a batch that failed. The device must be idle."""
        self._give_back()
        while self.host_outputs:
            self._buffers.host.give(self.host_outputs.pop())

    def _take_host(self, size: int) -> HostBuffer:
        self._host_inputs.append(self._buffers.host.take(size))
        return self._host_inputs[-1]

    def _upload(self, target: DeviceBuffer, copies: list[tuple[int, int, int]]) -> None:
        stream = self._device.upload
        start = stream.mark()
        for offset, source, size in copies:
            stream.copy(target.address + offset, source, size)
        self._uploads.append((start, stream.mark()))

    def _download(self, addresses: list[int]) -> None:
        stream, sizes = self._device.download, self.plan.output_row_sizes
        row, first_staged, end_staged = 0, -1, 0
        for job, first, count in self.pieces:
            if job.out is not None:
                for out, address, size in zip(job.out, addresses, sizes, strict=True):
                    stream.copy(out.ctypes.data + first * size, address + row * size, count * size)
            else:
                end_staged = row + count
                if first_staged < 0:
                    first_staged = row
            row += count
        if first_staged >= 0:
            self._first_staged_row = first_staged
            for address, size in zip(addresses, sizes, strict=True):
                span = (end_staged - first_staged) * size
                self.host_outputs.append(self._buffers.host.take(span))
                stream.copy(self.host_outputs[-1].address, address + first_staged * size, span)

    def _give_back(self) -> None:
        while self._host_inputs:
            self._buffers.host.give(self._host_inputs.pop())
        for buffer in (self._input, self._output):
            if buffer is not None:
                self._buffers.device.give(buffer)
        self._input = self._output = None
        self._results = ()

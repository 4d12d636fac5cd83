"""Copies callers' rows into pinned memory. One core copies far more slowly than PCIe carries."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

from fuseline_server.engine.buffers import HostBuffer
from fuseline_server.engine.requests import Array

# NumPy gives up the GIL for a copy and a memoryview does not. Below this, the copy is the cheaper part.
_LONG_COPY_BYTES = 256 << 10
# Rows go up in runs of about this size, so that one run's upload hides behind the next one's copy.
_RUN_BYTES = 4 << 20

_COPIERS = ThreadPoolExecutor(3, "staging")


@dataclass(slots=True)
class Run:
    """Bytes that follow one another on the device, from `offset`."""

    offset: int
    size: int
    sources: list[Array]


def extend_runs(runs: list[Run], offset: int, source: Array) -> None:
    if not runs or runs[-1].size >= _RUN_BYTES or runs[-1].offset + runs[-1].size != offset:
        runs.append(Run(offset, 0, []))
    runs[-1].sources.append(source)
    runs[-1].size += source.size


@contextmanager
def staging(runs: Sequence[Run], hosts: Sequence[HostBuffer]) -> Iterator[Iterator[tuple[Run, HostBuffer]]]:
    """Gives each run with its buffer once that is filled. The first is copied by the calling thread."""
    others = [_COPIERS.submit(_fill, run, host) for run, host in zip(runs[1:], hosts[1:], strict=True)]
    try:
        yield chain(map(_fill, runs[:1], hosts), (copy.result() for copy in others))
    finally:
        wait(others)  # after a failure the buffers go back to the pool


def _fill(run: Run, host: HostBuffer) -> tuple[Run, HostBuffer]:
    stop = 0
    for source in run.sources:
        start, stop = stop, stop + source.size
        if source.size < _LONG_COPY_BYTES:
            host.view[start:stop] = source.data
        else:
            host.array[start:stop] = source
    return run, host

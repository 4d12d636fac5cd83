"""Regions of shared memory: made, sealed and pinned by the server, under one quota for all clients."""

import asyncio
import fcntl
import logging
import mmap
import os
import resource
from collections.abc import Coroutine
from typing import Any

import numpy as np

from fuseline_server.engine.requests import Array
from fuseline_server.errors import InvalidRequest, LimitExceeded, Overloaded
from fuseline_server.transports.backend import Backend

logger = logging.getLogger(__name__)

MAX_REGIONS_PER_CLIENT = 256

# A client that could shrink the file would turn the server's next read of it into SIGBUS.
_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL


class Region:
    """Freed when its client and every call that uses it have let go."""

    def __init__(self, quota: "RegionQuota", memory: Array) -> None:
        self.memory = memory
        self.size = memory.size
        self._quota = quota
        self._holders = 1

    def hold(self) -> None:
        self._holders += 1

    def let_go(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._quota.free(self)


class RegionQuota:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._max_bytes = backend.settings.max_shared_memory_bytes
        # Each mapping keeps a file descriptor open, and gRPC needs the other half.
        self._max_count = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2, 16384)
        self._bytes = self._count = 0
        # Changes take turns, so a client that gives regions back and then asks for one finds the room.
        self._turn = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, change: Coroutine[Any, Any, None]) -> None:
        """Run a change to its end, even if its client leaves."""
        task = asyncio.create_task(change)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def create(self, size: int) -> tuple[Region, int]:
        """A new region, and a file descriptor for it that the caller must close."""
        async with self._turn:
            self._check(size)
            try:
                memory, descriptor = _map_new_file(size)
            except OSError as error:
                logger.warning("shared memory could not be made", extra={"cause": str(error)})
                raise Overloaded(f"the server cannot map another {size} bytes of shared memory") from None
            try:
                await self._backend.engine.pin(memory)
            except BaseException:
                os.close(descriptor)
                raise
            self._charge(size, 1)
            return Region(self, memory), descriptor

    def free(self, region: Region) -> None:
        self.spawn(self._free(region))

    async def settle(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)
            await asyncio.sleep(0)

    async def _free(self, region: Region) -> None:
        async with self._turn:
            await self._backend.engine.unpin(region.memory)
            # Dropping the last reference unmaps it, which takes too long for the event loop.
            await asyncio.to_thread(delattr, region, "memory")
            self._charge(region.size, -1)

    def _check(self, size: int) -> None:
        quota = f"{self._max_bytes} bytes (--max-shared-memory-bytes)"
        if not size:
            raise InvalidRequest("expected a region of at least one byte")
        if size > self._max_bytes:
            raise LimitExceeded(
                f"a region of {size} bytes is larger than all shared memory, which is {quota}"
            )
        if self._bytes + _whole_pages(size) > self._max_bytes:
            raise Overloaded(f"shared memory is full: clients hold {self._bytes} of its {quota}")
        if self._count >= self._max_count:
            raise Overloaded(
                f"shared memory is full: clients hold {self._count} regions, the most there can be"
            )

    def _charge(self, size: int, count: int) -> None:
        self._bytes += count * _whole_pages(size)
        self._count += count
        self._backend.metrics.shared_memory_bytes.set(self._bytes)


class RegionTable:
    """One client's regions, by the ids that it chose. No client can name another's."""

    def __init__(self, quota: RegionQuota) -> None:
        self._quota = quota
        self._regions: dict[int, Region | None] = {}
        self._closed = False

    def reserve(self, number: int) -> None:
        if number in self._regions:
            raise InvalidRequest(f"there is a region {number} already")
        if len(self._regions) >= MAX_REGIONS_PER_CLIENT:
            raise Overloaded(f"a client holds at most {MAX_REGIONS_PER_CLIENT} regions of shared memory")
        self._regions[number] = None

    async def create(self, number: int, size: int) -> int:
        """Make the region that was reserved, and return a descriptor that the caller must close."""
        try:
            region, descriptor = await self._quota.create(size)
        except BaseException:
            del self._regions[number]
            raise
        self._regions[number] = region
        if self._closed:
            self.release(number)
        return descriptor

    def find(self, number: int) -> Region:
        region = self._regions.get(number)
        if region is None:
            raise InvalidRequest(f"there is no region {number}")
        return region

    def release(self, number: int) -> None:
        region = self._regions.get(number)
        if region is not None:
            del self._regions[number]
            region.let_go()

    def close(self) -> None:
        self._closed = True
        for number in list(self._regions):
            self.release(number)


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def _map_new_file(size: int) -> tuple[Array, int]:
    descriptor = os.memfd_create("fuseline", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(descriptor, _whole_pages(size))
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, _SEALS)
        return np.frombuffer(mmap.mmap(descriptor, size), np.uint8), descriptor
    except OSError:
        os.close(descriptor)
        raise

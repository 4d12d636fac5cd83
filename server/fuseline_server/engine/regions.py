"""Regions of shared memory: the gateways' pinned pools, and the clients' own, pinned or on the GPU."""

import asyncio
import fcntl
import itertools
import logging
import mmap
import os
import resource
from contextlib import ExitStack
from dataclasses import dataclass
from io import FileIO
from typing import cast

import numpy as np
import torch

from fuseline._codec import Array
from fuseline._cuda import GPU_PAGE_BYTES, GpuMemory
from fuseline_server.engine.device import Device
from fuseline_server.errors import InvalidRequest, LimitExceeded, Overloaded, Unsupported

logger = logging.getLogger(__name__)

# A client that could shrink the file would turn the server's next read of it into SIGBUS.
_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL


@dataclass
class _Region:
    owner: object
    memory: Array | GpuMemory
    charge: int


class Regions:
    """A region belongs to one gateway, which frees it once none of its runs uses it."""

    def __init__(self, device: Device, quota: int) -> None:
        """`quota` bounds the bytes of all the clients' regions together."""
        self.addresses: dict[int, range] = {}
        self.on_gpu: dict[int, torch.Tensor] = {}
        """The bytes of those regions that kernels can use where they lie."""
        self.client_bytes = self.gpu_bytes = self._client_count = 0
        self._device, self._quota = device, quota
        # Each mapping keeps a file descriptor open, and connections need the other half.
        self._max_count = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2, 16384)
        self._regions: dict[int, _Region] = {}
        self._numbers = itertools.count(1)
        # Clients' changes take turns, so one that gives regions back and then asks for one finds the room.
        self._turn = asyncio.Lock()

    def memory(self, number: int) -> Array:
        """Of a gateway's pool."""
        return cast(Array, self._regions[number].memory)

    async def create(self, owner: object, size: int, for_client: bool, on_gpu: bool) -> tuple[int, FileIO]:
        if not for_client:
            return await self._create(owner, "pool", size, 0)
        async with self._turn:
            self._check(size)
            if on_gpu:
                return await self._create_on_gpu(owner, size)
            return await self._create(owner, "fuseline", size, _whole_pages(size))

    async def free(self, number: int) -> None:
        async with self._turn:
            if (region := self._regions.pop(number, None)) is not None:
                del self.addresses[number]
                on_gpu = self.on_gpu.pop(number, None) is not None
                try:
                    await asyncio.to_thread(self._unmap, region)
                finally:
                    self.client_bytes -= region.charge
                    self.gpu_bytes -= on_gpu * region.charge
                    self._client_count -= bool(region.charge)

    async def free_all(self, owner: object) -> None:
        for number in [number for number, region in self._regions.items() if region.owner is owner]:
            await self.free(number)

    async def _create(self, owner: object, name: str, size: int, charge: int) -> tuple[int, FileIO]:
        try:
            memory, file = await asyncio.to_thread(self._map, name, size)
        except (OSError, MemoryError) as error:
            logger.warning("shared memory could not be made", extra={"cause": str(error)})
            raise Overloaded(f"the server cannot pin another {size} bytes of memory") from None
        return self._add(_Region(owner, memory, charge), memory.ctypes.data), file

    async def _create_on_gpu(self, owner: object, size: int) -> tuple[int, FileIO]:
        if size % GPU_PAGE_BYTES:
            raise InvalidRequest(f"expected a multiple of {GPU_PAGE_BYTES} bytes on the GPU, got {size}")
        try:
            memory, file = await asyncio.to_thread(self._device.share, size)
        except MemoryError as error:
            raise Overloaded(f"the GPU cannot spare {size} bytes: {error}") from None
        except RuntimeError as error:
            raise Unsupported(f"the server cannot share a GPU's memory: {error}") from None
        self.gpu_bytes += size
        number = self._add(_Region(owner, memory, size), memory.address)
        self.on_gpu[number] = torch.as_tensor(memory, device=self._device.torch_device)
        return number, file

    def _add(self, region: _Region, address: int) -> int:
        number = next(self._numbers)
        self._regions[number], self.addresses[number] = region, range(address, address + region.memory.size)
        self.client_bytes += region.charge
        self._client_count += bool(region.charge)
        return number

    def _map(self, name: str, size: int) -> tuple[Array, FileIO]:
        with ExitStack() as on_failure:
            file = on_failure.enter_context(shared_file(name, _whole_pages(size)))
            memory = np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
            self._device.pin(memory)
            on_failure.pop_all()
        return memory, file

    def _unmap(self, region: _Region) -> None:
        if isinstance(region.memory, GpuMemory):
            region.memory.unmap()
        else:  # unmapped while still pinned, its addresses would lead the device to the old pages
            self._device.unpin(region.memory)
        del region.memory

    def _check(self, size: int) -> None:
        quota = f"{self._quota} bytes (--max-shared-memory-bytes)"
        if not size:
            raise InvalidRequest("expected a region of at least one byte")
        if size > self._quota:
            raise LimitExceeded(
                f"a region of {size} bytes is larger than all shared memory, which is {quota}"
            )
        if self.client_bytes + _whole_pages(size) > self._quota:
            raise Overloaded(f"shared memory is full: clients hold {self.client_bytes} of its {quota}")
        if self._client_count >= self._max_count:
            raise Overloaded(
                f"shared memory is full: clients hold {self._client_count} regions, the most there can be"
            )


def shared_file(name: str, size: int) -> FileIO:
    file = FileIO(os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "r+")
    file.truncate(size)
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, _SEALS)
    return file


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE

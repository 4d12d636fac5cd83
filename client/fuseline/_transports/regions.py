"""The regions of shared memory that one connection has been given."""

import mmap
import os
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from fuseline._codec import Array
from fuseline._transports.transport import Chunk
from fuseline.errors import FuselineError, ResourceExhaustedError
from fuseline.v1 import fuseline_pb2 as pb

_SMALLEST_BLOCK = 256 << 10


@dataclass(frozen=True, slots=True)
class Region:
    """The server frees a region when `memory` and every view of it have died."""

    number: int
    memory: Array


Grant: TypeAlias = Callable[[Region | FuselineError], object]


class Regions:
    def __init__(self, request: Callable[[Chunk], None], release: Callable[[int], None]) -> None:
        self.descriptors: deque[int] = deque()
        """Those that came with the message being read, in the order of its replies."""
        self._request, self._tell_server = request, release
        self._blocks: defaultdict[int, list[Region]] = defaultdict(list)
        self._lent: dict[int, range] = {}

    def lend(self, region: Region) -> Array:
        """Its bytes for the caller to keep, which `span_of` will recognise."""
        address = region.memory.ctypes.data
        self._lent[region.number] = range(address, address + region.memory.size)
        return region.memory

    def span_of(self, array: Array) -> pb.Span | None:
        """Where the server finds this array, if it lies whole and in order in lent memory."""
        if self._lent and array.flags.c_contiguous and array.flags.aligned:
            address = array.ctypes.data
            for number, addresses in self._lent.copy().items():
                if address in addresses and address + array.nbytes <= addresses.stop:
                    return pb.Span(region=number, offset=address - addresses.start, size=array.nbytes)
        return None

    def take_block(self, size: int, then: Grant) -> None:
        """A block of at least `size` bytes to stage one chunk in, now or once the server has granted it."""
        size = max(1 << (size - 1).bit_length(), _SMALLEST_BLOCK)
        try:
            block = self._blocks[size].pop()
        except IndexError:
            return self.allocate(size, then)
        then(block)

    def give_block(self, block: Region) -> None:
        self._blocks[block.memory.size].append(block)

    def trim(self) -> bool:
        """Give the idle blocks back to the server, and say whether there were any."""
        idle, self._blocks = self._blocks, defaultdict(list)
        return any(idle.copy().values())

    def allocate(self, size: int, then: Grant) -> None:
        def answered(request: Chunk) -> None:
            if request.error is None:
                then(self._map(request.number, size))
            elif isinstance(request.error, ResourceExhaustedError) and self.trim():
                self.allocate(size, then)
            else:
                then(request.error)

        self._request(Chunk(pb.Allocation(size=size), 0, answered))

    def _map(self, number: int, size: int) -> Region | FuselineError:
        try:
            descriptor = self.descriptors.popleft()
            try:
                mapping = mmap.mmap(descriptor, size, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
            finally:
                os.close(descriptor)
        except (IndexError, OSError):  # the kernel drops a descriptor that the process has no room for
            self._release(number)
            return ResourceExhaustedError("this process is out of file descriptors or memory")
        memory = np.frombuffer(mapping, np.uint8)
        weakref.finalize(memory, self._release, number).atexit = False
        return Region(number, memory)

    def _release(self, number: int) -> None:
        self._lent.pop(number, None)
        self._tell_server(number)

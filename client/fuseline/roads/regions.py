"""The regions of shared memory that one connection has been given."""

import mmap
import os
import threading
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np

from fuseline.codec import Array
from fuseline.errors import (
    DeadlineExceededError,
    FuselineError,
    ResourceExhaustedError,
    UnavailableError,
    error_for,
)
from fuseline.roads.link import Link
from fuseline.v1 import fuseline_pb2 as pb

_SMALLEST_BLOCK = 256 << 10


@dataclass(frozen=True, slots=True)
class Region:
    """The server frees a region when `memory` and every view of it have died."""

    number: int
    memory: Array


class Regions:
    def __init__(self, link: Link) -> None:
        self.descriptors: deque[int] = deque()
        """Those that came with the message being read, in the order of its replies."""
        self._link = link
        self._blocks: defaultdict[int, list[Region]] = defaultdict(list)
        self._lent: dict[int, range] = {}

    def lend(self, size: int, timeout: float | None) -> Array:
        """Bytes for the caller to keep, which `span_of` will recognise."""
        region = self._allocate(size, timeout)
        address = region.memory.ctypes.data
        self._lent[region.number] = range(address, address + size)
        return region.memory

    def span_of(self, array: Array) -> pb.Span | None:
        """Where the server finds this array, if it lies whole and in order in lent memory."""
        if self._lent and array.flags.c_contiguous and array.flags.aligned:
            address = array.ctypes.data
            for number, addresses in self._lent.copy().items():
                if address in addresses and address + array.nbytes <= addresses.stop:
                    return pb.Span(region=number, offset=address - addresses.start, size=array.nbytes)
        return None

    def take_block(self, size: int, timeout: float | None) -> Region:
        """A block of at least `size` bytes to stage one chunk in. It may wait for the server."""
        size = max(1 << (size - 1).bit_length(), _SMALLEST_BLOCK)
        try:
            return self._blocks[size].pop()
        except IndexError:
            return self._allocate(size, timeout)

    def give_block(self, block: Region) -> None:
        if not self._link.closed:
            self._blocks[block.memory.size].append(block)

    def trim(self) -> bool:
        """Give the idle blocks back to the server, and say whether there were any."""
        idle, self._blocks = self._blocks, defaultdict(list)
        return any(idle.copy().values())

    def _allocate(self, size: int, timeout: float | None) -> Region:
        try:
            return _Allocation(self, size).wait(self._link, timeout)
        except ResourceExhaustedError:
            if not self.trim():
                raise
        return _Allocation(self, size).wait(self._link, timeout)

    def map(self, number: int, size: int) -> Region:
        """Map the region that has just been granted."""
        try:
            descriptor = self.descriptors.popleft()
            try:
                mapping = mmap.mmap(descriptor, size, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
            finally:
                os.close(descriptor)
        # The kernel drops a descriptor that the process has no room for.
        except (IndexError, OSError) as error:
            self._release(number)
            raise ResourceExhaustedError("this process is out of file descriptors or memory") from error
        memory = np.frombuffer(mapping, np.uint8)
        weakref.finalize(memory, self._release, number).atexit = False
        return Region(number, memory)

    def _release(self, number: int) -> None:
        self._lent.pop(number, None)
        self._link.notify(pb.StreamRequest(release=[number]))


class _Allocation:
    """A request for a region. If nobody waits for it any more, the region dies as it arrives."""

    def __init__(self, regions: Regions, size: int) -> None:
        self._regions = regions
        self._size = size
        self._settled = threading.Event()
        self._outcome: Region | FuselineError

    def wait(self, link: Link, timeout: float | None) -> Region:
        if not link.submit(self):
            raise UnavailableError("the shared-memory connection has closed")
        if not self._settled.wait(timeout):
            raise DeadlineExceededError("the timeout passed before the server granted shared memory")
        if isinstance(self._outcome, FuselineError):
            raise error_for(self._outcome.code, str(self._outcome))
        return self._outcome

    def size(self) -> int:
        return 32

    def write(self, number: int, message: pb.StreamRequest, payload: list[memoryview]) -> None:
        message.allocate.add(id=number, size=self._size)

    def too_large(self, limit: int) -> FuselineError:
        return ResourceExhaustedError(f"the server's messages hold only {limit} bytes")

    def answered(self, reply: pb.Reply, payload: memoryview) -> None:
        try:
            self._outcome = self._regions.map(reply.id, self._size)
        except FuselineError as error:
            self._outcome = error
        self._settled.set()

    def failed(self, error: FuselineError) -> None:
        self._outcome = error
        self._settled.set()

"""Everything that the calls of one client share: connections, pools, and what is known of the layers."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from fuseline.control import Control
from fuseline.results import ResultPool
from fuseline.roads.attachment import Attachment
from fuseline.roads.endpoint import Endpoint
from fuseline.roads.lane import Lane
from fuseline.roads.link import Link
from fuseline.roads.workers import Workers
from fuseline.v1 import fuseline_pb2 as pb

Transport: TypeAlias = Literal["auto", "grpc", "shm"]
LayoutKey: TypeAlias = tuple[pb.Method, tuple[str, ...], int, int]
"""A method, its layers, k, and the input's width."""

_BULK_LANES = 4
_MOST_LAYOUTS = 4096


@dataclass(frozen=True, slots=True)
class Layout:
    """What a chain of layers was last seen to be. Each call sends the versions, so a stale one is caught."""

    versions: tuple[str, ...]
    columns: int
    inner_row_bytes: int


class Router:
    def __init__(self, endpoint: Endpoint, transport: Transport) -> None:
        _keep_freed_pages()
        self.control = Control(endpoint)
        self.results = ResultPool()
        self.workers = Workers()
        self.layouts: dict[LayoutKey, Layout] = {}
        self.calls: set[int] = set()
        """Those under way, apart from the small ones that went the short way."""
        self.greeting: pb.Greeting | None = None
        """The latest from a gRPC stream."""
        self.shared_memory_resumes = 0.0
        """When staging is worth trying again, after the server's quota was found spent."""
        self.attachment: Attachment | None = None
        if transport == "shm" or (transport == "auto" and "," not in endpoint.target):
            self.attachment = Attachment(self.control, required=transport == "shm", idle=self.results.trim)
        # Small calls have a connection to themselves, so they never wait behind a chunk.
        self._small_lane = Lane(endpoint, self._link_changed)
        self._bulk_lanes = [Lane(endpoint, self._link_changed) for _ in range(_BULK_LANES)]
        self._small_turns = itertools.count()
        self._bulk_turns = itertools.count()

    def small_link(self, delay: float) -> Link:
        links = self._small_lane.links(delay)
        return links[next(self._small_turns) % len(links)]

    def bulk_links(self, count: int, delay: float) -> Iterator[Link]:
        """`count` links, some repeated, on as many connections and replicas as can be had."""
        for _ in range(count):
            rounds, lane = divmod(next(self._bulk_turns), _BULK_LANES)
            links = self._bulk_lanes[lane].links(delay)
            yield links[(rounds + lane) % len(links)]

    def remember(self, key: LayoutKey, layout: Layout) -> None:
        if len(self.layouts) >= _MOST_LAYOUTS:
            self.layouts.clear()
        self.layouts[key] = layout

    def disconnect(self) -> None:
        for lane in (self._small_lane, *self._bulk_lanes):
            lane.channel.disconnect()

    def close(self) -> None:
        for lane in (self._small_lane, *self._bulk_lanes):
            lane.channel.close()
        self.control.close()
        if self.attachment is not None:
            self.attachment.close()
        self.workers.close()
        self.results.close()

    def _link_changed(self, link: Link) -> None:
        if link.retired:
            self.results.trim()
        else:
            self.greeting = link.greeting


def _keep_freed_pages() -> None:
    """Stop glibc from returning each freed chunk to the kernel, only to fault it in again for the next.

    glibc raises its own thresholds to the largest block that it has seen freed, up to 32 MiB. So this
    does no more than any program's first large array does, and the block's pages are never touched.
    """
    np.empty(31 << 20, np.uint8)

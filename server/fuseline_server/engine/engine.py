"""The engine's parts, and what a gateway may ask of them."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from io import FileIO

from fuseline_kernels import FEW_ROWS, MAX_TOP_K
from fuseline_kernels.tables.schema import Id, Schema
from fuseline_server.catalog.state import StateFolder
from fuseline_server.catalog.table_spec import TableSpec
from fuseline_server.engine.chunked_calls import ChunkedCalls
from fuseline_server.engine.device import Device
from fuseline_server.engine.listener import Listener
from fuseline_server.engine.loader import NewLoader
from fuseline_server.engine.regions import Regions
from fuseline_server.engine.registry import Registry
from fuseline_server.engine.runner import Runner
from fuseline_server.engine.slots import Slots
from fuseline_server.engine.tables import Listing, Tables
from fuseline_server.engine.uploads import Upload, put_block
from fuseline_server.ledger import Ledger
from fuseline_server.messages import DeviceInfo, LayerHeader
from fuseline_server.models.model import Model, ModelInfo
from fuseline_server.models.plan import Capacity
from fuseline_server.settings import Settings
from fuseline_server.tables.writes import Write
from fuseline_server.tasks import in_background, uninterrupted
from fuseline_server.telemetry.metrics import Metrics

# Calls that have ended are remembered too, so that their late chunks do not count again.
_REMEMBERED_CALLS = 4096
_UPLOADS_AT_ONCE = 8


class Engine:
    def __init__(
        self,
        settings: Settings,
        device: Device,
        store: StateFolder | None,
        ledger: Ledger,
        metrics: Metrics,
        broadcast: Callable[..., Awaitable[None]],
        lose: Callable[[BaseException], object],
        new_loader: NewLoader,
    ) -> None:
        capacity = Capacity(FEW_ROWS, MAX_TOP_K, device.batch_products, settings.max_queue_bytes)
        self.device_info = DeviceInfo(
            str(device.torch_device), device.name, device.uuid, device.kernel_path, capacity
        )
        self.metrics = metrics
        models: dict[int, Model] = {}
        slots = Slots(device, capacity, models, metrics.histograms.find)
        self.regions = Regions(device, settings.max_shared_memory_bytes)
        self.busy_poll = settings.busy_poll if device.torch_device.type == "cuda" else 0.0
        self.runner = Runner(device, slots, self.regions, ledger, self.busy_poll)
        self.loader = new_loader(device, slots.trim, lose)
        self.calls = ChunkedCalls(metrics, settings.max_queue_calls + _REMEMBERED_CALLS)
        self.tables = Tables(self.loader, metrics, lose, self.runner.is_busy)
        self.registry = Registry(models, self.loader, self.tables, store, self.calls, metrics, broadcast)
        places = asyncio.Semaphore(_UPLOADS_AT_ONCE)
        self.new_upload = partial(Upload, places, self.registry, self.loader, settings.state_dir)


class EngineService:
    """What one gateway calls over its control channel. All that it holds goes with `close`."""

    def __init__(self, engine: Engine, listener: Listener) -> None:
        self._engine = engine
        self._uploads: dict[int, Upload] = {}
        self._listings: dict[int, Listing] = {}
        self.offer_ticket = listener.offer
        self.add_counts = engine.metrics.add
        self.chunk_started = partial(engine.calls.chunk_started, self)
        self.chunk_ended = partial(engine.calls.chunk_ended, self)
        self.put_block = partial(put_block, engine.registry)
        self.delete_layer = engine.registry.delete
        self.table_sizes, self.count_rows = engine.tables.sizes, engine.tables.count

    async def create_region(self, size: int, for_client: bool, on_gpu: bool = False) -> tuple[int, FileIO]:
        return await uninterrupted(self._engine.regions.create(self, size, for_client, on_gpu))

    async def free_region(self, number: int) -> None:
        await uninterrupted(self._engine.regions.free(number))

    def open_upload(self, number: int) -> Awaitable[None]:
        self._uploads[number] = self._engine.new_upload()
        return self._uploads[number].wait_for_turn()

    def begin_upload(self, number: int, header: LayerHeader) -> Awaitable[None]:
        return self._uploads[number].begin(header)

    def append_to_upload(self, number: int, region: int, offset: int, size: int) -> Awaitable[None]:
        return self._uploads[number].append(self._engine.regions.memory(region)[offset : offset + size].data)

    def commit_upload(self, number: int) -> Awaitable[ModelInfo]:
        return self._uploads[number].commit()

    def close_upload(self, number: int) -> None:
        in_background(self._uploads.pop(number).close())

    def create_table(self, name: str, schema: Schema, replace: bool, shards: int) -> Awaitable[ModelInfo]:
        return self._engine.registry.put(TableSpec(name, schema, shards=shards), replace)

    def write_rows(self, write: Write) -> Awaitable[int]:
        memory = self._engine.regions.memory(write.region)[write.offset : write.offset + write.size]
        return self._engine.tables.find(write.table).write(write, memory)

    async def get_rows(
        self, table: int, ids: list[Id], region: int, offset: int, room: int, limit: int
    ) -> tuple[int, int, bytes]:
        memory = self._engine.regions.memory(region)[offset:]
        return await uninterrupted(self._engine.tables.get(table, ids, memory, room, limit))

    async def open_listing(self, number: int, table: int, encoded: bytes) -> None:
        self._listings[number] = await self._engine.tables.list_ids(table, encoded)

    def continue_listing(self, number: int, room: int) -> bytes:
        return self._listings[number].next_message(room)

    def close_listing(self, number: int) -> None:
        # Later, since a listing that was cancelled may still be opened in this turn of the loop.
        asyncio.get_running_loop().call_soon(self._listings.pop, number, None)

    async def close(self) -> None:
        """The gateway has gone, and none of its runs is left."""
        self._engine.calls.gateway_ended(self)
        for number in list(self._uploads):
            self.close_upload(number)
        await self._engine.regions.free_all(self)

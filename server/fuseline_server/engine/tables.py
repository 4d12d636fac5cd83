"""The tables being served, by their models' ids: their writers, and the reads that are not searches."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from fuseline.v1 import fuseline_pb2 as pb
from fuseline_kernels.tables.schema import Array, FieldType, Id, Rows, Schema
from fuseline_server.engine.loader import Loader
from fuseline_server.engine.table_writer import TableWriter
from fuseline_server.errors import LimitExceeded, Overloaded, ServerError, TableRetired
from fuseline_server.models.table import AnyTable, TableModel
from fuseline_server.tables.columns import write_fields, write_ids
from fuseline_server.tables.compaction import Compactor
from fuseline_server.tables.rows import vectors_in
from fuseline_server.tables.store import TableStore
from fuseline_server.tasks import in_background
from fuseline_server.telemetry.metrics import Metrics

logger = logging.getLogger(__name__)

T = TypeVar("T")

_WRITERS, _READERS, _COMPACTORS = 8, 4, 2
TIDY_SECONDS, _RETRY_SECONDS = 1.0, 5.0
# Giving memory back to the system costs the next batches theirs, so it waits until there is this much.
_TRIMMED_BYTES = 64 << 20
_FIRST_IDS, _GROWTH = 64, 16


class Tables:
    def __init__(
        self,
        loader: Loader,
        metrics: Metrics,
        lose: Callable[[BaseException], object],
        is_busy: Callable[[], bool],
    ) -> None:
        self.writers: dict[int, TableWriter] = {}
        self.other_bytes = 0
        """What layers and blocks take of the device."""
        self._loader, self._metrics = loader, metrics
        self.lose, self.is_busy = lose, is_busy
        self._writing = ThreadPoolExecutor(_WRITERS, "table-writer", initializer=loader.stream.enter)
        self._reading = ThreadPoolExecutor(_READERS, "table-reader", initializer=loader.stream.enter)
        self._compacting = ThreadPoolExecutor(_COMPACTORS, "table-compactor")
        self._untidy: dict[TableWriter, asyncio.Event] = {}
        self._tidying: dict[TableWriter, asyncio.Task[None]] = {}
        self._sizes: dict[TableWriter, int] = {}
        self._bytes = self._peak_bytes = 0

    @property
    def taken_bytes(self) -> int:
        return self.other_bytes + self._bytes

    def add(self, model: TableModel, store: TableStore | None) -> None:
        writer = self.writers[model.info.id] = TableWriter(model, store, self)
        if store is not None:
            self._untidy[writer] = asyncio.Event()
            self._tidying[writer] = in_background(self._keep_tidy(writer, store, Compactor(store)))

    def retire(self, number: int) -> None:
        writer = self.writers.pop(number)
        writer.retired = True
        if self._untidy.pop(writer, None):
            self._tidying.pop(writer).cancel()
        self._bytes -= self._sizes.pop(writer, 0)
        self._peak_bytes = self._bytes

    def find(self, number: int) -> TableWriter:
        if (writer := self.writers.get(number)) is None:
            raise TableRetired
        return writer

    def sizes(self) -> dict[int, tuple[int, int]]:
        """Each table's rows, and its bytes on the device."""
        return {number: (len(each.table), each.table.nbytes) for number, each in self.writers.items()}

    async def count(self, number: int, encoded: bytes) -> int:
        if not encoded:
            return len(self.find(number).table)
        return await self._read(number, lambda table: table.count(encoded))

    async def list_ids(self, number: int, encoded: bytes) -> "Listing":
        return await self._read(number, lambda table: Listing(table.schema, table.ids(encoded)))

    async def get(
        self, number: int, ids: list[Id], memory: Array, room: int, limit: int
    ) -> tuple[int, int, bytes]:
        """How many of the ids are answered, how many vectors `memory` got, and the rest as a Rows message.

        The answer fits in `room` bytes, unless it is one row, which may take `limit`.
        """
        return await self._read(number, lambda table: _get(table, ids, memory, room, limit))

    def run(self, work: Callable[..., Any], *arguments: object) -> asyncio.Future[Any]:
        return asyncio.get_running_loop().run_in_executor(self._writing, work, *arguments)

    def check_room(self, name: str, rows: Rows) -> None:
        """The CPU's allocator seldom refuses: the process would be killed instead."""
        if (taken := self.taken_bytes) + rows.vectors.nbytes > (total := self._loader.total_memory):
            raise Overloaded(
                f"table '{name}' has no room for {len(rows.ids)} more rows: the device's memory is {total} "
                f"bytes, of which {taken} are taken; nothing was changed"
            )

    def explain(self, error: Exception, name: str) -> ServerError:
        return self._loader.explain(error, name, f"table '{name}'; nothing was changed")

    def changed(self, writer: TableWriter, upserted: int = 0, deleted: int = 0) -> None:
        size = writer.table.nbytes
        self._bytes += size - self._sizes.get(writer, 0)
        self._sizes[writer], self._peak_bytes = size, max(self._peak_bytes, self._bytes)
        if self._peak_bytes - self._bytes >= _TRIMMED_BYTES:
            self._peak_bytes = self._bytes
            self._loader.trim()
        self._measure(writer)
        self._metrics.count_written_rows(writer.name, upserted=upserted, deleted=deleted)
        if untidy := self._untidy.get(writer):
            untidy.set()

    def _measure(self, writer: TableWriter) -> None:
        on_disk = writer.store.disk_bytes if writer.store else 0
        self._metrics.set_table_size(writer.name, len(writer.table), self._sizes[writer], on_disk)

    async def _keep_tidy(self, writer: TableWriter, store: TableStore, compactor: Compactor) -> None:
        loop, untidy = asyncio.get_running_loop(), self._untidy[writer]
        while await untidy.wait():
            async with writer.paused():  # or the rows of a write under way would seem dead
                untidy.clear()
                dead_rows = store.totals.rows - len(writer.table)
                live_bytes = writer.table.nbytes  # no row takes more on disk than on the device
            try:
                if await loop.run_in_executor(self._compacting, compactor.tidy, dead_rows, live_bytes):
                    untidy.set()
            except Exception as error:
                fields = {"layer": writer.name, "cause": repr(error)}
                logger.warning("a table's files could not be compacted", extra=fields)
                untidy.set()
                await asyncio.sleep(_RETRY_SECONDS)
            async with writer.paused():  # or these figures might overwrite those of the table's successor
                self._measure(writer)
            await asyncio.sleep(TIDY_SECONDS)

    async def _read(self, number: int, read: Callable[[AnyTable], T]) -> T:
        writer = self.find(number)

        def attempt() -> T | ServerError:
            try:
                return read(writer.table)
            except Exception as error:
                return self.explain(error, writer.name)

        outcome = await asyncio.get_running_loop().run_in_executor(self._reading, attempt)
        if isinstance(outcome, ServerError):
            raise outcome
        return outcome


class Listing:
    """The ids that a table had at one moment, as messages."""

    def __init__(self, schema: Schema, ids: Iterable[Id]) -> None:
        self._schema = schema
        self._ids: Iterator[Any] = iter(ids)
        self._left_over: list[Any] = []

    def next_message(self, room: int) -> bytes:
        """It is empty after the last."""
        ids = [*self._left_over, *islice(self._ids, room // 16 - len(self._left_over))]
        if self._schema.ids is FieldType.STR:
            # A character takes at most 4 bytes, and a string's tag and length 3.
            ends = np.cumsum(4 * np.fromiter(map(len, ids), np.int64) + 3)
            fitting = ends.searchsorted(room)
            ids, self._left_over = ids[:fitting], ids[fitting:]
        return pb.ListIdsResponse(ids=write_ids(self._schema, ids)).SerializeToString() if ids else b""


def _get(table: AnyTable, ids: list[Id], memory: Array, room: int, limit: int) -> tuple[int, int, bytes]:
    """Strings may be long, so a few rows are read first to see how many will fit."""
    schema = table.schema
    has_strings = not {FieldType.STR, FieldType.STR_LIST}.isdisjoint(schema.fields.values())
    count, may_grow = min(len(ids), _FIRST_IDS) if has_strings else len(ids), True
    while True:
        rows = table.get(ids[:count])
        message = write_fields(schema, rows.fields)
        message.ids.CopyFrom(write_ids(schema, rows.ids))
        rest = message.SerializeToString()
        size = len(rest) + rows.vectors.nbytes
        fitting = int(0.95 * count * room / size)
        if size > room and count > 1:
            count, may_grow = max(fitting, 1), False
        elif may_grow and count < len(ids) and fitting > count:
            count, may_grow = min(fitting, _GROWTH * count, len(ids)), fitting > _GROWTH * count
        elif size > limit:
            raise LimitExceeded(f"row 0 takes {size} bytes, and a reply holds {limit} (--max-message-bytes)")
        else:
            vectors_in(schema, memory, len(rows.ids))[:] = rows.vectors
            return count, len(rows.ids), rest

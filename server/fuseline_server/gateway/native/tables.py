"""The RPCs that make a table, and that write, read, count and list its rows."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

from google.protobuf.message import Message

from fuseline import _codec as codec
from fuseline import _framing as framing
from fuseline.v1 import fuseline_pb2 as pb
from fuseline_kernels.tables.schema import Array, FieldType, Metric, Schema
from fuseline_server.errors import InvalidRequest, LayerReadOnly, LimitExceeded, TableRetired, WrongKind
from fuseline_server.gateway.arrays import MAX_VALUES, REPLY_ROOM, decode
from fuseline_server.gateway.buffers import Buffer
from fuseline_server.gateway.native.describe import describe
from fuseline_server.gateway.native.filters import read_filter
from fuseline_server.gateway.native.wire import parse_around
from fuseline_server.gateway.rpc import Rpc, parse
from fuseline_server.models.model import Kind, ModelInfo, Origin
from fuseline_server.names import check_name
from fuseline_server.tables import writes
from fuseline_server.tables.columns import read_fields, read_ids
from fuseline_server.tables.rows import round_vectors, shaped_vectors, vector_bytes, vectors_in
from fuseline_server.tables.schemas import checked_schema
from fuseline_server.tasks import uninterrupted

T = TypeVar("T")
M = TypeVar("M", bound=Message)

# A larger request is read and checked on a thread.
_QUICK_BYTES = 128 << 10
_REPLY_BYTES, _REPLY_IDS = 32 << 20, 1 << 18
_PAGE_BYTES = 1 << 20
# About what the engine keeps for each id of a listing.
_LISTED_ID_BYTES = 64
_LISTINGS = itertools.count()


class _TableCall:
    """One request to a table, with its place in the queue."""

    def __init__(self, rpc: Rpc) -> None:
        self.rpc, self.engine, self._size, self._admitted = rpc, rpc.gateway.engine, 0, False

    async def read(self, kind: type[M], reader: Callable[[type[M], bytes], T]) -> T:
        data = await self.rpc.read_first_bytes(kind)
        self._size = len(data)
        return await self.run(reader, kind, data)

    async def run(self, work: Callable[..., T], *arguments: object) -> T:
        """Work that takes as long as the request is large."""
        if self._size <= _QUICK_BYTES:
            return work(*arguments)
        return await uninterrupted(asyncio.to_thread(work, *arguments))

    async def on_table(
        self,
        name: str,
        versions: Sequence[str],
        work: Callable[[ModelInfo, Schema], Awaitable[T]],
        *,
        changes: bool = False,
    ) -> T:
        """If the table is deleted or replaced before `work` has had any effect, the call starts again.

        The engine has told this gateway of that change by the time that it raises `TableRetired`.
        """
        self.rpc.layer, catalog = name, self.rpc.gateway.catalog
        while True:
            (info,) = catalog.find([name], versions, subject=Kind.TABLE)
            if info.schema is None:
                raise WrongKind(f"'{name}' is a {info.kind}, not a table")
            if changes and info.origin is not Origin.UPLOAD:
                raise LayerReadOnly(
                    f"table '{name}' comes from the server's {info.origin}, so it is read-only"
                )
            with suppress(TableRetired):
                return await work(info, info.schema)

    def admit(self, size: int = 0) -> None:
        """Charges the larger of the request and `size`."""
        size, limit = max(size, self._size), self.rpc.gateway.ledger.max_bytes
        if size > limit:
            raise LimitExceeded(
                f"the request needs {size} bytes, but the queue holds {limit} (--max-queue-bytes); "
                "send fewer rows at a time"
            )
        if not self._admitted:
            self.rpc.admit(size, ())
            self._admitted = True

    async def buffer(self, size: int) -> Buffer:
        """It is held until the call ends, so whatever uses it must be `uninterrupted`."""
        pool = self.rpc.gateway.pool
        buffer = pool.take(size) or await pool.obtain(size)
        self.rpc.hold(buffer)
        buffer.release()
        return buffer

    async def write(self, info: ModelInfo, vectors: Array | None, rest: bytes) -> int:
        """Without vectors it deletes, and says how many rows."""
        schema, count = cast(Schema, info.schema), 0 if vectors is None else len(vectors)
        start = count * vector_bytes(schema)
        buffer = await self.buffer(size := start + len(rest))

        def fill() -> None:
            if vectors is not None:
                round_vectors(vectors, vectors_in(schema, buffer.memory, count))
            framing.copy(buffer.memory[start:size], rest)

        await self.run(fill)
        write = writes.Write(info.id, buffer.region, buffer.offset, size, count, self.rpc.deadline)
        # The request is kept beside its buffer, in case the table is replaced.
        self.rpc.gateway.ledger.charge(self._size)
        try:
            return cast(int, await uninterrupted(self.rpc.gateway.pool.lend(buffer, "write_rows", write)))
        finally:
            self.rpc.gateway.ledger.charge(-self._size)


async def create_table(rpc: Rpc) -> pb.CreateTableResponse:
    request = await rpc.read_first(pb.CreateTableRequest)
    rpc.layer, given = request.name, request.schema
    check_name(request.name)
    dtype = codec.numpy_dtype(given.dtype or pb.DATA_TYPE_FLOAT32).name
    metric, ids = given.metric or Metric.COSINE, given.ids or FieldType.INT
    schema = checked_schema(given.width, metric, dtype, ids, given.fields)
    info = await rpc.gateway.engine.call(
        "create_table", request.name, schema, request.replace, request.shards
    )
    return pb.CreateTableResponse(layer=describe(info))


async def upsert(rpc: Rpc) -> pb.UpsertResponse:
    call = _TableCall(rpc)
    request, data = await call.read(pb.UpsertRequest, partial(parse_around, path=("rows", "vectors", "data")))

    async def write(info: ModelInfo, schema: Schema) -> None:
        vectors = await call.run(_vectors, schema, request.rows, data)
        call.admit(len(vectors) * vector_bytes(schema))
        rest = await call.run(_ids_and_fields, schema, request.rows)
        if len(vectors):
            await call.write(info, vectors, rest)

    await call.on_table(request.table, request.versions, write, changes=True)
    return pb.UpsertResponse()


def _vectors(schema: Schema, rows: pb.Rows, data: memoryview) -> Array:
    count, tensor = len(rows.ids.ints) + len(rows.ids.strings), rows.vectors
    if not rows.HasField("vectors"):
        if count:
            raise InvalidRequest(f"row 0: expected a vector for each of {count} ids, got none")
        return vectors_in(schema, b"", 0)
    if not codec.uses_values(tensor):
        return shaped_vectors(schema, codec.decode_bytes(tensor, data), count)
    if data:
        raise InvalidRequest("expected only one of data, values and int_values, got several")
    return shaped_vectors(schema, decode(tensor), count)


def _ids_and_fields(schema: Schema, rows: pb.Rows) -> bytes:
    ids = read_ids(schema, rows.ids)
    return writes.pack(ids, read_fields(schema, rows, len(ids)))


async def delete_rows(rpc: Rpc) -> pb.DeleteRowsResponse:
    call = _TableCall(rpc)
    request = await call.read(pb.DeleteRowsRequest, parse)

    async def delete(info: ModelInfo, schema: Schema) -> int:
        call.admit()
        rest = await call.run(lambda: writes.pack(read_ids(schema, request.ids), {}))
        return await call.write(info, None, rest)

    return pb.DeleteRowsResponse(deleted=await call.on_table(request.table, (), delete, changes=True))


async def get_rows(rpc: Rpc) -> pb.GetRowsResponse:
    call, settings = _TableCall(rpc), rpc.gateway.settings
    request = await call.read(pb.GetRowsRequest, parse)
    # As numbers, 16-bit vectors double in size.
    limit = (settings.max_message_bytes - REPLY_ROOM) // (2 if request.numbers else 1)
    room = min(limit, settings.max_queue_bytes // 4, 2 * MAX_VALUES if request.numbers else _REPLY_BYTES)

    async def get(info: ModelInfo, schema: Schema) -> pb.GetRowsResponse:
        asked = len(request.ids.ints) + len(request.ids.strings)
        most = min(max(room // vector_bytes(schema), 1), _REPLY_IDS, asked)
        call.admit(size := most * vector_bytes(schema))
        ids = (await call.run(read_ids, schema, request.ids))[:most]
        buffer = await call.buffer(size)
        getting = rpc.gateway.pool.lend(
            buffer, "get_rows", info.id, ids, buffer.region, buffer.offset, room, limit
        )
        answered, count, rest = await uninterrupted(getting)
        response = pb.GetRowsResponse(answered=answered)
        response.rows.MergeFromString(rest)
        vectors = vectors_in(schema, buffer.memory, count)
        response.rows.vectors.CopyFrom(codec.encode(vectors, as_values=request.numbers))
        return response

    return await call.on_table(request.table, request.versions, get)


async def count_rows(rpc: Rpc) -> pb.CountResponse:
    call = _TableCall(rpc)
    request = await call.read(pb.CountRequest, parse)

    async def count(info: ModelInfo, schema: Schema) -> Any:
        call.admit()
        encoded = await call.run(read_filter, schema, request.filter)
        return await call.engine.call("count_rows", info.id, encoded)

    return pb.CountResponse(count=await call.on_table(request.table, (), count))


async def list_ids(rpc: Rpc) -> None:
    rpc.counts_success = True
    call, number, settings = _TableCall(rpc), next(_LISTINGS), rpc.gateway.settings
    request = await call.read(pb.ListIdsRequest, parse)

    async def begin(info: ModelInfo, schema: Schema) -> None:
        encoded = await call.run(read_filter, schema, request.filter)
        count = await call.engine.call("count_rows", info.id, encoded)
        call.admit(min(count * _LISTED_ID_BYTES, settings.max_queue_bytes // 4))
        await call.engine.call("open_listing", number, info.id, encoded)

    try:
        await call.on_table(request.table, (), begin)
        room = min(_PAGE_BYTES, settings.max_message_bytes - REPLY_ROOM)
        while page := await call.engine.call("continue_listing", number, room):
            await rpc.send(page)
    finally:
        call.engine.notify("close_listing", number)

"""A table on a GPU. Changes have a stream of their own, and one event orders them with the searches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from .. import native, structures
from ..native import Launch
from ..plan import (
    KEPT_LAYOUTS,
    STRIP_FEATURES,
    TILE_FEATURES,
    WORKSPACE_BYTES,
    Scheme,
    Shape,
    ceil_div,
    round_up,
)
from ..structures import Matrix, TableRows
from ..weights import DTYPES
from .cells import CELL, WORD_BYTES
from .cuda_search import Batch, SearchLayout, join_filters
from .schema import Array, FieldType, Metric, Schema
from .store import Change, Store, as_tensor

_PASS_QUERIES = 2**14
# CUDA takes a copy of up to 64 KiB of pageable memory at once, whatever its stream still waits for.
_JOINED_VECTOR_BYTES = 2**15


class CudaStore(Store):
    own_columns = 1  # the `VectorTerms` of csrc/api.h

    def __init__(self, schema: Schema, device: torch.device) -> None:
        self._dtype: torch.dtype = getattr(torch, schema.dtype)
        self._shape = shape = Shape(0, schema.width, Scheme.of(self._dtype.itemsize, False))
        super().__init__(schema, device, 2 * shape.padded_in * shape.scheme.weight_parts)
        self._gpu, self._hopper = native.gpu(device.index), native.kernel_path(device) == "hopper"
        self._stream, self._last_turn = torch.cuda.Stream(device, priority=-1), torch.cuda.Event()
        self._table = structures.Table(
            columns=len(self.kinds),
            width=schema.width,
            planes=shape.planes,
            parts=shape.scheme.weight_parts,
            dtype=DTYPES.index(self._dtype),
            metric=list(Metric).index(schema.metric),
            string_ids=schema.ids is FieldType.STR,
        )
        self._layouts: dict[Batch, SearchLayout] = {}

    def __del__(self) -> None:
        # torch would hand its memory on without regard to the searches, which are on other streams.
        if last_turn := vars(self).get("_last_turn"):
            last_turn.synchronize()

    def aside(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream)

    @contextmanager
    def turn(self) -> Iterator[None]:
        stream = torch.cuda.current_stream(self.device)
        with self._lock:
            self._last_turn.wait(stream)
            try:
                yield
            finally:
                self._table.rows = self.count
                self._last_turn.record(stream)

    def stage(self, change: Change) -> Callable[[], object]:
        joined = change.vectors.nbytes <= _JOINED_VECTOR_BYTES
        numbers = [
            array.astype(np.int32).tobytes() for array in (change.slots, change.sources, change.targets)
        ]
        parts = [change.cells.tobytes(), change.heap, *numbers, change.vectors.tobytes() if joined else b""]
        parts = [part + bytes(CELL.itemsize - len(part) % CELL.itemsize) for part in parts]
        staged = self._upload(bytearray().join(parts))
        cells, words, slots, sources, targets, at = accumulate(
            map(len, parts[:-1]), initial=staged.data_ptr()
        )
        vectors = staged if joined else as_tensor(change.vectors).to(self.device)
        dtype = DTYPES.index(getattr(torch, change.vectors.dtype.name))
        matrix = Matrix(at if joined else vectors.data_ptr(), self.schema.width, dtype)
        sizes = len(change.slots), self.heap_used, len(change.heap) // WORD_BYTES
        launches = {
            "write_rows": TableRows(matrix, slots, None, cells, words, *sizes),
            "move_rows": TableRows(slots=targets, sources=sources, count=len(change.sources)),
        }
        needed = [Launch(name, rows, self._table) for name, rows in launches.items() if rows.count]
        apply = native.Sequence(self._gpu, needed).bind(0, 0, 0, 0)
        vars(apply)["owners"] = staged, vectors
        return apply

    def vectors(self, slots: Array) -> Tensor:
        vectors = torch.empty(len(slots), self.schema.width, dtype=self._dtype, device=self.device)
        if len(slots):
            places = self._upload(bytearray(slots.astype(np.int32).data))
            rows = TableRows(native.matrix(vectors), places.data_ptr(), count=len(slots))
            self._gpu.launch(Launch("read_rows", rows, self._table))
        return vectors.cpu()

    def passing(self, encoded_filter: bytes) -> Array:
        filters = self._upload(join_filters([encoded_filter]))
        bits = torch.empty(2 * ceil_div(self.count, STRIP_FEATURES), dtype=torch.uint8, device=self.device)
        filtering = structures.Filtering(filters.data_ptr(), structures.Masks(bits.data_ptr(), 1), 1)
        self._gpu.launch(Launch("filter_rows", filtering, self._table))
        return np.unpackbits(bits.cpu().numpy(), count=self.count, bitorder="little").view(bool)

    def search(self, queries: Tensor, filters: Sequence[bytes], outputs: Sequence[Tensor]) -> None:
        queries, k = native.with_contiguous_rows(queries), outputs[0].shape[1]
        size = max(WORKSPACE_BYTES, self.count * self._vector_bytes // 4) // self.row_bytes(k)
        size = min(max(size - size % 256, size - size % 64 if size < 256 else 0, 32), _PASS_QUERIES)
        if 0 < len(queries) <= size:
            self._search_once(queries, filters, outputs)
            return
        for start in range(0, len(queries), size):
            part = slice(start, start + size)
            own = filters[part] if len(filters) > 1 else filters
            self._search_once(queries[part], own, [output[part] for output in outputs])

    def row_bytes(self, k: int) -> int:
        """A record and a mask for each strip, the query in two forms, and the lists of keys."""
        return 6 * _extent(self.count) // STRIP_FEATURES + 6 * self._shape.padded_in + 160 * k + 2**14

    def _search_once(self, queries: Tensor, filters: Sequence[bytes], outputs: Sequence[Tensor]) -> None:
        several = len(set(filters)) > 1
        kinds = 2 if several else int(any(filters))
        uploaded = self._upload(join_filters(filters if several else filters[:1])) if kinds else None
        with self.turn():
            shape = self._shape._replace(out_features=_extent(self.count))
            batch = Batch(shape, len(queries), queries.stride(0), queries.dtype, outputs[0].shape[1], kinds)
            if (layout := self._layouts.get(batch)) is None:
                if len(self._layouts) >= KEPT_LAYOUTS:
                    self._layouts.clear()
                layout = self._layouts[batch] = SearchLayout(batch, self._table, self._gpu, self._hopper)
            layout.run(self.count, queries, uploaded, outputs)

    def _upload(self, data: bytearray) -> Tensor:
        return torch.frombuffer(data, dtype=torch.uint8).to(self.device, non_blocking=True)

    def _swap(self, segments: list[Tensor], cells: Tensor, heap: Tensor) -> None:
        step = TILE_FEATURES * self._vector_bytes
        addresses = [np.arange(each.data_ptr(), each.data_ptr() + each.nbytes, step) for each in segments]
        tiles = self._upload(bytearray().join([*(each.data for each in addresses), bytes(WORD_BYTES)]))
        with self.turn():
            self._adopt(segments, cells, heap)
            self._tiles, table = tiles, self._table
            table.tiles, table.heap, table.capacity = tiles.data_ptr(), heap.data_ptr(), cells.shape[1]
            table.cells, table.terms = cells.data_ptr(), cells[-1].data_ptr()


def _extent(rows: int) -> int:
    """Rounded up by an eighth at most, so that a growing table seldom needs new layouts."""
    return round_up(max(rows, 1), max(TILE_FEATURES, 1 << rows.bit_length() >> 4))

"""How ids, fields and a filter's values lie in memory. `Cell` in csrc/api.h is the same.

Every value is a cell of 16 bytes. What does not fit there lies in a heap of 8-byte words, from `start` on.

| Value    | `key`                        | `length` | In the heap                                    |
|----------|------------------------------|----------|------------------------------------------------|
| left out | 0                            | -1       |                                                |
| a number | an integer of the same order | 0        |                                                |
| a string | its CRC-32                   | in bytes | its UTF-8, padded with zeros                   |
| a list   | the words that it takes      | in cells | its cells, with `start` from there; their text |
"""

import heapq
import struct
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from .schema import Array, FieldType

CELL = np.dtype([("key", "<i8"), ("start", "<i4"), ("length", "<i4")])
_CELL = struct.Struct("<qii")
WORD_BYTES = 8
CELL_WORDS = CELL.itemsize // WORD_BYTES
MAX_HEAP_WORDS = 2**31 - 1
IN_HEAP = (FieldType.STR, FieldType.STR_LIST)
_RUN_STRINGS = 1 << 14


class Encoded(NamedTuple):
    cells: Array
    heap: bytes = b""
    """The values' words, in order and without gaps."""


def encode(kind: FieldType, values: Sequence[Any]) -> Encoded:
    """None stands for a value that is left out."""
    if None in values:
        present = encode(kind, [value for value in values if value is not None])
        cells = np.full(len(values), np.array((0, 0, -1), CELL))
        cells[[value is not None for value in values]] = present.cells
        return Encoded(cells, present.heap)
    if kind is FieldType.STR:
        return _encode_strings([value.encode() for value in values])
    if kind is FieldType.STR_LIST:
        return _encode_lists(values)
    cells = np.zeros(len(values), CELL)
    # Adding zero turns -0 into +0.
    cells["key"] = _flip((np.array(values, float) + 0.0).view("<i8")) if kind is FieldType.FLOAT else values
    return Encoded(cells)


def encode_ascending(kind: FieldType, values: Sequence[Any]) -> tuple[bytes, bytes]:
    """A filter's values: their cells, by key and then by their bytes, and their heap.

    One call of `sorted` on a million values would hold the GIL for a second or more. So NumPy sorts the
    numbers, and strings are sorted in runs.
    """
    if kind not in IN_HEAP:
        numbers = encode(kind, values).cells
        numbers["key"].sort()
        return numbers.tobytes(), b""
    runs, cells, heap, last = [], bytearray(), bytearray(), b""
    for start in range(0, len(values), _RUN_STRINGS):
        strings = map(str.encode, values[start : start + _RUN_STRINGS])
        runs.append(sorted([crc32(string).to_bytes(4) + string for string in strings]))
    for keyed in heapq.merge(*runs):
        if keyed != last:
            string, last = keyed[4:], keyed
            cells += _CELL.pack(int.from_bytes(keyed[:4]), len(heap) // WORD_BYTES, len(string))
            heap += string + bytes(-len(string) % WORD_BYTES)
    return bytes(cells), bytes(heap)


def decode(kind: FieldType, cells: Array, heap: bytes | memoryview) -> list[Any]:
    if kind in IN_HEAP:
        read = _string_at if kind is FieldType.STR else _list_at
        return [None if length < 0 else read(heap, start, length) for _, start, length in cells.tolist()]
    keys = cells["key"]
    values = _flip(keys).view(float) if kind is FieldType.FLOAT else keys.astype(kind.value)
    found: list[Any] = np.where(cells["length"] < 0, np.array(None), values).tolist()
    return found


def ranges(starts: Array, sizes: Array) -> Array:
    """The numbers of all the ranges, one after another."""
    offsets: Array = np.repeat(starts - starts_of(sizes), sizes)
    return offsets + np.arange(len(offsets))


def starts_of(sizes: Array) -> Array:
    starts: Array = np.cumsum(sizes, dtype=np.int64) - sizes
    return starts


def _flip(bits: Array) -> Array:
    """From a float's bits to an integer of the same order, and back."""
    return np.where(bits < 0, bits ^ (2**63 - 1), bits)


def _encode_strings(strings: list[bytes]) -> Encoded:
    cells = np.zeros(len(strings), CELL)
    cells["key"], cells["length"] = list(map(crc32, strings)), list(map(len, strings))
    cells["start"] = starts_of(-(-cells["length"] // WORD_BYTES))
    return Encoded(cells, b"".join([string + bytes(-len(string) % WORD_BYTES) for string in strings]))


def _encode_lists(lists: Sequence[Sequence[str]]) -> Encoded:
    elements, text = encode(FieldType.STR, list(chain.from_iterable(lists)))
    counts = np.array(list(map(len, lists)), np.int64)
    before = np.append(elements["start"].astype(np.int64), len(text) // WORD_BYTES)
    text_starts = before[starts_of(counts)]
    cell_sizes, text_sizes = CELL_WORDS * counts, before[np.cumsum(counts)] - text_starts
    elements["start"] = before[:-1] + np.repeat(cell_sizes - text_starts, counts)
    starts = starts_of(cell_sizes + text_sizes)
    heap = np.empty(CELL_WORDS * len(elements) + len(text) // WORD_BYTES, "<i8")
    heap[ranges(starts, cell_sizes)] = elements.view("<i8")
    heap[ranges(starts + cell_sizes, text_sizes)] = np.frombuffer(text, "<i8")
    cells = np.zeros(len(lists), CELL)
    cells["key"], cells["start"], cells["length"] = cell_sizes + text_sizes, starts, counts
    return Encoded(cells, heap.tobytes())


def _string_at(heap: bytes | memoryview, start: int, length: int) -> str:
    return str(heap[WORD_BYTES * start : WORD_BYTES * start + length], "utf-8")


def _list_at(heap: bytes | memoryview, start: int, length: int) -> list[str]:
    elements = _CELL.iter_unpack(heap[WORD_BYTES * start : WORD_BYTES * start + CELL.itemsize * length])
    return [_string_at(heap, start + offset, size) for _, offset, size in elements]

"""How a call is cut into chunks."""

from typing import NamedTuple

from fuseline.v1 import fuseline_pb2 as pb

# Up to this size a tensor travels in the socket's own packets, and a gRPC call on the lane for small ones.
SMALL_BYTES = 64 << 10
# Above this size a lone input is worth sending in pieces.
WIDE_BYTES = 3 << 19

_GRPC_CHUNK_BYTES = 2 << 20
_SMALLEST_SHARED_CHUNK = 4 << 20
_LARGEST_STAGED_CHUNK = 8 << 20
_LARGEST_IN_PLACE_CHUNK = 16 << 20
_MOST_CHUNKS_IN_FLIGHT = 16
_MOST_STAGED_CHUNKS_IN_FLIGHT = 8
# One call leaves the rest of the server's queue to others.
_SHARE_OF_QUEUE = 4
# The kernels work on tiles of this many rows.
_TILE_ROWS = 128


class Plan(NamedTuple):
    chunk_rows: int
    window: int
    """How many chunks are in flight at once."""


def over_grpc(rows: int, row_bytes: int, inner_row_bytes: int, limits: pb.Greeting) -> Plan:
    """`row_bytes` is the larger of an input row and an output row."""
    chunk_bytes = min(_GRPC_CHUNK_BYTES, limits.max_message_bytes // 2)
    return _plan(rows, row_bytes, inner_row_bytes, chunk_bytes, _MOST_CHUNKS_IN_FLIGHT, limits)


def over_shared_memory(
    rows: int, row_bytes: int, inner_row_bytes: int, limits: pb.Greeting, *, staged: bool
) -> Plan:
    """A few chunks are enough to overlap the client's copies, the upload, the kernel and the download."""
    largest = _LARGEST_STAGED_CHUNK if staged else _LARGEST_IN_PLACE_CHUNK
    chunk_bytes = min(max(rows * row_bytes // 4, _SMALLEST_SHARED_CHUNK), largest)
    window = _MOST_STAGED_CHUNKS_IN_FLIGHT if staged else _MOST_CHUNKS_IN_FLIGHT
    return _plan(rows, row_bytes, inner_row_bytes, chunk_bytes, window, limits)


def _plan(
    rows: int, row_bytes: int, inner_row_bytes: int, chunk_bytes: int, window: int, limits: pb.Greeting
) -> Plan:
    rows_in_queue = limits.max_queue_bytes // _SHARE_OF_QUEUE // (2 * row_bytes + inner_row_bytes)
    chunk_rows = max(min(chunk_bytes // row_bytes, rows_in_queue), 1)
    if chunk_rows >= rows:
        return Plan(max(rows, 1), 1)
    if chunk_rows > _TILE_ROWS:
        chunk_rows -= chunk_rows % _TILE_ROWS
    window = min(window, rows_in_queue // chunk_rows, limits.max_queue_calls // _SHARE_OF_QUEUE)
    return Plan(chunk_rows, max(window, 1))

"""A caller's Tensor message as an array, within the server's limit."""

from fuseline import _codec as codec
from fuseline.v1 import fuseline_pb2 as pb
from fuseline_server.errors import LimitExceeded

# Numbers become Python objects on the event loop, at some 40 bytes and 50 ns each.
MAX_VALUES = 1 << 22


def decode(tensor: pb.Tensor) -> codec.Array:
    if (count := len(tensor.values) + len(tensor.int_values)) > MAX_VALUES:
        raise LimitExceeded(f"a tensor holds at most {MAX_VALUES} values, got {count}; send bytes in data")
    return codec.decode(tensor)

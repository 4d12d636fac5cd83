"""Stream messages to and from bytes, with the payload kept away from protobuf.

Protobuf copies a bytes field when it is set, serialised, parsed and read. The payload is field 1, so
encoders put it first, and it can be joined on and sliced off here. The bytes stay ordinary protobuf.
"""

import ctypes
from collections.abc import Iterable, Sequence

import numpy as np
from google.protobuf.message import DecodeError

from fuseline.v1 import fuseline_pb2 as pb

_PAYLOAD_TAG = 0x0A  # field 1, length-delimited
_MAX_LENGTH_BYTES = 5
_LONG_COPY_BYTES = 256 << 10

_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_view_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200  # PyBUF_WRITE


def pack(message: pb.StreamRequest | pb.StreamResponse, payload: Sequence[memoryview] = ()) -> bytes:
    """Serialise `message` as if its payload were these byte views joined, copying them once."""
    size = sum(map(len, payload))
    join = b"".join if size < _LONG_COPY_BYTES else _join_without_gil
    if not size:
        return message.SerializeToString()
    prefix = bytearray((_PAYLOAD_TAG,))
    while size > 0x7F:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return join((memoryview(prefix), *payload, memoryview(message.SerializeToString())))


def _join_without_gil(pieces: Iterable[memoryview]) -> bytes:
    """gRPC takes only bytes, and `bytes.join` would stop every other thread while it copied views."""
    views = list(pieces)
    # As C extensions do it: the object is made unfilled, and is filled before anything else sees it.
    joined: bytes = _new_bytes(None, sum(map(len, views)))
    target = _view_at(np.frombuffer(joined, np.uint8).ctypes.data, len(joined), _WRITABLE)
    for view in views:
        if len(view) < _LONG_COPY_BYTES:
            target[: len(view)] = view
        else:
            np.copyto(np.frombuffer(target, np.uint8, len(view)), np.frombuffer(view, np.uint8))
        target = target[len(view) :]
    return joined


def unpack(data: bytes | memoryview, message: pb.StreamRequest | pb.StreamResponse) -> memoryview:
    """Parse `data` into `message`, and return the payload as a view. Raises DecodeError."""
    start, stop = _leading_payload(data)
    message.ParseFromString(bytes(data[stop:]))
    # An encoder is free to put the field elsewhere, and protobuf lets the last one win.
    return memoryview(message.payload or memoryview(data)[start:stop])


def _leading_payload(data: bytes | memoryview) -> tuple[int, int]:
    if not data or data[0] != _PAYLOAD_TAG:
        return 0, 0
    size = 0
    for index, byte in enumerate(data[1 : 1 + _MAX_LENGTH_BYTES]):
        size |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            start = index + 2
            if start + size <= len(data):
                return start, start + size
            break
    raise DecodeError("the payload's length runs past the end of the message")

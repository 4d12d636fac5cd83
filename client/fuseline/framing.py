"""Stream messages to and from bytes, with the payload kept away from protobuf.

Protobuf copies a bytes field when it is set, serialised, parsed and read. The payload is field 1, so
encoders put it first, and it can be joined on and sliced off here. The bytes stay ordinary protobuf.
"""

from collections.abc import Sequence

from google.protobuf.message import DecodeError

from fuseline.v1 import fuseline_pb2 as pb

_PAYLOAD_TAG = 0x0A  # field 1, length-delimited
_MAX_LENGTH_BYTES = 5


def pack(message: pb.StreamRequest | pb.StreamResponse, payload: Sequence[memoryview] = ()) -> bytes:
    """Serialise `message` as if its payload were these byte views joined, copying them once."""
    size = sum(map(len, payload))
    if not size:
        return message.SerializeToString()
    prefix = bytearray((_PAYLOAD_TAG,))
    while size > 0x7F:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return b"".join((prefix, *payload, message.SerializeToString()))


def unpack(data: bytes, message: pb.StreamRequest | pb.StreamResponse) -> memoryview:
    """Parse `data` into `message`, and return the payload as a view. Raises DecodeError."""
    start, stop = _leading_payload(data)
    message.ParseFromString(data[stop:])
    # An encoder is free to put the field elsewhere, and protobuf lets the last one win.
    return memoryview(message.payload or memoryview(data)[start:stop])


def _leading_payload(data: bytes) -> tuple[int, int]:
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

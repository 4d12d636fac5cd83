"""PutLayer's messages of weight bytes, kept away from protobuf, which would copy them twice at each end."""

_WEIGHT_DATA_TAG = 0x12  # field 2, length-delimited
_LONGEST_PREFIX = 6


def pack(data: memoryview) -> bytes:
    """What `PutLayerRequest(weight_data=data)` serialises to."""
    return b"".join((_prefix(len(data)), data))


def unpack(message: bytes) -> memoryview | None:
    """A view of the weight's bytes, if the message holds nothing else. Any other is protobuf's to parse."""
    for length in range(2, min(len(message), _LONGEST_PREFIX) + 1):
        if message[:length] == _prefix(len(message) - length):
            return memoryview(message)[length:]
    return None


def _prefix(size: int) -> bytes:
    *low, high = [size >> shift & 0x7F for shift in range(0, size.bit_length() or 1, 7)]
    return bytes([_WEIGHT_DATA_TAG, *(0x80 | group for group in low), high])

"""`.safetensors` files."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import safe_open

from fuseline._codec import Array
from fuseline.checkpoints.tensor import File, Region, StoredTensor

_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex"}


def read_safetensors(file: File) -> Iterator[StoredTensor]:
    with safe_open(file.path, framework="numpy") as reader:
        for name in reader.keys():  # noqa: SIM118 - the reader is not iterable
            part = reader.get_slice(name)
            shape, dtype = tuple(part.get_shape()), _dtype_name(part.get_dtype())
            yield StoredTensor(file, name, shape, dtype, partial(_fetch, file.path, name))


def _dtype_name(code: str) -> str:
    """Spell a code as NumPy and torch do: BF16 is bfloat16, and F8_E4M3 is float8_e4m3."""
    return re.sub(r"^[A-Z]+(?=\d)", lambda kind: _KINDS.get(kind[0], kind[0]), code).lower()


def _fetch(path: Path, name: str, region: Region) -> Array:
    with safe_open(path, framework="numpy") as reader:
        return np.asarray(reader.get_slice(name)[region] if region else reader.get_tensor(name))

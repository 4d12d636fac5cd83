"""A layer as described by a file, the config or an upload, before it is resident."""

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
import xxhash

from fuseline_kernels import WeightSource
from fuseline_server.errors import InvalidRequest

MAX_NAME_LENGTH = 200
_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*", re.ASCII)


class Origin(enum.Enum):
    """Where a layer came from. Only uploads can be replaced or deleted over RPC."""

    FILE = "file"
    CONFIG = "config"
    UPLOAD = "upload"


@dataclass(frozen=True)
class LayerSpec:
    """Everything that defines a layer. The weight is read on demand, as `[out, in]` row blocks."""

    name: str
    weight: WeightSource
    bias: torch.Tensor | None = None
    vectors: Mapping[str, torch.Tensor] = field(default_factory=dict)
    epilogue: str = "y"
    precision: str = "high"
    origin: Origin = Origin.UPLOAD
    weight_hash: xxhash.xxh3_64 | None = None
    """Of the weight's bytes, where they were hashed as they came."""


def quote(text: str) -> str:
    """A caller's string, cut short and escaped so that it is safe in a status message or a log line."""
    return ascii(text[:64]) + ("..." if len(text) > 64 else "")


def check_name(name: str) -> None:
    """Admit only names that are safe in a log line and as a metric label, and that cannot climb a path."""
    if len(name) > MAX_NAME_LENGTH or not _NAME.fullmatch(name):
        raise InvalidRequest(
            f"a layer's name must be 1 to {MAX_NAME_LENGTH} ASCII letters, digits, '_', '.', '-' or '/', "
            f"with a letter, digit or '_' first and after each '/'; got {quote(name)}"
        )

"""A layer as described by a file, the config or an upload, before it is resident."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
import xxhash

from fuseline_kernels import WeightSource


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

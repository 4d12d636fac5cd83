"""A layer as described by a file, the config or an upload, before it is resident."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
import xxhash

from fuseline_kernels import Epilogue, EpilogueError, WeightSource
from fuseline_server.errors import InvalidRequest, StartupError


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
    path: Path | None = None
    """The file that it is read from, unless it is being uploaded."""
    notes: Sequence[str] = ()
    """What the operator is warned of."""

    def check_epilogue(self) -> None:
        """It needs no device, so `--check` and an upload's header can be refused by it."""
        try:
            uses_input = Epilogue(self.epilogue, tuple(self.vectors)).uses_input
        except EpilogueError as error:
            raise InvalidRequest(str(error)) from None
        outputs, inputs = self.weight.shape
        if uses_input and outputs != inputs:
            raise InvalidRequest(f"the epilogue uses x, which needs in = out; got {inputs} in, {outputs} out")


@contextmanager
def refusing(where: str = "") -> Iterator[None]:
    """Turn a refusal by the readers, the epilogue parser or the name rule into a failed start."""
    try:
        yield
    except (ValueError, InvalidRequest) as error:
        raise StartupError(f"{where}: {error}" if where else str(error)) from error

"""A layer on disk, as the engine takes it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from fuseline.checkpoints import Matrix, StoredLayer
from fuseline_kernels import Epilogue
from fuseline_kernels.weights import bias_vector, feature_vector
from fuseline_server.catalog.spec import LayerSpec, Origin
from fuseline_server.errors import InvalidRequest, StartupError
from fuseline_server.names import check_name


@dataclass(frozen=True, kw_only=True)
class FileLayer(LayerSpec):
    """A `LayerSpec`, with what the operator is told about it."""

    path: Path
    notes: Sequence[str] = ()

    @classmethod
    def of(
        cls, layer: StoredLayer, origin: Origin, epilogue: str = "y", precision: str = "high"
    ) -> "FileLayer":
        """Refuse here whatever needs no device to see, so that `--check` sees it too."""
        check_name(layer.name)
        outputs, inputs = layer.weight.shape
        if Epilogue(epilogue, tuple(layer.vectors)).uses_input and outputs != inputs:
            raise InvalidRequest(f"the epilogue uses x, which needs in = out; got {inputs} in, {outputs} out")
        return cls(
            name=layer.name,
            weight=_FileWeight(layer.weight),
            bias=None if layer.bias is None else bias_vector(torch.from_numpy(layer.bias), outputs),
            vectors={
                name: feature_vector(f"the vector {name!r}", torch.from_numpy(vector), outputs)
                for name, vector in layer.vectors.items()
            },
            epilogue=epilogue,
            precision=precision,
            origin=origin,
            path=layer.path,
            notes=layer.notes,
        )


class _FileWeight:
    def __init__(self, matrix: Matrix) -> None:
        self._matrix = matrix
        self.shape = matrix.shape
        self.dtype: torch.dtype = getattr(torch, matrix.dtype.name)

    def rows(self, start: int, stop: int) -> torch.Tensor:
        # torch does not know NumPy's bfloat16, so every dtype crosses as bytes.
        return torch.from_numpy(self._matrix[start:stop].view(np.uint8)).view(self.dtype)


@contextmanager
def refusing(where: str = "") -> Iterator[None]:
    """Turn a refusal by the readers, the epilogue parser or the name rule into a failed start."""
    try:
        yield
    except (ValueError, InvalidRequest) as error:
        raise StartupError(f"{where}: {error}" if where else str(error)) from error

"""Tensors whose numbers are not the matrix's own: sparse, packed or quantised. None is decoded."""

from collections.abc import Iterable

from fuseline.checkpoints.checkpoint import Checkpoint
from fuseline.checkpoints.errors import CheckpointError
from fuseline.checkpoints.tensor import StoredTensor

_SPARSE_VALUES = {"data", "values", "vals", "compressed"}
_SPARSE_LAYOUTS = {"indptr", "crow_indices", "ccol_indices", "bitmask"}
_SPARSE_PLACES = {"indices", "coords", "col", "cols"}
_CODE_TYPES = ("int", "uint", "qint", "quint", "float8", "float6_", "float4")

_REMEDIES = {"sparse": "save it as a dense matrix", "quantised": "dequantise it to float16 or wider"}


def encoding(checkpoint: Checkpoint, tensor: StoredTensor) -> str | None:
    if tensor.dtype.startswith("sparse") or _holds_nonzeros(checkpoint, tensor):
        return "sparse"
    # bitsandbytes may pack its 4-bit codes into any type, and keeps their key under the weight's name.
    if checkpoint.modules.get(tensor.name, {}).keys() & {"absmax", "quant_map", "quant_state"}:
        return "quantised"
    if len(tensor.shape) < 2 or not tensor.dtype.startswith(_CODE_TYPES):
        return None
    # Integers are their own numbers where nothing could be their scale, and no model calls them a weight.
    is_bare = tensor.is_main or "weight" not in tensor.name
    if tensor.is_integer and is_bare and not any(t.is_floating for t in checkpoint.tensors.values()):
        return None
    return "quantised"


def refuse_encoded(checkpoint: Checkpoint, tensors: Iterable[StoredTensor]) -> None:
    for tensor in tensors:
        if kind := encoding(checkpoint, tensor):
            problem = f"{tensor} holds a {kind} matrix's codes, not its numbers; {_REMEDIES[kind]} first"
            raise CheckpointError(checkpoint.path, problem)


def _holds_nonzeros(checkpoint: Checkpoint, tensor: StoredTensor) -> bool:
    """Whether its neighbours say where each value goes, as SciPy's and torch's arrays do."""
    beside = checkpoint.modules[tensor.module]
    return tensor.role in _SPARSE_VALUES and (
        bool(beside.keys() & _SPARSE_LAYOUTS)
        or beside.keys() >= {"format", "shape"}
        or any(beside[role].size >= tensor.size for role in beside.keys() & _SPARSE_PLACES)
    )

"""One uploaded layer as a safetensors file. docs/layers.md documents the format."""

import hashlib
import json
import re
import struct
from pathlib import Path
from typing import IO

import torch
from safetensors import safe_open

from fuseline.checkpoints import CheckpointError, open_checkpoint, pick_layer
from fuseline.checkpoints.errors import reading
from fuseline_kernels.weights import Weights
from fuseline_server.catalog.file_layer import FileLayer, refusing
from fuseline_server.catalog.spec import LayerSpec, Origin

FORMAT = 1
SUFFIX = ".safetensors"

_FORMAT_KEY = "fuseline_format"
_VECTOR_PREFIX = "vectors."
_DTYPE_CODES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def file_name(layer_name: str) -> str:
    """The hash keeps names apart, also where the file system ignores case. The rest is for people."""
    readable = re.sub(r"^\.|[^A-Za-z0-9_.-]", "_", layer_name)[:100]
    return f"{readable}-{hashlib.sha256(layer_name.encode()).hexdigest()[:16]}{SUFFIX}"


def write_layer(spec: LayerSpec, stream: IO[bytes]) -> None:
    """Write block by block: the safetensors library can only save tensors that are whole in memory."""
    weights = Weights(spec.weight)
    outputs, inputs = weights.out_features, weights.in_features
    vectors = {_VECTOR_PREFIX + name: vector for name, vector in spec.vectors.items()}
    if spec.bias is not None:
        vectors["bias"] = spec.bias

    metadata = {
        _FORMAT_KEY: str(FORMAT),
        "name": spec.name,
        "epilogue": spec.epilogue,
        "precision": spec.precision,
    }
    header: dict[str, object] = {"__metadata__": metadata}
    # The weight goes last, where an odd count of 16-bit elements cannot misalign anything.
    layout = [
        *((name, torch.float32, [outputs]) for name in vectors),
        ("weight", weights.dtype, [outputs, inputs]),
    ]
    end = 0
    for name, dtype, shape in layout:
        start, end = end, end + torch.Size(shape).numel() * dtype.itemsize
        header[name] = {"dtype": _DTYPE_CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    stream.write(struct.pack("<Q", len(text)) + text)
    for vector in vectors.values():
        _write_tensor(vector.float().reshape(-1).expand(outputs), stream)
    for _, block in weights.blocks(torch.device("cpu")):
        _write_tensor(block, stream)


def read_layer(path: Path) -> FileLayer:
    """Raises `StartupError` for a file that this release did not, or could not, have written."""
    with refusing():
        name, epilogue, precision = _read_metadata(path)
        checkpoint = open_checkpoint(path)
        vectors = {
            key.removeprefix(_VECTOR_PREFIX): key
            for key in checkpoint.tensors
            if key.startswith(_VECTOR_PREFIX)
        }
        bias = "bias" if "bias" in checkpoint.tensors else None
        layer = pick_layer(checkpoint, name, weight="weight", bias=bias, vectors=vectors, transpose=False)
    with refusing(str(path)):
        return FileLayer.of(layer, Origin.UPLOAD, epilogue, precision)


def _write_tensor(tensor: torch.Tensor, stream: IO[bytes]) -> None:
    # A lone element counts as contiguous whatever its stride, which a view as bytes refuses.
    flat = tensor.cpu().contiguous().as_strided((tensor.numel(),), (1,))
    stream.write(flat.view(torch.uint8).numpy().data)


def _read_metadata(path: Path) -> tuple[str, str, str]:
    with reading(path):
        with safe_open(path, framework="numpy") as reader:
            metadata = reader.metadata() or {}
        if _FORMAT_KEY not in metadata:
            raise CheckpointError(
                path, "is not an uploaded layer; keep other weight files out of --state-dir"
            )
        if metadata[_FORMAT_KEY] != str(FORMAT):
            raise CheckpointError(
                path,
                f"has state format {metadata[_FORMAT_KEY]}, and this release reads format {FORMAT}; "
                "run the newer release that wrote it, or move it away and upload the layer again",
            )
        # Under another file name, the layer would outlive its own deletion.
        if path.name != (expected := file_name(metadata["name"])):
            raise CheckpointError(
                path, f"holds the layer {metadata['name']!r}, so it must be called {expected}"
            )
        return metadata["name"], metadata["epilogue"], metadata["precision"]

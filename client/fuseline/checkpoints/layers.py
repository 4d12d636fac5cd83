"""Which tensors of a checkpoint make a layer: found by their names, or picked by the user."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fuseline.checkpoints.checkpoint import Checkpoint, is_weight_file, locate, open_checkpoint
from fuseline.checkpoints.errors import CheckpointError, some, suggestion
from fuseline.checkpoints.matrix import Matrix
from fuseline.checkpoints.tensor import StoredTensor

Vector = NDArray[np.float32]

# The last part of a weight's name, and of its bias's: torch's, then scikit-learn's.
_BIAS_OF = {"weight": "bias", "coef_": "intercept_", "coef": "intercept"}

_TRANSPOSE = "`transpose: true` in a config, or `fuseline put --transpose`"


@dataclass(frozen=True)
class StoredLayer:
    """A layer whose weight is still in its file. The bias and vectors are float32 `[out]`."""

    name: str
    path: Path
    weight: Matrix
    bias: Vector | None = None
    vectors: Mapping[str, Vector] = field(default_factory=dict)
    #: A tensor that is named like this weight's bias, but was not asked for.
    unused_bias: str | None = None


@dataclass(frozen=True)
class _Pair:
    weight: StoredTensor
    bias: StoredTensor | None

    @property
    def is_linear(self) -> bool:
        """Whether these make a linear layer, and not a norm or a convolution."""
        weight, bias = self.weight, self.bias
        if not weight.size or len(weight.shape) not in (1, 2):
            return False
        if len(weight.shape) == 2:
            return bias is None or bias.shape != weight.shape or weight.is_vector
        # A 1-D `coef_` is a regression with one target. A 1-D `weight` is more often a norm's gain.
        if weight.name == "weight":
            return bias is not None and bias.size == 1 < weight.size
        return not weight.name.endswith(".weight")

    @property
    def stored_transposed(self) -> bool:
        shape = self.weight.shape
        return (
            self.bias is not None
            and len(shape) == 2
            and shape[0] != shape[1]
            and self.bias.shape == shape[1:]
        )

    @property
    def fits_either_way(self) -> bool:
        shape = self.weight.shape
        return self.bias is not None and len(shape) == 2 and shape[0] == shape[1]


def discover_layers(
    checkpoints: Sequence[Checkpoint], only: Sequence[str] = (), *, transpose: bool | None = None
) -> list[StoredLayer]:
    """Return the plain linear layers of some checkpoints, or those whose name matches a glob in `only`.

    With `transpose` unset, a file that shows signs of `[in, out]` storage is refused.
    """
    found = [(checkpoint, _pairs(checkpoint)) for checkpoint in checkpoints]
    for checkpoint, pairs in found:
        if not pairs:
            raise _no_layer(checkpoint)
    names = [name for _, pairs in found for name in pairs]
    for glob in only:
        if found and not any(_matches(name, glob) for name in names):
            problem = f"no layer matches --only {glob!r}{suggestion(glob, names)}"
            raise CheckpointError(checkpoints[0].path, problem)
    layers = []
    for checkpoint, pairs in found:
        chosen = {
            name: pair for name, pair in pairs.items() if not only or any(_matches(name, g) for g in only)
        }
        if transpose is None:
            _refuse_unknown_orientation(checkpoint, list(chosen.values()))
        for name, pair in chosen.items():
            _refuse_parted_bias(checkpoint, pair, checkpoints)
            weight = Matrix(pair.weight, transpose=bool(transpose))
            bias = None if pair.bias is None else _vector(pair.bias, weight, "the bias")
            layers.append(StoredLayer(name, checkpoint.path, weight, bias))
    return layers


def pick_layer(
    checkpoint: Checkpoint,
    name: str,
    *,
    weight: str | None = None,
    bias: str | Literal[False] | None = None,
    vectors: Mapping[str, str] | None = None,
    transpose: bool | None = None,
    folder: Path = Path(),
) -> StoredLayer:
    """Assemble the layer `name` from the given tensors.

    Without `weight`, it is the checkpoint's layer of that name, or else its only one, with its own bias
    unless `bias` is False. The bias and each vector is a tensor's name, a number, or a file that holds
    one array, relative to `folder`.
    """
    pair = _default_pair(checkpoint, name) if weight is None else _pair(checkpoint, checkpoint.tensor(weight))
    if transpose is None:
        _refuse_unknown_orientation(checkpoint, [pair])
    matrix = Matrix(pair.weight, transpose=bool(transpose))

    def resolve(source: str, role: str) -> Vector:
        if source not in checkpoint.tensors:
            if is_weight_file(source):
                return _vector(_sole_tensor(locate(source, folder)), matrix, role)
            with suppress(ValueError):
                return np.full(len(matrix), float(source), np.float32)
        return _vector(checkpoint.tensor(source), matrix, role)

    own_bias = None if pair.bias is None else pair.bias.name
    if bias is None and weight is None:
        bias = own_bias
    return StoredLayer(
        name,
        checkpoint.path,
        matrix,
        resolve(bias, "the bias") if isinstance(bias, str) else None,
        {key: resolve(source, f"the vector {key!r}") for key, source in (vectors or {}).items()},
        unused_bias=own_bias if bias is None else None,
    )


def _matches(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)


def _pair(checkpoint: Checkpoint, weight: StoredTensor) -> _Pair:
    prefix, dot, last = weight.name.rpartition(".")
    return _Pair(weight, checkpoint.tensors.get(prefix + dot + _BIAS_OF[last]) if last in _BIAS_OF else None)


def _pairs(checkpoint: Checkpoint) -> dict[str, _Pair]:
    floating = [tensor for tensor in checkpoint.tensors.values() if tensor.is_floating]
    pairs = {}
    for tensor in floating:
        prefix, _, last = tensor.name.rpartition(".")
        if last in _BIAS_OF and (pair := _pair(checkpoint, tensor)).is_linear:
            pairs[prefix or checkpoint.stem] = pair
    if not pairs and len(floating) == 1 and len(floating[0].shape) in (1, 2):
        # Beside a larger array, such as a quantised weight, it is that array's bias or scale.
        largest = max(tensor.size for tensor in checkpoint.tensors.values())
        if floating[0].size == largest:
            pairs[checkpoint.stem] = _Pair(floating[0], None)
    return pairs


def _default_pair(checkpoint: Checkpoint, name: str) -> _Pair:
    pairs = _pairs(checkpoint)
    if not pairs:
        raise _no_layer(checkpoint)
    if name in pairs:
        return pairs[name]
    if len(pairs) > 1:
        weights = some(pair.weight.name for pair in pairs.values())
        problem = f"holds {len(pairs)} layers and none is called {name!r}; name its `weight`: {weights}"
        raise CheckpointError(checkpoint.path, problem)
    return next(iter(pairs.values()))


def _sole_tensor(path: Path) -> StoredTensor:
    tensors = open_checkpoint(path).tensors
    if len(tensors) != 1:
        raise CheckpointError(path, f"holds {len(tensors)} tensors; a bias or vector's file must hold one")
    return next(iter(tensors.values()))


def _no_layer(checkpoint: Checkpoint) -> CheckpointError:
    tensors = checkpoint.tensors.values()
    held = f"it holds {some(map(str, tensors))}" if tensors else "it holds no tensors"
    if any(tensor.is_floating and len(tensor.shape) == 2 for tensor in tensors):
        advice = "name the `weight` and `bias` in a config, or to `fuseline put`"
        return CheckpointError(checkpoint.path, f"has no matrix called NAME.weight; {advice}: {held}")
    return CheckpointError(checkpoint.path, f"has no float64, float32, float16 or bfloat16 matrix: {held}")


def _refuse_parted_bias(checkpoint: Checkpoint, pair: _Pair, checkpoints: Sequence[Checkpoint]) -> None:
    """Shards that are named one by one, as by `model/*.safetensors`, may part a weight from its bias."""
    for other in checkpoints if pair.bias is None else ():
        if pair.weight.name not in other.tensors and (bias := _pair(other, pair.weight).bias):
            raise CheckpointError(
                checkpoint.path,
                f"has {pair.weight.name!r}, but {bias.name!r} is in {other.path}; "
                "name the folder of a sharded model, not its shards",
            )


def _refuse_unknown_orientation(checkpoint: Checkpoint, chosen: Sequence[_Pair]) -> None:
    """A square matrix passes every shape check either way round, so its file must vouch for it."""
    if not any(pair.stored_transposed or pair.fits_either_way for pair in chosen):
        return
    pairs = _pairs(checkpoint)
    witness = next((pair for pair in (*chosen, *pairs.values()) if pair.stored_transposed), None)
    if witness is None:
        return
    safe = [name for name, pair in pairs.items() if not (pair.stored_transposed or pair.fits_either_way)]
    raise CheckpointError(
        checkpoint.path,
        f"stores its matrices [in, out], as GPT-2 does: "
        f"{witness.bias} fits the wrong axis of {witness.weight}. "
        f"Load such layers, the square ones too, with {_TRANSPOSE}; "
        f"or pick the others with --only{f' ({some(safe)})' if safe else ''}",
    )


def _vector(tensor: StoredTensor, weight: Matrix, role: str) -> Vector:
    outputs, inputs = weight.shape
    if tensor.is_vector and tensor.size in (1, outputs):
        return np.broadcast_to(tensor.read_vector(), outputs).copy()
    hint = f"; it fits the other axis, so check {_TRANSPOSE}" if tensor.shape == (inputs,) else ""
    raise CheckpointError(
        tensor.file.path,
        f"{role} {tensor} does not fit a weight of {outputs} outputs and {inputs} inputs: "
        f"expected [{outputs}] or a scalar{hint}",
    )

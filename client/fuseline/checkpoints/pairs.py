"""Which tensors of a checkpoint are a layer's weight and bias, by their names and shapes."""

import re
from dataclasses import dataclass

from fuseline.checkpoints.checkpoint import Checkpoint
from fuseline.checkpoints.encodings import encoding, refuse_encoded
from fuseline.checkpoints.errors import CheckpointError, some
from fuseline.checkpoints.tensor import StoredTensor

# The last part of a weight's name, and of its bias's: torch's, then scikit-learn's.
_BIASES_OF = {"weight": ("bias",), "coef_": ("intercept_", "intercept"), "coef": ("intercept", "intercept_")}


@dataclass(frozen=True)
class Pair:
    weight: StoredTensor
    bias: StoredTensor | None

    @classmethod
    def of(cls, checkpoint: Checkpoint, weight: StoredTensor) -> "Pair":
        beside = checkpoint.modules.get(weight.module, {})
        biases = (beside[role] for role in _BIASES_OF.get(weight.role, ()) if role in beside)
        return cls(weight, next(biases, None))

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


def find_pairs(checkpoint: Checkpoint) -> dict[str, Pair]:
    """The layers that need no config, by name."""
    tensors = checkpoint.tensors.values()
    pairs = {}
    for tensor in tensors:
        is_weight = tensor.role in _BIASES_OF and tensor.is_floating and not encoding(checkpoint, tensor)
        if is_weight and (pair := Pair.of(checkpoint, tensor)).is_linear:
            pairs[tensor.module or checkpoint.stem] = pair
    if not pairs and (lone := _lone_array(checkpoint)) and len(lone.shape) in (1, 2):
        pairs[checkpoint.stem] = Pair(lone, None)
    return pairs


def _lone_array(checkpoint: Checkpoint) -> StoredTensor | None:
    """The one array that a file is about, whatever ids or labels are beside it."""
    tensors = checkpoint.tensors.values()
    found = (
        [tensor for tensor in tensors if tensor.is_main]
        or [tensor for tensor in tensors if tensor.is_floating]
        or [tensor for tensor in tensors if tensor.is_integer and len(tensor.shape) == 2]
    )
    if len(found) != 1 or not found[0].is_real or encoding(checkpoint, lone := found[0]):
        return None
    # Beside a larger array it is that one's bias or scale, and with an index for each value it is sparse.
    others = (tensor for tensor in tensors if tensor is not lone and not lone.is_main)
    return None if any(other.size + other.is_integer > lone.size for other in others) else lone


def sole_array(checkpoint: Checkpoint) -> StoredTensor:
    """The array of a file that is given as a bias, a vector or an input."""
    tensors = list(checkpoint.tensors.values())
    found = [tensor for tensor in tensors if tensor.is_main] or tensors
    # An input may be integers of any shape, so a lone array of them is never taken for codes.
    refuse_encoded(checkpoint, (tensor for tensor in found if not tensor.is_integer))
    if len(found) != 1:
        raise CheckpointError(checkpoint.path, f"holds {len(found)} arrays; expected one alone")
    found[0].check_real()
    return found[0]


def named_pair(checkpoint: Checkpoint, name: str) -> Pair:
    """The layer that `name` stands for. Only a name that is nowhere in the file may take its only layer."""
    pairs = find_pairs(checkpoint)
    if name in pairs and pairs[name].weight.module == name:
        return pairs[name]
    pattern = re.compile(rf"(^|[./]){re.escape(name)}($|[._/:])", re.IGNORECASE)
    named = [tensor for tensor in checkpoint.tensors.values() if pattern.search(tensor.name)]
    pair = pairs.get(name) or (next(iter(pairs.values())) if len(pairs) == 1 else None)
    if pair and (not named or [t for t in named if t is pair.weight or not t.is_vector] == [pair.weight]):
        return pair
    refuse_encoded(checkpoint, named)
    if not pairs:
        raise no_layer(checkpoint)
    if named:
        problem = f"has no layer called {name!r}; name its `weight`, perhaps one of {some(map(str, named))}"
    else:
        weights = some(pair.weight.name for pair in pairs.values())
        problem = f"holds {len(pairs)} layers and none is called {name!r}; name its `weight`: {weights}"
    raise CheckpointError(checkpoint.path, problem)


def no_layer(checkpoint: Checkpoint) -> CheckpointError:
    tensors = checkpoint.tensors.values()
    largest = max((tensor.size for tensor in tensors if tensor.is_floating), default=0)
    # A small integer matrix beside floats is more likely ids than codes, unless it is called a weight.
    likely = (t for t in tensors if not t.is_integer or t.size >= largest or "weight" in t.name)
    refuse_encoded(checkpoint, sorted(likely, key=lambda tensor: tensor.is_integer))
    held = f"it holds {some(map(str, tensors))}" if tensors else "it holds no tensors"
    if any(tensor.is_floating and len(tensor.shape) in (1, 2) for tensor in tensors):
        advice = "name the `weight` and `bias` in a config, or to `fuseline put`"
        return CheckpointError(checkpoint.path, f"has no matrix called NAME.weight; {advice}: {held}")
    return CheckpointError(checkpoint.path, f"has no float64, float32, float16 or bfloat16 matrix: {held}")

"""Callers' arrays, tensors and lists to NumPy and back. torch is used only if the caller has imported it."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from fuseline import _codec as codec
from fuseline._codec import Array
from fuseline.errors import InvalidArgumentError

Work: TypeAlias = Callable[[], Any]

_QUICK_ELEMENTS = 1 << 16


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def fit_gpu_staging(x: Any, out: Any) -> bool:
    """Whether both are plain tensors on one GPU, and `x` of a served type."""
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and all(
            type(value) in (torch.Tensor, torch.nn.Parameter)
            and value.is_cuda
            and value.layout == torch.strided
            and not value.is_nested
            and value.device == x.device
            for value in ([x] if out is None else [x, out])
        )
        and x.dtype in (torch.float32, torch.float16, torch.bfloat16)
    )


def slow_copies(x: Any, out: Any) -> Callable[[Work], Work] | None:
    """None if converting these can only be quick. Else it wraps such work, so that any thread can do it."""
    given = [x] if out is None else [x, out]
    on_gpu = [value.device for value in given if is_tensor(value) and value.is_cuda]
    if on_gpu:
        cuda = sys.modules["torch"].cuda
        stream = cuda.current_stream(on_gpu[0])

        def on_callers_stream(work: Work) -> Any:
            if cuda.current_stream(on_gpu[0]) == stream:  # asking costs far less than entering it
                return work()
            with cuda.stream(stream):
                return work()

        return lambda work: partial(on_callers_stream, work)
    if all(isinstance(value, np.ndarray) and value.flags.c_contiguous for value in given) and not (
        out is not None and (np.may_share_memory(x, out) or not out.dtype.isnative)
    ):
        return None
    small = all(hasattr(value, "shape") and math.prod(value.shape) <= _QUICK_ELEMENTS for value in given)
    return None if small else lambda work: work


def refuse_sparse(value: Any, what: str) -> None:
    if hasattr(type(value), "toarray") or (is_tensor(value) and "sparse" in str(value.layout)):
        raise InvalidArgumentError(f"expected {what} to be dense. Sparse arrays need toarray() or to_dense()")


def to_numpy(value: Any, what: str) -> Array:
    """`value` as an array of real numbers, sharing its memory where it can."""
    refuse_sparse(value, what)
    try:
        array = _tensor_to_numpy(value) if is_tensor(value) else np.asarray(value)
        if (
            array.dtype == object
            and array.ndim
            and isinstance(array.flat[0] if array.size else None, list | np.ndarray)
        ):
            array = np.array(array.tolist())  # a pandas or Arrow column, with a vector in each cell
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"expected {what} to be an array of real numbers: {error}") from error
    if array.dtype.kind not in "fiub" and not np.can_cast(array.dtype, codec.FLOAT32):
        got = type(value).__name__ if array.dtype == object and not array.ndim else array.dtype.name
        raise InvalidArgumentError(f"expected {what} to be an array of real numbers, got {got}")
    return array


def _tensor_to_numpy(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        bits: Array = tensor.detach().resolve_neg().view(torch.int16).numpy(force=True)
        return bits.view(codec.BFLOAT16)
    if tensor.is_floating_point() and tensor.itemsize == 1:  # float8, which torch cannot hand to NumPy
        tensor = tensor.float()
    array: Array = tensor.numpy(force=True)
    return array


def to_tensor(array: Array) -> Any:
    """A CPU tensor that shares the array's memory."""
    torch = sys.modules["torch"]
    if array.dtype == codec.BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def empty_beside(tensor: Any, shape: tuple[int, int], dtype: np.dtype[Any]) -> Any:
    """A tensor on the same device."""
    return tensor.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype.name))


def may_share_memory(first: Any, second: Any) -> bool:
    """For tensors on one device."""
    one, other = first.untyped_storage(), second.untyped_storage()
    return bool(-one.nbytes() < one.data_ptr() - other.data_ptr() < other.nbytes())


def write_tensor(out: Any, values: Any) -> None:
    with sys.modules["torch"].inference_mode():  # which the caller's thread may be in, and this one not
        out.copy_(values)


def wire_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type that numbers of this type travel as."""
    if dtype in codec.FLOAT_TYPES:
        return dtype
    native = dtype.newbyteorder("=")
    return native if native in codec.FLOAT_TYPES else codec.FLOAT32


def float_dtype(dtype: Any, what: str) -> np.dtype[Any]:
    """One of the three served types, given as a name, a NumPy type or a torch type."""
    name = str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype
    try:
        found: np.dtype[Any] = np.dtype(name).newbyteorder("=")
        if found in codec.FLOAT_TYPES:
            return found
        name = found.name
    except (TypeError, ValueError, SyntaxError):  # NumPy parses a name with commas as fields
        pass
    raise InvalidArgumentError(f"expected {what} to be float32, float16 or bfloat16, got {name}")

"""`FusedLinear`: a resident layer as a torch module."""

import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor, nn

from . import cpu, cuda
from .epilogue import Epilogue
from .native import resolve_device
from .plan import FEW_ROWS
from .weights import DTYPES, Weights, WeightSource, bias_vector, feature_vector, module_parameters

MAX_TOP_K = 2048
_SCORE_ELEMENTS = {"cuda": 2**27, "cpu": 2**23}  # top_k ranks this many scores at a time, or one tile of rows
_Function = TypeVar("_Function", bound=Callable[..., Any])


def check_input(name: str, tensor: Tensor, device: torch.device | None) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch tensor, got {type(tensor).__name__}")
    if tensor.dtype not in DTYPES:
        raise ValueError(f"{name} must be float32, float16 or bfloat16, got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the weights are on {device}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            f"{name} requires gradients, and Fuseline's kernels are for inference only; "
            "call them under torch.no_grad() or torch.inference_mode()"
        )


class FusedLinear(nn.Module):
    """`epilogue(x·Wᵀ + bias)`, for inference. The parameters are copied; the weight's device is the default.

    `precision="high"` gives float32 accuracy. `"fast"` keeps two bytes a weight and has TF32's error.
    Calls are asynchronous, on the current stream. A row's bits depend on its values and on whether
    its request has more than `FEW_ROWS` rows: pass `total_rows` when `x` is a part of a request, or
    several requests together.
    """

    def __init__(
        self,
        weight: Tensor | WeightSource,
        bias: Tensor | float | None = None,
        epilogue: str = "y",
        vectors: Mapping[str, Tensor] | None = None,
        precision: str = "high",
        *,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if precision not in ("high", "fast"):
            raise ValueError(f"the precision must be 'high' or 'fast', got {precision!r}")
        weights = Weights(weight)
        self.out_features, self.in_features = weights.out_features, weights.in_features
        self.epilogue, self.precision = epilogue, precision
        self._epilogue = Epilogue(epilogue, vectors or ())
        if self._epilogue.uses_input and self.in_features != self.out_features:
            raise ValueError(
                f"the epilogue reads x, which needs in = out, but in is {self.in_features} "
                f"and out is {self.out_features}"
            )
        default_device = weight.device if isinstance(weight, Tensor) else "cpu"
        self._load(weights, bias, vectors or {}, resolve_device(default_device if device is None else device))

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear | nn.Embedding,
        epilogue: str = "y",
        vectors: Mapping[str, Tensor] | None = None,
        precision: str = "high",
    ) -> Self:
        """A plain `nn.Linear`'s twin, or the head that is tied to an `nn.Embedding`."""
        return cls(*module_parameters(linear), epilogue, vectors, precision)

    @property
    def dtype(self) -> torch.dtype:
        """The type that the weights came in."""
        return self._layer.dtype

    @property
    def resident_bytes(self) -> int:
        return self._layer.weight_bytes + sum(vector.nbytes for vector in self._feature_vectors().values())

    def forward(
        self,
        x: Tensor,
        *,
        dtype: torch.dtype | None = None,
        out: Tensor | None = None,
        total_rows: int | None = None,
    ) -> Tensor:
        """(..., in) to (..., out), in `x`'s type unless `dtype` or `out` has another."""
        return self._run(x, dtype, out, total_rows, fused=True)

    def product(
        self,
        x: Tensor,
        *,
        dtype: torch.dtype | None = None,
        out: Tensor | None = None,
        total_rows: int | None = None,
    ) -> Tensor:
        """x·Wᵀ alone, with no bias and no epilogue."""
        return self._run(x, dtype, out, total_rows, fused=False)

    def top_k(self, x: Tensor, k: int, *, total_rows: int | None = None) -> tuple[Tensor, Tensor]:
        """Each row's `k` largest float32 outputs, descending, and their int64 indices.

        Ties go to the lower index, and NaN ranks last.
        """
        return _uncompiled(self._top_k)(x, k, total_rows)

    def _top_k(self, x: Tensor, k: int, total_rows: int | None) -> tuple[Tensor, Tensor]:
        rows, few_rows = self._rows(x, total_rows)
        k = operator.index(k)
        if not 1 <= k <= min(self.out_features, MAX_TOP_K):
            raise ValueError(f"k must be from 1 to min(out = {self.out_features}, {MAX_TOP_K}), got {k}")
        values = rows.new_empty(len(rows), k, dtype=torch.float32)
        indices = torch.empty_like(values, dtype=torch.int64)
        select_top = cuda.select_top if x.is_cuda else cpu.select_top
        step = max(1, _SCORE_ELEMENTS[self.device.type] // self.out_features)
        if not x.is_cuda:
            step = cpu.BLOCK_ROWS[few_rows] * max(1, step // cpu.BLOCK_ROWS[few_rows])
        elif step > FEW_ROWS:
            step -= step % FEW_ROWS  # whole tiles
        workspace = values.new_empty(min(step, len(rows)), self.out_features)
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            scores = workspace[: len(rows) - start]
            self._layer.run(rows[part], scores, few_rows, True)
            select_top(scores, values[part], indices[part])
        return values.view(*x.shape[:-1], k), indices.view(*x.shape[:-1], k)

    def bind(
        self, x: Tensor, out: Tensor, workspace: Tensor, *, fused: bool = True, total_rows: int | None = None
    ) -> Callable[[], object]:
        """`forward` (or `product`, if not `fused`) from one fixed matrix to another, checked once, here.

        On a GPU, with `workspace` large enough, each call is one native launch on the stream that is
        current now. The function keeps the weights and the tensors alive; keep the tensors apart.
        """
        rows, few_rows = self._rows(x, total_rows)
        if not _share_memory(rows, x):
            raise ValueError(f"x must be a matrix, or viewable as one, got strides {list(x.stride())}")
        self._check_out(out, (len(rows), self.out_features), None)
        launch = None
        if isinstance(self._layer, cuda.CudaLayer):
            launch = self._layer.bind(rows, out, workspace, few_rows, fused)
        return launch or partial(self._run, rows, None, out, total_rows, fused)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"epilogue={self.epilogue!r}, precision={self.precision!r}"
        )

    def _rows(self, x: Tensor, total_rows: int | None) -> tuple[Tensor, bool]:
        check_input("x", x, self.device)
        if x.ndim == 0 or x.shape[-1] != self.in_features:
            raise ValueError(f"x must have shape [..., {self.in_features}], got {list(x.shape)}")
        rows = x if x.ndim == 2 else x.reshape(-1, self.in_features)
        return rows, bool((rows.shape[0] if total_rows is None else total_rows) <= FEW_ROWS)

    def _run(
        self, x: Tensor, dtype: torch.dtype | None, out: Tensor | None, total_rows: int | None, fused: bool
    ) -> Tensor:
        rows, few_rows = self._rows(x, total_rows)
        shape = (*x.shape[:-1], self.out_features)
        if out is not None:
            self._check_out(out, shape, dtype)
            if fused and self._epilogue.uses_input and _uncompiled(_share_memory)(rows, out):
                rows = rows.clone()
        elif dtype is None or dtype in DTYPES:
            out = x.new_empty(shape, dtype=dtype)
        else:
            raise ValueError(f"dtype must be float32, float16 or bfloat16, got {dtype}")
        if rows.shape[0]:
            self._layer.run(rows, out if out.ndim == 2 else out.view(-1, self.out_features), few_rows, fused)
        return out

    def _check_out(self, out: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None) -> None:
        check_input("out", out, self.device)
        if out.shape != shape or not out.is_contiguous():
            raise ValueError(
                f"out must be contiguous with shape {list(shape)}, "
                f"got shape {list(out.shape)} and strides {list(out.stride())}"
            )
        if dtype not in (None, out.dtype):
            raise ValueError(f"dtype is {dtype}, but out is {out.dtype}")

    def _load(
        self,
        weights: Weights,
        bias: Tensor | float | None,
        vectors: Mapping[str, Tensor],
        device: torch.device,
    ) -> None:
        size = self.out_features
        checked = {
            name: feature_vector(f"the vector {name!r}", value, size) for name, value in vectors.items()
        }
        used = {name: checked[name] for name in self._epilogue.vector_names}
        scalars = {name: vector for name, vector in used.items() if len(vector) < size}
        epilogue = self._epilogue.with_constants({name: scalar.item() for name, scalar in scalars.items()})
        table = torch.empty(len(epilogue.vector_names), size, dtype=torch.float32, device=device)
        for row, name in enumerate(epilogue.vector_names):
            table[row] = used[name]
        bias = None if bias is None else bias_vector(bias, size).to(device).expand(size).contiguous()
        self._layer = (
            cpu.CpuLayer(weights, bias, table, epilogue)
            if device.type == "cpu"
            else cuda.CudaLayer(weights, bias, table, epilogue, self.precision == "fast")
        )
        self._vectors = used | dict(zip(epilogue.vector_names, table, strict=True))
        self.device = device

    def _feature_vectors(self) -> dict[str, Tensor]:
        bias = {} if self._layer.bias is None else {"bias": self._layer.bias}
        return bias | {f"vectors.{name}": vector for name, vector in self._vectors.items()}

    # The resident form differs by device, so it is kept out of the module's buffers, and these three
    # hooks convert it. Casts such as `model.half()` leave it alone: results follow the input's type.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = resolve_device(fn(torch.empty(0, device=self.device)).device)
        if device != self.device:
            self._load(Weights(self._layer), self._layer.bias, self._vectors, device)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        weight = torch.empty(self._layer.shape, dtype=self.dtype, device="cpu")
        for start, block in Weights(self._layer).blocks(weight.device):
            weight[start : start + len(block)] = block
        destination[prefix + "weight"] = weight
        for key, vector in self._feature_vectors().items():
            destination[prefix + key] = vector.to(self.device).expand(self.out_features).contiguous()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        state: dict[str, Any] = {"weight": self._layer, **self._feature_vectors()}
        given = {
            key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)
        }
        missing_keys += [prefix + key for key in state if key not in given]
        unexpected_keys += [prefix + key for key in given if key not in state]
        state.update({key: given[key] for key in state.keys() & given})
        try:
            weights = Weights(state["weight"])
            if (weights.out_features, weights.in_features) != self._layer.shape:
                raise ValueError(
                    f"expected shape {list(self._layer.shape)}, got {list(state['weight'].shape)}"
                )
            vectors = {name: state[f"vectors.{name}"] for name in self._epilogue.vector_names}
            self._load(weights, state.get("bias"), vectors, self.device)
        except ValueError as error:
            error_msgs.append(f"{prefix}weight: {error}")


def _uncompiled(function: _Function) -> _Function:
    """Hides `function` from torch.compile. As a decorator, `disable` would import the compiler: seconds."""
    return cast(_Function, torch.compiler.disable(function)) if torch.compiler.is_compiling() else function


def _share_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()

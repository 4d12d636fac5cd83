"""An accepted request, from its checks to its outcome."""

import time
from collections.abc import Sequence

import numpy as np

from fuseline_kernels import FEW_ROWS
from fuseline_server.engine.plans import Plan, Planner
from fuseline_server.engine.requests import Array, Callback, Operation, Request
from fuseline_server.errors import Cancelled, DeadlineExceeded, InvalidRequest, ServerError


class Job:
    """Made on the event loop, then the runner's until it is handed back. Only `cancel` crosses over."""

    __slots__ = (
        "callback",
        "cancelled",
        "charge",
        "compute_seconds",
        "deadline",
        "error",
        "input",
        "input_pinned",
        "input_shared",
        "out",
        "outputs",
        "plan",
        "queue_seconds",
        "rows",
        "running",
        "shape",
        "submitted",
        "taken",
    )

    def __init__(self, request: Request, planner: Planner, callback: Callback) -> None:
        x = request.input
        shape = x.shape
        if request.operation is Operation.MATVEC:
            plan = planner.plan(request, request.total_rows <= FEW_ROWS)
            if shape[:1] != (plan.in_features,) or shape[1:] not in ((), (1,)):
                raise _wrong_shape(plan, f"({plan.in_features},) or ({plan.in_features}, 1)", shape)
            rows = 1
            self.shape = (plan.width, *shape[1:])
        else:
            rows = x.size // shape[-1] if shape and shape[-1] else 0
            plan = planner.plan(request, (request.total_rows or rows) <= FEW_ROWS)
            if not shape or shape[-1] != plan.in_features:
                raise _wrong_shape(plan, f"(..., {plan.in_features})", shape)
            self.shape = (*shape[:-1], plan.width)

        self.submitted = time.monotonic()
        if request.total_rows:
            if request.total_rows < rows:
                raise InvalidRequest(f"a chunk of {rows} rows cannot be part of {request.total_rows} rows")
            for layer in plan.layers:
                layer.last_chunk_time = self.submitted

        self.plan = plan
        self.rows = rows
        self.input: Array = x.ravel().view(np.uint8)
        self.input_pinned = request.input_pinned
        self.input_shared = request.input_shared
        self.out = request.out
        self.outputs: tuple[Array, ...] = ()
        if request.out is not None or not rows:
            self.outputs = self._ready_made_outputs(request.out)
        self.deadline = request.deadline
        self.callback = callback
        self.cancelled = False
        self.error: ServerError | None = None
        self.charge = 0
        self.taken = 0
        """The rows that have been put in batches."""
        self.running = 0
        """The unfinished batches that hold some of them."""
        self.queue_seconds = 0.0
        self.compute_seconds = 0.0

    def cancel(self) -> None:
        """Drop the rows that have not started. The callback still comes."""
        self.cancelled = True

    def abandoned(self, now: float) -> bool:
        """Whether nobody wants the remaining rows; if so, `error` says why."""
        if self.error is None:
            if self.cancelled:
                self.error = Cancelled("the call was cancelled")
            elif now > self.deadline:
                self.error = DeadlineExceeded("the call's deadline passed while it waited in the queue")
        return self.error is not None

    def release(self) -> None:
        """Let go of the caller's memory and the layers, however long a transport keeps this handle."""
        del self.input, self.out, self.outputs, self.plan, self.callback

    def _ready_made_outputs(self, out: Sequence[Array] | None) -> tuple[Array, ...]:
        plan = self.plan
        expected = [self.rows * size for size in plan.output_row_sizes]
        if out is None:
            out = [np.empty(0, np.uint8)] * len(expected)
        if [part.size for part in out] != expected:
            raise InvalidRequest(
                f"an output of shape {self.shape} takes {' + '.join(map(str, expected))} bytes, "
                f"but its buffer has {' + '.join(str(part.size) for part in out)}"
            )
        try:
            return tuple(
                part.view(dtype).reshape(self.shape)
                for part, dtype in zip(out, plan.output_dtypes, strict=True)
            )
        except ValueError:
            raise InvalidRequest(f"the output's shape {self.shape} is too large") from None


def _wrong_shape(plan: Plan, expected: str, shape: tuple[int, ...]) -> InvalidRequest:
    return InvalidRequest(f"layer '{plan.name}' expects an input of shape {expected}, got {shape}")

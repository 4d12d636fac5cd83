"""The lines of the table, and the runs that each of them needs."""

import itertools
from dataclasses import dataclass
from typing import Literal

Side = Literal["fuseline", "baseline", "triton"]
Transport = Literal["grpc", "shm", "in-place"]
Style = Literal["client", "shared", "async", "stubs"]


@dataclass(frozen=True)
class Run:
    """One measurement. Only Triton has a choice of `model` and `rpc`."""

    side: Side
    workload: str
    transport: Transport
    callers: int
    style: Style
    model: str = ""
    rpc: str = ""

    def __str__(self) -> str:
        name = f"{self.workload}/{self.transport}/{self.callers}/{self.style}"
        return f"{name} {self.side} {self.model} {self.rpc}".strip()


@dataclass(frozen=True)
class Case:
    workload: str
    transport: Transport
    callers: int
    style: Style
    target: float | None = None
    """The least speed-up over Triton that is wanted."""

    def __str__(self) -> str:
        return f"{self.workload}/{self.transport}/{self.callers}/{self.style}"

    def run(self, side: Side) -> Run:
        return Run(side, self.workload, self.transport, self.callers, self.style)

    def peers(self, all_setups: bool) -> list[Run]:
        """Triton's runs. They do not depend on the case's style, since Triton may use whichever suits it."""
        transports = [self.transport]
        if self.transport == "shm" and self.workload in ("small", "matvec"):
            transports.append("grpc")  # for one row, shared memory need not be Triton's faster way
        setups = _every_setup if all_setups else _likely_setups
        return [
            Run("triton", self.workload, transport, self.callers, style, model, rpc)
            for transport in transports
            for model, rpc, style in setups(self.workload, transport, self.callers)
        ]


CASES = [
    Case("small", "grpc", 64, "async", 1.5),
    Case("small", "grpc", 64, "client", 1.2),
    Case("small", "grpc", 64, "shared", 1.2),
    Case("small", "grpc", 64, "stubs", 0.8),
    Case("small", "shm", 64, "async", 2),
    Case("small", "grpc", 1, "client"),
    Case("small", "grpc", 1, "stubs"),
    Case("small", "shm", 1, "client"),
    Case("matvec", "grpc", 32, "async", 1.5),
    Case("matvec", "shm", 32, "async", 4),
    Case("matvec", "grpc", 1, "client"),
    Case("matvec", "shm", 1, "client"),
    Case("relu_div", "grpc", 1, "client", 3.5),
    Case("relu_div", "shm", 1, "client"),
    Case("relu_div", "in-place", 1, "client"),
    Case("residual", "grpc", 1, "client", 3.5),
    Case("residual", "shm", 1, "client"),
    Case("residual", "in-place", 1, "client"),
]

# A set-up is a model, a kind of RPC and a style. Triton's "client" callers have a connection each, as
# Fuseline's stubs do.
_LIKELY = {
    ("small", "grpc", 64): "x1:unary:shared x2:unary:shared x4:unary:shared x2:unary:client x2:stream:shared",
    ("small", "shm", 64): "x2:unary:shared x2:stream:shared",
    ("small", "grpc", 1): "x1:unary:client x1:stream:client",
    ("small", "shm", 1): "x1:stream:client",
    ("matvec", "grpc", 32): "x1:unary:shared x2:unary:shared x4:unary:shared x2:unary:client",
    ("matvec", "shm", 32): "x1:unary:shared x2:unary:shared",
    ("matvec", "grpc", 1): "x1:unary:client",
    ("matvec", "shm", 1): "x1:unary:client",
}
_LIKELY_FOR_MANY_ROWS = "x1:unary:client direct:unary:client"


def _likely_setups(workload: str, transport: Transport, callers: int) -> list[tuple[str, ...]]:
    setups = _LIKELY.get((workload, transport, callers), _LIKELY_FOR_MANY_ROWS)
    return [tuple(setup.split(":")) for setup in setups.split()]


def _every_setup(_workload: str, _transport: Transport, callers: int) -> list[tuple[str, ...]]:
    if callers == 1:
        return list(itertools.product(("x1", "direct"), ("unary", "stream"), ("client",)))
    return list(itertools.product(("x1", "x2", "x4"), ("unary", "stream"), ("shared", "client")))

"""The layers that are served, and the cases that are measured on them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Workload:
    name: str
    rows: int
    in_features: int
    out_features: int
    epilogue: str | None
    """None is a plain matrix-vector product."""
    most_callers: int = 1

    @property
    def large(self) -> bool:
        """Whether its messages are large enough for malloc's settings to help."""
        return self.name != "small"

    @property
    def checked_rows(self) -> slice:
        """The rows compared with float64. Every chunk of a call holds some."""
        return slice(None, None, 16)

    def shrunk(self) -> "Workload":
        """A size that a CPU can serve."""
        columns, outputs = self.in_features // 16, self.out_features // 16
        return replace(self, rows=max(self.rows // 4, 1), in_features=columns, out_features=outputs)


WORKLOADS = {
    each.name: each
    for each in (
        Workload("small", 1, 4096, 4096, "0.5 * y + y", most_callers=64),
        Workload("matvec", 1, 1 << 20, 2048, None, most_callers=32),
        Workload("relu_div", 1024, 8192, 8192, "relu(y) / 2"),
        Workload("residual", 16384, 4096, 4096, "0.5 * y + y"),
    )
}


@dataclass(frozen=True)
class Run:
    """One measurement. `road` is grpc, stream (Triton's), shm (ordinary arrays) or in-place."""

    side: str
    workload: str
    road: str
    callers: int = 1
    setup: str = ""

    def __str__(self) -> str:
        return f"{self.workload}/{self.road}/{self.callers} {self.side} {self.setup}".strip()


@dataclass(frozen=True)
class Case:
    """A line of the table. Each of `peer_setups` is a model of Triton's and a road, with the best first."""

    workload: str
    road: str
    callers: int
    target: float | None
    peer_setups: tuple[str, ...]
    flags: str = ""
    """For Fuseline's server."""

    def __str__(self) -> str:
        return f"{self.workload}/{self.road}/{self.callers}"

    @property
    def ours(self) -> Run:
        return Run("fuseline", self.workload, self.road, self.callers, self.flags)

    @property
    def peers(self) -> list[Run]:
        pairs = [setup.split(":") for setup in self.peer_setups]
        return [Run("triton", self.workload, road, self.callers, model) for model, road in pairs]

    @property
    def floor(self) -> Run | None:
        return Run("echo", self.workload, "grpc") if (self.road, self.callers) == ("grpc", 1) else None


def _large_cases(name: str) -> Iterator[Case]:
    for road, target in (("grpc", 2.5), ("shm", 3), ("in-place", 10)):
        yield Case(name, road, 1, target, (f"pinned:{road}", f"pageable:{road}"))


_ONE_SMALL = ("x1:stream", "x1:grpc")
_MANY_SMALL = ("x4:grpc", "x4:stream", "x2:grpc", "x2:stream", "x1:grpc")
_MANY_MATVEC = ("x4:grpc", "x1:grpc")

CASES = [
    Case("small", "grpc", 1, 1.4, _ONE_SMALL),
    Case("small", "shm", 1, None, _ONE_SMALL),
    Case("small", "grpc", 64, 1.2, _MANY_SMALL),
    Case("small", "shm", 64, None, _MANY_SMALL),
    Case("matvec", "grpc", 1, 1.3, ("x1:grpc",)),
    Case("matvec", "shm", 1, 2.5, ("x1:grpc",)),
    Case("matvec", "grpc", 32, 1.5, _MANY_MATVEC),
    Case("matvec", "grpc", 32, 1.5, _MANY_MATVEC, "--front-ends 4"),
    Case("matvec", "shm", 32, 8, _MANY_MATVEC),
    Case("matvec", "in-place", 32, None, _MANY_MATVEC),
    *_large_cases("relu_div"),
    *_large_cases("residual"),
]

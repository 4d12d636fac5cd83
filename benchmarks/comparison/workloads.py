"""The layers that are served."""

from dataclasses import dataclass, replace

RESIDUAL, RELU_DIV = "0.5 * y + y", "relu(y) / 2"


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
        """Whether its messages are large enough for a tuned malloc and copy threads to help Triton."""
        return self.name != "small"

    def shrunk(self) -> "Workload":
        """A size that a CPU can serve."""
        columns, outputs = self.in_features // 16, self.out_features // 16
        return replace(self, rows=max(self.rows // 2, 1), in_features=columns, out_features=outputs)


WORKLOADS = {
    each.name: each
    for each in (
        Workload("small", 1, 4096, 4096, RESIDUAL, most_callers=64),
        Workload("matvec", 1, 1 << 20, 2048, None, most_callers=32),
        Workload("relu_div", 1024, 8192, 8192, RELU_DIV),
        Workload("residual", 16384, 4096, 4096, RESIDUAL),
    )
}

"""The comparison's table."""

from typing import Any

from benchmarks.comparison.workloads import Case, Run
from fuseline.tables import table

Figures = dict[str, Any]

_HEADINGS = (
    "case",
    "fuseline",
    "error",
    "flags",
    "triton",
    "its error",
    "its set-up",
    "ratio",
    "target",
    "echo",
)


def compare(case: Case, results: dict[Run, Figures]) -> Figures:
    """A case's figures. `results` maps each run that succeeded to its own."""
    ours = results.get(case.ours)
    best = max(
        (run for run in case.peers if run in results), key=lambda r: _speed(case, results[r]), default=None
    )
    peer = results.get(best)
    return {
        "case": str(case),
        "callers": case.callers,
        "fuseline": ours,
        "fuseline_flags": case.flags,
        "triton": peer,
        "triton_setup": best and f"{best.setup}, {best.road}",
        "echo": results.get(case.floor),
        "ratio": _speed(case, ours) / _speed(case, peer) if ours and peer else None,
        "target": case.target,
    }


def text(lines: list[Figures]) -> str:
    return table(_HEADINGS, [_cells(line) for line in lines], numbers=("fuseline", "triton", "ratio", "echo"))


def figure(result: Figures | None, callers: int) -> str:
    if result is None:
        return "-"
    return f"{result['p50_ms']:.3f} ms" if callers == 1 else f"{result['calls_per_second']:,.0f} calls/s"


def _speed(case: Case, result: Figures) -> float:
    return 1 / result["p50_ms"] if case.callers == 1 else result["calls_per_second"]


def _cells(line: Figures) -> tuple[str, ...]:
    ours, peer, ratio, target = line["fuseline"], line["triton"], line["ratio"], line["target"]
    missed = ratio is not None and target is not None and ratio < target
    return (
        line["case"],
        figure(ours, line["callers"]),
        f"{ours['error']:.1e}" if ours else "-",
        line["fuseline_flags"] or "-",
        figure(peer, line["callers"]),
        f"{peer['error']:.1e}" if peer else "-",
        line["triton_setup"] or "-",
        "-" if ratio is None else f"{ratio:.2f}",
        "-" if target is None else f"{target:g}{' MISSED' * missed}",
        figure(line["echo"], line["callers"]),
    )

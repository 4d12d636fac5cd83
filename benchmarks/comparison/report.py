"""A run's line of progress, and the comparison's table."""

import math
from collections.abc import Iterable

from benchmarks.comparison.cases import Case, Run
from benchmarks.comparison.measurement import Figures


def progress(run: Run, result: Figures) -> str:
    """A process is shown as its CPU load in cores, and then its minor page faults a call."""
    children = " ".join(map(_process, result["server_children"]))
    rows = result["server_means"].get("batch_rows", math.nan)
    return (
        f"{run}: {_score(result, run.callers)}, p99 {_milliseconds(result['p99_ms'])}, "
        f"n {result['calls']}, error {result['error']:.1e}, rows {rows:.1f}"
        f" | server {_process(result['server'])}{children and f', gateways {children}'}"
        f", caller {_process(result['caller'])}"
    )


def compare(case: Case, peers: list[Run], results: dict[Run, Figures]) -> Figures:
    """A case's figures. `results` maps each run that succeeded to its own."""

    def speed(run: Run) -> float:
        return 1 / results[run]["p50_ms"] if case.callers == 1 else results[run]["calls_per_second"]

    def best(runs: Iterable[Run]) -> Run | None:
        return max((run for run in runs if run in results), key=speed, default=None)

    def speed_up(other: Run | None) -> float | None:
        return speed(ours) / speed(other) if ours in results and other in results else None

    ours, baseline, peer = case.run("fuseline"), case.run("baseline"), best(peers)
    peer_over_grpc = best(run for run in peers if run.transport == "grpc" != case.transport)
    return {
        "case": str(case),
        "callers": case.callers,
        "fuseline": results.get(ours),
        "triton": results.get(peer),
        "triton_setup": peer and f"{peer.model} {peer.rpc} {peer.style} {peer.transport}",
        "baseline": results.get(baseline),
        "vs_triton": speed_up(peer),
        "vs_triton_over_grpc": speed_up(peer_over_grpc),
        "vs_baseline": speed_up(baseline),
        "target": case.target,
    }


def table(lines: list[Figures]) -> str:
    """A column with nothing in it is left out."""
    rows = [_cells(line) for line in lines]
    columns = [[heading, *(row[heading] for row in rows)] for heading in rows[0]]
    columns = [column for column in columns if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    padded = [
        [cell.rjust(width) if index else cell.ljust(width) for cell in column]
        for index, (column, width) in enumerate(zip(columns, widths, strict=True))
    ]
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def _cells(line: Figures) -> dict[str, str]:
    def side(name: str, owner: str) -> dict[str, str]:
        result = line[name]
        return {
            name: _score(result, line["callers"]) if result else "",
            f"{owner}p99": _milliseconds(result["p99_ms"]) if result else "",
            f"{owner}error": f"{result['error']:.1e}" if result else "",
        }

    def ratio(key: str) -> str:
        return "" if line[key] is None else f"{line[key]:.2f}"

    target = line["target"]
    missed = None not in (target, line["vs_triton"]) and line["vs_triton"] < target
    return {
        "case": line["case"],
        **side("fuseline", ""),
        **side("triton", "its "),
        "its set-up": line["triton_setup"] or "",
        "vs triton": ratio("vs_triton"),
        "target": "" if target is None else f"{'MISSED ' * missed}{target:g}",
        "vs its gRPC": ratio("vs_triton_over_grpc"),
        **side("baseline", "base "),
        "vs baseline": ratio("vs_baseline"),
    }


def _score(result: Figures, callers: int) -> str:
    return _milliseconds(result["p50_ms"]) if callers == 1 else f"{result['calls_per_second']:,.0f}/s"


def _milliseconds(value: float) -> str:
    return f"{value:,.{3 if value < 1 else 2 if value < 10 else 1}f} ms"


def _process(figures: Figures) -> str:
    return f"{figures['load']:.2f}/{figures['faults_per_call']:g}"

"""Fuseline against NVIDIA Triton Inference Server 2.51 (Python back end), array in to array out, on loopback.

    pip install --no-deps nvidia-pytriton==0.7.0 && pip install 'tritonclient[grpc]==2.75.0'
    python benchmarks/serving.py [--only 'small/*' matvec/shm/32] [--no-peer] [--json FILE] [--py-spy FILE]

A case is WORKLOAD/ROAD/CALLERS. One caller is scored by its median time, and many, in 8 processes, by calls
a second. Triton runs in the best of the set-ups tried. Error is the relative norm against float64.
The echo is grpcio alone moving the same bytes. Without a GPU the layers are shrunk, as a rehearsal.
The workloads take turns. The servers of matvec hold seven copies of its 8 GiB matrix on the GPU.
"""

import argparse
import fnmatch
import json
import os
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.comparison import report
from benchmarks.comparison.workloads import CASES, WORKLOADS, Case, Run

START_SECONDS = 120
RUN_SECONDS = 20


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", nargs="+", default=["*"], metavar="CASE", help="cases, or globs of them")
    parser.add_argument("--no-peer", action="store_true", help="leave Triton out")
    parser.add_argument(
        "--all-setups", action="store_true", help="search Triton's set-ups for the best again"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure there")
    parser.add_argument("--py-spy", type=Path, metavar="FILE", help="add Fuseline's collapsed stacks to it")
    parser.add_argument("--seconds", type=float, default=1, help="how long each run is timed (default: 1)")
    parser.add_argument("--budget", type=float, default=600, help="start no run after so many seconds")
    parser.add_argument("--default-malloc", action="store_true", help="tune malloc for neither side")
    options = parser.parse_args()
    globs = [glob + tail for glob in options.only for tail in ("", "/*")]
    options.cases = [case for case in CASES if any(fnmatch.fnmatch(str(case), glob) for glob in globs)]
    if not options.cases:
        parser.error(f"--only matches none of {', '.join(map(str, CASES))}")
    return options


def runs_of(cases: list[Case], peer: bool, all_setups: bool) -> list[Run]:
    """Triton's further set-ups come after the runs that each case needs."""
    first = [run for case in cases for run in (case.ours, case.peers[0], case.floor)]
    further = [run for case in cases for run in case.peers[1:] if all_setups]
    return [run for run in dict.fromkeys(first + further) if run and (peer or run.side != "triton")]


def main() -> int:
    began, options = time.monotonic(), parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Imported late, since each caller's process imports this file too.
    import torch

    from benchmarks.comparison import triton_server
    from benchmarks.comparison.stage import Stage

    def say(text: str) -> None:
        print(f"[{time.monotonic() - began:5.1f} s] {text}", flush=True)

    if not (options.no_peer or triton_server.installed()):
        sys.exit(f"Triton is not installed. Pass --no-peer, or run: {triton_server.INSTALL}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    machine = f"{torch.cuda.get_device_name() if device == 'cuda' else 'no GPU'}, {os.cpu_count()} cores"
    runs, results, failures = runs_of(options.cases, not options.no_peer, options.all_setups), {}, {}

    def save() -> list[report.Figures]:
        lines = [report.compare(case, results) for case in options.cases]
        if options.json:
            every = {str(run): figures for run, figures in results.items()}
            whole = {"machine": machine, "cases": lines, "runs": every, "failures": failures}
            options.json.write_text(json.dumps(whole, indent=1))
        return lines

    def measure(stage: Stage, run: Run) -> None:
        try:
            if time.monotonic() > began + options.budget:
                raise TimeoutError("the budget was spent before this run")
            deadline = time.monotonic() + RUN_SECONDS + options.seconds
            results[run] = stage.measure(run, options.seconds, deadline, options.py_spy)
            say(f"{run}: {report.figure(results[run], run.callers)}")
        except Exception as error:
            failures[str(run)] = f"{type(error).__name__}: {error}"
            say(f"{run} FAILED: {failures[str(run)]}")
        save()

    say(machine)
    for name in dict.fromkeys(run.workload for run in runs):
        workload = WORKLOADS[name] if device == "cuda" else WORKLOADS[name].shrunk()
        own = [run for run in runs if run.workload == name]
        with Stage(workload, own, device, tuned=not options.default_malloc) as stage:
            say(f"{name}: starting the servers")
            stage.start(time.monotonic() + START_SECONDS)
            for run in own:
                measure(stage, run)
    print(f"\n{report.text(save())}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

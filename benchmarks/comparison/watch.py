"""Where a Fuseline server's time goes during a run: its own metrics, its threads' CPU time, and py-spy."""

import contextlib
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from tests.harness import Server

_BUSIEST_THREADS = 5


@contextlib.contextmanager
def watch(server: Server, label: object, profile: Path | None, caller: int) -> Iterator[dict[str, Any]]:
    """Yields a dict that is filled at the end. Stacks are added to the file `profile`, if there is one."""
    observed, began = {}, time.monotonic()
    totals, threads, caller_seconds = _totals(server), _thread_seconds(server.pid), _cpu_seconds(caller)
    with contextlib.ExitStack() as stack:
        if profile is not None:
            stack.enter_context(_py_spy(server.pid, f"{label};server", profile))
            stack.enter_context(_py_spy(server.pid, f"{label};server, holding the GIL", profile, "--gil"))
            stack.enter_context(_py_spy(caller, f"{label};caller", profile))
        yield observed
        seconds = time.monotonic() - began
        busiest = (_thread_seconds(server.pid) - threads).most_common(_BUSIEST_THREADS)
        observed["server_thread_loads"] = [round(used / seconds, 2) for _, used in busiest]
        observed["caller_load"] = round((_cpu_seconds(caller) - caller_seconds) / seconds, 2)
    totals = _totals(server) - totals
    observed["server_means"] = {
        name.removeprefix("fuseline_").removesuffix("_sum"): float(f"{total / count:.3g}")
        for name, total in totals.items()
        if name.endswith("_sum") and (count := totals[name.removesuffix("_sum") + "_count"])
    }


def _totals(server: Server) -> Counter[str]:
    totals = Counter()
    for sample in server.samples():
        totals[sample.name] += sample.value
    return totals


def _thread_seconds(pid: int) -> Counter[int]:
    return Counter({each.id: each.user_time + each.system_time for each in psutil.Process(pid).threads()})


def _cpu_seconds(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


@contextlib.contextmanager
def _py_spy(pid: int, prefix: str, profile: Path, *flags: str) -> Iterator[None]:
    """Samples without pausing the process, and writes collapsed stacks as flame-graph tools read them."""
    with tempfile.NamedTemporaryFile("r") as stacks:
        command = ["py-spy", "record", "--nonblocking", "--threads", "--format=raw", "--rate=400", *flags]
        spy = subprocess.Popen(
            [*command, f"--pid={pid}", f"--output={stacks.name}"], stdout=subprocess.DEVNULL
        )
        try:
            yield
        finally:
            spy.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                spy.wait(2)
            spy.kill()
        with Path(profile).open("a") as file:
            file.writelines(f"{prefix};{line}" for line in stacks)

"""The latency of small calls to one layer, alone and while another process keeps replacing another layer.

python benchmarks/swap_latency.py [--seconds 4]
"""

import argparse
import ctypes
import itertools
import multiprocessing
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from fuseline import Client
from tests.harness import Server, wait_until


def swap_for_ever(address: str, width: int, swaps: ctypes.c_int) -> None:
    weight = np.random.default_rng(1).random((width, width), np.float32)
    with Client(address) as client:
        for count in itertools.count(1):
            weight[0, 0] = count
            client.put_layer("swapped", weight, replace=True)
            swaps.value = count


def latencies(client: Client, x: np.ndarray, seconds: float) -> list[float]:
    """In milliseconds. Every answer must have the bits of the first."""
    first, times, until = client.dense("steady", x), [], time.monotonic() + seconds
    while (start := time.monotonic()) < until:
        y = client.dense("steady", x)
        times.append(1000 * (time.monotonic() - start))
        if not np.array_equal(y, first):
            raise SystemExit("an answer changed")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=4, help="for each of the two phases (default: 4)")
    seconds, processes = parser.parse_args().seconds, multiprocessing.get_context("spawn")
    with Server() as server, Client(server.address, transport="grpc") as client:
        info = client.server_info()
        steady, swapped = (256, 4096) if info.device == "cpu" else (4096, 8192)
        weight = np.random.default_rng(0).random((steady, steady), np.float32)
        client.put_layer("steady", weight)
        phases = {"alone": latencies(client, weight[0], seconds)}

        swaps = processes.Value("i", 0, lock=False)
        swapper = processes.Process(target=swap_for_ever, args=(server.address, swapped, swaps), daemon=True)
        swapper.start()
        before = wait_until(lambda: swaps.value, what="the first upload")
        phases["during swaps"] = latencies(client, weight[0], seconds)
        count = swaps.value - before
        swapper.kill()

    print(f"{info.device_name}: one row of {steady} x {steady}, {count} swaps of {swapped} x {swapped}")
    print(f"{'ms':<14}{'calls':>8}{'p50':>8}{'p99':>8}{'most':>8}")
    for phase, times in phases.items():
        figures = "".join(f"{value:8.2f}" for value in np.percentile(times, (50, 99, 100)))
        print(f"{phase:<14}{len(times):8,}{figures}")


if __name__ == "__main__":
    main()

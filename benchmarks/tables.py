"""Tables from end to end, against real servers: loading, restarting, filters, writes and recall.

    python benchmarks/tables.py [--rows 1048576 10485760] [--only callers writes] [--json FILE]

One table is loaded for each size, with a state folder, and every measurement uses it. The largest default
size takes 30 GiB of this process, and 34 of the GPU and of the disk. Exits 1 if recall is not 1, near ties
aside. Host memory is the growth of the server's private pages, which without a GPU hold the rows too.
"""

import argparse
import asyncio
import itertools
import json
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks.comparison.callers import Round, repeat_async
from benchmarks.comparison.processes import Child, start_fork_server
from fuseline import AsyncClient, Client
from fuseline._codec import Array
from tests.harness import Server, private_bytes

PARTS = ("load", "recall", "upsert", "callers", "writes")
K, TENANTS, QUERIES, BLOCK_ROWS = 10, 256, 8, 1 << 14
UPSERTS_A_SECOND, WRITER_PROCESSES, WRITER_THREADS = 1000, 2, 16
LEAD_SECONDS, SPARE_SECONDS, NEAR_TIE = 0.5, 120, 1e-6


def random_rows(rows: int, width: int, seed: int) -> Array:
    return np.random.default_rng(seed).standard_normal((rows, width), np.float32)


def in_blocks(work: Callable[[int], Any], rows: int) -> list[Any]:
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return list(threads.map(work, range(0, rows, BLOCK_ROWS)))


def make_matrix(rows: int, width: int) -> Array:
    """Each block reads the same random numbers from one place further on. Its rows are then new ones."""
    matrix = np.empty((rows, width), np.float32)
    numbers = random_rows(BLOCK_ROWS + rows // BLOCK_ROWS + 1, width, 0).ravel()

    def fill(start: int) -> None:
        block = matrix[start : start + BLOCK_ROWS].reshape(-1)
        block[:] = numbers[start // BLOCK_ROWS :][: block.size]

    in_blocks(fill, rows)
    return matrix


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def searcher(numbers: range, width: int, transport: str, pipe: Connection) -> None:
    """Takes an address and then rounds, and answers each round with its callers' calls a second."""

    async def serve(address: str) -> None:
        queries = random_rows(len(numbers), width, 1 + numbers[0])
        async with AsyncClient(address, transport=transport) as client:
            while (order := pipe.recv()) is not None:
                filtered, round_ = order
                calls = (
                    partial(client.search, "docs", query, K, {"tenant": n % TENANTS} if filtered else None)
                    for n, query in zip(numbers, queries, strict=True)
                )
                outcomes = await asyncio.gather(*(repeat_async(call, round_) for call in calls))
                pipe.send(sum(len(times) / sum(times) for times, _ in outcomes))

    while True:
        asyncio.run(serve(pipe.recv()))


def writer(width: int, pipe: Connection) -> None:
    """Replaces one row at a time, on a schedule, and answers each round with its upserts a second."""
    vectors = random_rows(1024, width, os.getpid())
    pause = WRITER_PROCESSES * WRITER_THREADS / UPSERTS_A_SECOND

    def write(client: Client, rows: int, round_: Round, thread: int) -> int:
        due, done, rng = time.monotonic() + pause * thread / WRITER_THREADS, 0, np.random.default_rng()
        while (now := time.monotonic()) < round_.end:
            time.sleep(max(due - now, 0))
            row = int(rng.integers(rows))
            client.upsert("docs", [row], vectors[None, row % len(vectors)], {"tenant": [row % TENANTS]})
            due, done = due + pause, done + (round_.start <= time.monotonic() < round_.end)
        return done

    while True:
        address, rows, round_ = pipe.recv()
        with Client(address) as client, ThreadPoolExecutor(WRITER_THREADS) as threads:
            done = sum(threads.map(partial(write, client, rows, round_), range(WRITER_THREADS)))
        pipe.send(done / (round_.end - round_.start))


class Bench:
    def __init__(self, options: argparse.Namespace, stack: ExitStack) -> None:
        self.options, self.figures = options, dict[str, dict[str, float]]()
        self._folder = stack.enter_context(tempfile.TemporaryDirectory(dir=options.folder))
        self._running = stack.enter_context(ExitStack())
        callers, processes, width = options.callers, options.processes, options.width

        def child(*arguments: Any) -> Child:
            return stack.enter_context(closing(Child(None, *arguments)))

        self._searchers = [
            child(searcher, range(first, callers, processes), width, options.transport)
            for first in range(processes if {"callers", "writes"} & {*options.only} else 0)
        ]
        self._writers = [child(writer, width) for _ in range(WRITER_PROCESSES * ("writes" in options.only))]
        self.restart()
        self._empty_bytes = private_bytes(self.server.family())

    def restart(self) -> float:
        """As after a crash. Returns the seconds until it serves."""
        self._running.close()
        began = time.perf_counter()
        flags = () if self.options.in_memory else ("--state-dir", self._folder)
        self.server = self._running.enter_context(Server(*flags))
        seconds = time.perf_counter() - began
        self.client = self._running.enter_context(Client(self.server.address, timeout=math.inf))
        return seconds

    def report(self, rows: int, **figures: float) -> None:
        self.figures.setdefault(str(rows), {}).update(figures)
        shown = (f"{name} {value:,.{0 if value >= 1000 else 3}f}" for name, value in figures.items())
        print(f"{rows:>12,} rows: {', '.join(shown)}", flush=True)
        if self.options.json:
            self.options.json.write_text(json.dumps(self.figures, indent=2))

    def run(self, matrix: Array) -> None:
        only, rows = self.options.only, len(matrix)
        self.load(matrix, compare="load" in only)
        if "recall" in only:  # first, since the writes change the rows
            self.recall(matrix)
        if "upsert" in only:
            self.upsert(matrix)
        if self._searchers:
            self.rates(rows, [part for part in ("callers", "writes") if part in only])
        self.client.delete_layer("docs")

    def load(self, matrix: Array, compare: bool) -> None:
        """The layer is deleted before the table is loaded, so the disk holds one copy."""
        rows, restarts = len(matrix), compare and not self.options.in_memory
        if compare:
            put = timed(lambda: self.client.put_layer("layer", matrix))
            self.report(rows, put_layer_s=put, put_layer_gb_a_s=matrix.nbytes / put / 1e9)
            if restarts:
                self.report(rows, layer_restart_s=(layer_restart := self.restart()))
            self.client.delete_layer("layer")
        before = private_bytes(self.server.family())
        load = self._fill("docs", matrix)
        self.report(rows, load_s=load, **({"load_over_layer": load / put} if compare else {}))
        self.report(rows, host_bytes_a_row_after_load=(private_bytes(self.server.family()) - before) / rows)
        if restarts:
            restart = self.restart()
            self.report(rows, restart_s=restart, restart_over_layer=restart / layer_restart)
            grown = private_bytes(self.server.family()) - self._empty_bytes
            self.report(rows, host_bytes_a_row_after_restart=grown / rows)
        (info,) = self.client.layers()
        if info.out_features != rows:
            raise SystemExit(f"the table has {info.out_features} rows of {rows}")
        self.report(rows, device_bytes_a_row=info.resident_bytes / rows)

    def recall(self, matrix: Array) -> None:
        queries = random_rows(QUERIES, matrix.shape[1], 1)
        units = queries.astype(np.float64)
        units /= np.linalg.norm(units, axis=1, keepdims=True)

        def cosines(start: int) -> Array:
            # A few rows at a time stay in the cache, and keep BLAS to this thread.
            stop, parts = min(start + BLOCK_ROWS, len(matrix)), []
            for row in range(start, stop, 32):
                block = matrix[row : row + 32].astype(np.float64)
                parts.append(units @ block.T / np.sqrt(np.vecdot(block, block)))
            return np.hstack(parts)

        exact, recalls = np.hstack(in_blocks(cosines, len(matrix))), {}
        for name, step in (("recall", 1), ("filtered_recall", TENANTS)):
            where = None if step == 1 else [{"tenant": query} for query in range(QUERIES)]
            hits = []
            for query, ids in enumerate(self.client.search("docs", queries, K, where)[1]):
                last = np.partition(exact[query, query % step :: step], -K)[-K]
                passing = np.unique(ids[(ids >= 0) & (ids % step == query % step)])
                hits.append(np.sum(exact[query, passing] >= last - NEAR_TIE))
            recalls[name] = float(np.mean(hits)) / K
        self.report(len(matrix), **recalls)

    def upsert(self, matrix: Array) -> None:
        """Medians, of new rows and replaced ones. A table of the first size takes turns, for the ratio."""
        sizes = {"docs": len(matrix)}
        if len(matrix) > (first := self.options.rows[0]):
            sizes["first"] = first
            self._fill("first", matrix[:first])
        vectors, times = random_rows(1024, self.options.width, 2), {name: list[float]() for name in sizes}
        end = time.monotonic() + self.options.seconds
        while (turn := len(times["docs"])) < 20 or time.monotonic() < end:
            for name, rows in sizes.items():
                row = turn * 7919 % rows if turn % 2 else rows + turn
                vector, fields = vectors[None, turn % len(vectors)], {"tenant": [row % TENANTS]}
                times[name].append(1e3 * timed(partial(self.client.upsert, name, [row], vector, fields)))
        rows, median = len(matrix), statistics.median(times["docs"])
        self.client.delete_rows("docs", range(rows, rows + turn))
        self.report(rows, upsert_ms=median, upsert_p99_ms=float(np.percentile(times["docs"], 99)))
        if "first" in sizes:
            self.client.delete_layer("first")
            self.report(rows, upsert_over_first_size=median / statistics.median(times["first"]))

    def rates(self, rows: int, parts: Sequence[str]) -> None:
        """Each kind of round lies between two plain ones, whose mean it is compared with."""
        for child in self._searchers:
            child.send(self.server.address)
        self._round(rows, "callers", 0.0)
        before, _ = self._round(rows, "plain", self.options.seconds)
        for part in parts:
            rate, upserts = self._round(rows, part, self.options.seconds)
            after, _ = self._round(rows, "plain", self.options.seconds)
            plain, before = (before + after) / 2, after
            if part == "callers":
                self.report(rows, plain_a_s=plain, filtered_a_s=rate, filtered_over_plain=rate / plain)
            else:
                self.report(
                    rows, upserts_a_s=upserts, under_writes_a_s=rate, under_writes_over_plain=rate / plain
                )
        for child in self._searchers:
            child.send(None)

    def _fill(self, name: str, matrix: Array) -> float:
        """Makes a table, and returns the seconds that its rows took."""
        ids = np.arange(len(matrix))
        self.client.create_table(name, matrix.shape[1], fields={"tenant": int})
        return timed(lambda: self.client.upsert(name, ids, matrix, {"tenant": ids % TENANTS}))

    def _round(self, rows: int, kind: str, seconds: float) -> tuple[float, float]:
        """The searches and the upserts a second."""
        start = time.monotonic() + LEAD_SECONDS
        round_, writers = Round(start, start + seconds, 2), self._writers if kind == "writes" else []
        for child in writers:
            child.send((self.server.address, rows, round_))
        for child in self._searchers:
            child.send((kind == "callers", round_))
        searches, upserts = (
            sum(child.receive(round_.end + SPARE_SECONDS) for child in each)
            for each in (self._searchers, writers)
        )
        return searches, upserts


def main() -> str | int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=(1 << 20, 10 << 20))
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--seconds", type=float, default=2, help="of each round (default: 2)")
    parser.add_argument("--callers", type=int, default=256)
    parser.add_argument("--processes", type=int, default=8, help="that the callers share (default: 8)")
    parser.add_argument(
        "--transport", choices=("auto", "grpc", "shm"), default="auto", help="of the searches"
    )
    parser.add_argument("--folder", type=Path, help="where to make the state folder (default: TMPDIR)")
    parser.add_argument("--in-memory", action="store_true", help="no state folder, and so no restarts")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here, as they come")
    options = parser.parse_args()
    if min(options.rows) < K * TENANTS or options.processes > options.callers:
        parser.error(f"expected at least {K * TENANTS} rows, and a caller for each process")
    options.rows = sorted(options.rows)
    start_fork_server()
    with ExitStack() as stack, ThreadPoolExecutor(1) as maker:
        matrix = maker.submit(make_matrix, max(options.rows), options.width)
        bench = Bench(options, stack)
        print(
            f"{bench.client.server_info().device_name}: float32 rows of {options.width}, k = {K}", flush=True
        )
        for rows in options.rows:
            bench.run(matrix.result()[:rows])
    figures = itertools.chain.from_iterable(each.items() for each in bench.figures.values())
    return "recall is below 1" if any(value < 1 for name, value in figures if "recall" in name) else 0


if __name__ == "__main__":
    sys.exit(main())

"""Times the kernels against their peers on one GPU, with each one's error against float64.

    python -m benchmarks.kernels [--only SECTION ...] [--json FILE] [--plot FILE.svg]

A time is the median of CUDA-event timings of whole layer calls, with L2 emptied before each.
"""

import argparse
import json
import os
import random
import statistics
import time
import timeit
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.cuda import Event

from benchmarks.kernel_peers import read_only, tf32x3_linear
from fuseline_kernels import FusedLinear, kernel_path, matvec

GPU = torch.device("cuda")
WORKLOADS = {
    "residual": (16384, 4096, "0.5 * y + y", lambda y: 0.5 * y + y),
    "relu_div": (1024, 8192, "relu(y) / 2", lambda y: y.relu() / 2),
}
EXPRESSIONS = [
    "y",
    "0.5 * y + x",
    "relu((y - 2) * 1.5)",
    "leaky_relu(2 * y, 0.1)",
    "mish(mish(y))",
    "gelu(clamp(0.5 * y, -2, 2))",
    "2 * silu(y)",
    "minimum(y, 2) - 2",
    "2 * sigmoid(y) + y",
    "relu(y + shift)",
    "clamp(tanh(clamp(silu(y) / 2, -1, 1)), -1, 1)",
    "gelu(y / 10)",
    "clamp(gelu(tanh(silu(y + shift))), -1, 1)",
]
HEAD_START_EVICTIONS = 100
SUSTAINED_CALLS = 200
SWEEP_SIZES = (4096, 8192)
SWEEP_ROWS = [2**power for power in range(15)]


class Result(NamedTuple):
    case: str
    runner: str
    ms: float
    error: float | None  # ‖result − reference‖ / ‖reference‖
    speedup: float  # over the case's first runner


def compare(
    case: str, runners: dict[str, Callable[[], Tensor | None]], reference: Tensor | None, rounds: int = 30
) -> Iterator[Result]:
    errors = {name: relative_error(run(), reference) for name, run in runners.items()}
    medians = time_in_turns(runners, rounds)
    for name, ms in medians.items():
        yield Result(case, name, ms, errors[name], next(iter(medians.values())) / ms)


def time_in_turns(runners: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median milliseconds. The order is shuffled each round, so that all runners meet the same clocks."""
    evictor = torch.empty(2**27, device=GPU)
    order = [name for _ in range(rounds) for name in random.sample(list(runners), len(runners))]
    events = [(Event(enable_timing=True), Event(enable_timing=True)) for _ in order]
    # The host gets ahead meanwhile. Otherwise a short call's events would time Python, not the GPU.
    for _ in range(HEAD_START_EVICTIONS):
        evictor.zero_()
    for name, (start, end) in zip(order, events, strict=True):
        evictor.zero_()
        start.record()
        runners[name]()
        end.record()
    torch.cuda.synchronize()
    times = defaultdict(list)
    for name, (start, end) in zip(order, events, strict=True):
        times[name].append(start.elapsed_time(end))
    return {name: statistics.median(times[name]) for name in runners}


def relative_error(result: Tensor | None, reference: Tensor | None) -> float | None:
    if result is None or reference is None:
        return None
    return float((result.double() - reference).norm() / reference.norm())


def in_float64(x: Tensor, weight: Tensor) -> Tensor:
    return torch.cat([x.double() @ block.double().T for block in weight.split(2**27 // x.shape[-1])], -1)


def with_tf32(run: Callable[[], Tensor]) -> Tensor:
    torch.set_float32_matmul_precision("high")
    result = run()
    torch.set_float32_matmul_precision("highest")
    return result


def dense() -> Iterator[Result]:
    for case, workload in WORKLOADS.items():
        yield from dense_workload(case, *workload)


def dense_workload(
    case: str, rows: int, size: int, epilogue: str, tail: Callable[[Tensor], Tensor]
) -> Iterator[Result]:
    linear, x = nn.Linear(size, size, device=GPU), torch.rand(rows, size, device=GPU)

    def eager(x: Tensor) -> Tensor:
        return tail(linear(x))

    with mock.patch.dict(os.environ, FUSELINE_KERNEL_PATH="portable"):
        portable = FusedLinear.from_linear(linear, epilogue)
    layer = FusedLinear.from_linear(linear, epilogue)
    torch.testing.assert_close(layer(x), eager(x), atol=1e-4, rtol=1e-4)
    runners = {
        "eager float32": partial(eager, x),
        "fuseline": partial(layer, x),
        "torch.compile": partial(torch.compile(eager, dynamic=False), x),
        "fuseline, portable": partial(portable, x),
        "Triton tf32x3": lambda: tail(tf32x3_linear(x, linear.weight, linear.bias)),
        "eager TF32": partial(with_tf32, partial(eager, x)),
        "fuseline, fast": partial(FusedLinear.from_linear(linear, epilogue, precision="fast"), x),
    }
    reference = tail(in_float64(x, linear.weight) + linear.bias)
    yield from compare(case, runners, reference)

    # Called without a pause, the tensor cores reach the card's power limit, and its clock falls.
    alone = {name: runners[name] for name in ("eager float32", "fuseline")}
    times = {name: time_in_turns({name: run}, SUSTAINED_CALLS)[name] for name, run in alone.items()}
    for name, ms in times.items():
        error = relative_error(alone[name](), reference)
        yield Result(f"{case}, sustained", name, ms, error, times["eager float32"] / ms)


def epilogues() -> Iterator[Result]:
    rows, size, *_ = WORKLOADS["relu_div"]
    linear, x, vectors = (
        nn.Linear(size, size, device=GPU),
        torch.rand(rows, size, device=GPU),
        {"shift": torch.randn(size)},
    )
    runners = {text: partial(FusedLinear.from_linear(linear, text, vectors), x) for text in EXPRESSIONS}
    yield from compare("epilogue", runners, None)


def sweep() -> Iterator[Result]:
    _, _, epilogue, tail = WORKLOADS["residual"]
    for size in SWEEP_SIZES:
        linear = nn.Linear(size, size, device=GPU)
        layer, eager = FusedLinear.from_linear(linear, epilogue), lambda x, linear=linear: tail(linear(x))
        for rows in SWEEP_ROWS:
            x = torch.rand(rows, size, device=GPU)
            runners = {"eager float32": partial(eager, x), "fuseline": partial(layer, x)}
            yield from compare(
                f"{rows} x {size}", runners, tail(in_float64(x, linear.weight) + linear.bias), 11
            )


def launches() -> Iterator[Result]:
    """The host's time to queue a call of one row."""
    _, size, epilogue, tail = WORKLOADS["residual"]
    linear, x = nn.Linear(size, size, device=GPU), torch.rand(1, size, device=GPU)
    layer = FusedLinear.from_linear(linear, epilogue)
    runners = {"eager float32": lambda: tail(linear(x)), "fuseline": partial(layer, x)}
    times = {
        name: 1000 * statistics.median(timeit.repeat(run, torch.cuda.synchronize, repeat=51, number=20)) / 20
        for name, run in runners.items()
    }
    for name, ms in times.items():
        yield Result("launch", name, ms, None, times["eager float32"] / ms)


def matvecs() -> Iterator[Result]:
    weight, vectors = torch.rand(2048, 2**20, device=GPU), torch.rand(256, 2**20, device=GPU)
    v = vectors[0]
    torch.cuda.synchronize()
    before, started = torch.cuda.memory_allocated(), time.perf_counter()
    torch.cuda.reset_peak_memory_stats()
    layer = FusedLinear(weight)
    extra = torch.cuda.max_memory_allocated() - before - layer.resident_bytes
    print(f"8 GiB prepared in {time.perf_counter() - started:.2f} s, with {extra / 2**20:.0f} MiB beside it")
    for result in (layer(v), matvec(weight, v)):
        torch.testing.assert_close(result, weight @ v, atol=1e-4, rtol=1e-4)
    reference = in_float64(vectors, weight)
    one = {
        "read only": partial(read_only, weight),
        "cuBLAS float32": lambda: weight @ v,
        "fuseline, resident": partial(layer, v),
        "fuseline, plain": partial(matvec, weight, v),
        "fuseline, fast": partial(FusedLinear(weight, precision="fast"), v),
        "fuseline, float16 weights": partial(FusedLinear(weight.half()), v),
    }
    yield from compare("matvec", one, reference[0])
    for count in (32, 256):
        many = {
            "read only": partial(read_only, weight),
            "cuBLAS float32": partial(torch.mm, vectors[:count], weight.T),
            "fuseline, resident": partial(layer, vectors[:count]),
        }
        yield from compare(f"matvec, {count} vectors", many, reference[:count], 15)


def top_k() -> Iterator[Result]:
    table, queries = torch.randn(1_000_000, 768, device=GPU), torch.randn(32, 768, device=GPU)
    layer = FusedLinear(table)
    runners = {
        "torch matmul and topk": lambda: (queries @ table.T).topk(10).values,
        "fuseline": lambda: layer.top_k(queries, 10)[0],
    }
    yield from compare("top-10", runners, in_float64(queries, table).topk(10).values)


SECTIONS = {
    "dense": dense,
    "epilogues": epilogues,
    "sweep": sweep,
    "launch": launches,
    "matvec": matvecs,
    "top-k": top_k,
}


def sweep_speedups(results: list[Result]) -> dict[int, list[float]]:
    ours = {result.case: result.speedup for result in results if result.runner == "fuseline"}
    return {size: [ours[f"{rows} x {size}"] for rows in SWEEP_ROWS] for size in SWEEP_SIZES}


def plot(speedups: dict[int, list[float]], title: str, path: Path) -> None:
    from matplotlib import pyplot, rcParams

    rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(8, 3.6), layout="constrained")
    for size, line in speedups.items():
        axes.semilogx(SWEEP_ROWS, line, marker="o", label=f"{size:,} × {size:,} weights")
    axes.axhline(1, color="grey", linestyle="--", label="eager float32")
    axes.set_xticks(SWEEP_ROWS, map(str, SWEEP_ROWS))
    axes.set(xlabel="rows", ylabel="speed-up", ylim=0, title=title)
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--plot", type=Path, help="draw the sweep's speed-up by rows")
    arguments = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    card = torch.cuda.get_device_name()
    print(f"{card}, torch {torch.__version__}, {kernel_path('cuda')} kernels")

    results = []
    for section in arguments.only:
        print(f"\n{'case':20}{'runner':46}{'ms':>9}{'error':>9}{'speed-up':>10}")
        for result in SECTIONS[section]():
            error = "" if result.error is None else f"{result.error:.1e}"
            print(f"{result.case:20}{result.runner:46}{result.ms:9.4f}{error:>9}{result.speedup:10.3f}")
            results.append(result)
        torch.cuda.empty_cache()
    if arguments.json:
        arguments.json.write_text(json.dumps([result._asdict() for result in results], indent=1))
    if "sweep" in arguments.only:
        speedups = sweep_speedups(results)
        for size, line in speedups.items():
            print(f"{size}²: geometric mean {statistics.geometric_mean(line):.2f}, least {min(line):.2f}")
        if arguments.plot:
            plot(speedups, card, arguments.plot)


if __name__ == "__main__":
    main()

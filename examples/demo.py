"""Start a server, upload three layers, call them, and check every answer against float64.

On a GPU the layers have their full size, and the 8 GiB matrix is held twice: here and in the server.
"""

import argparse
import math
import statistics
import sys
import time
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass

import torch
from local_server import local_server

from fuseline import Client

TIMED_CALLS = 5


@dataclass(frozen=True)
class Workload:
    name: str
    full: tuple[int, int, int]  # rows, in, out
    small: tuple[int, int, int]
    epilogue: str = "y"
    reference: Callable[[torch.Tensor], torch.Tensor] = lambda y: y


WORKLOADS = (
    Workload("residual", (16384, 4096, 4096), (512, 512, 512), "0.5 * y + y", lambda y: 0.5 * y + y),
    Workload("relu_div", (1024, 8192, 8192), (128, 1024, 1024), "relu(y) / 2", lambda y: y.relu() / 2),
    Workload("matvec", (1, 1048576, 2048), (1, 16384, 256)),
)


def run(client: Client, workload: Workload, device: torch.device, full_size: bool) -> float:
    """Upload and call one layer, print its line of the table, and return its relative error."""
    rows, inputs, outputs = workload.full if full_size else workload.small
    is_matvec = workload.name == "matvec"
    if is_matvec:
        weight, bias, x = torch.rand(outputs, inputs, device=device), None, torch.rand(inputs, device=device)
    else:
        linear = torch.nn.Linear(inputs, outputs, device=device).requires_grad_(False)
        weight, bias, x = linear.weight, linear.bias, torch.rand(rows, inputs, device=device)

    began = time.perf_counter()
    client.put_layer(workload.name, weight, bias, epilogue=workload.epilogue, timeout=math.inf)
    upload_seconds = time.perf_counter() - began

    call, array = client.matvec if is_matvec else client.dense, x.cpu().numpy()
    answer = call(workload.name, array)
    seconds = []
    for _ in range(TIMED_CALLS):
        began = time.perf_counter()
        answer = call(workload.name, array)
        seconds.append(time.perf_counter() - began)

    # A block of rows at a time: the largest weight would take 16 GiB as float64.
    wide = x.double()
    exact = torch.cat([wide @ block.double().T for block in torch.split(weight, 2**26 // inputs)], dim=-1)
    exact = workload.reference(exact if bias is None else exact + bias.double())
    error = float((torch.from_numpy(answer).to(device) - exact).norm() / exact.norm())

    shape, milliseconds = f"{rows} x {inputs} x {outputs}", statistics.median(seconds) * 1e3
    times = f"{upload_seconds:>7.2f} s{milliseconds:>9.2f} ms"
    print(f"{workload.name:<10}{workload.epilogue:<13}{shape:<21}{times}{error:>10.1e}", flush=True)
    return error


def request_counts(address: str) -> list[str]:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}/metrics", timeout=10) as page:
        lines: list[str] = page.read().decode().splitlines()
    counts = [
        line for line in lines if line.startswith("fuseline_requests_total") and float(line.split()[-1])
    ]
    return [line for line in counts if "DenseLayer" in line or "MatVec" in line]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda[:N]; default: auto")
    parser.add_argument("--small", action="store_true", help="small layers even on a GPU")
    options = parser.parse_args()

    print("Starting a server. On a GPU, the first start compiles the kernels.", flush=True)
    with local_server("--device", options.device) as server, Client(server.grpc) as client:
        info = client.server_info()
        device = torch.device(info.device)
        on_gpu = device.type == "cuda"
        full_size = on_gpu and not options.small
        if full_size and torch.cuda.mem_get_info(device)[0] < 20 << 30:
            print("The full-size layers need 20 GiB of free GPU memory, so these are small.")
            full_size = False
        print(f"Serving on {info.device_name}, kernel path {info.kernel_path}, over {client.transport}.\n")

        torch.manual_seed(0)
        print(f"{'layer':<10}{'epilogue':<13}{'rows x in x out':<21}{'upload':>9}{'call':>12}{'error':>10}")
        errors = [run(client, workload, device, full_size) for workload in WORKLOADS]
        print(f"\nA call is array in to array out, the median of {TIMED_CALLS}. Errors are against float64.")
        print("", *request_counts(server.metrics), "", sep="\n")

    # The GPU kernels promise the first bound. On a CPU the sums are those of torch's float32 BLAS.
    bound = 1e-6 if on_gpu else 1e-5
    passed = all(error <= bound for error in errors)
    print(f"All three answers are within {bound:g}." if passed else f"FAILED: an error is above {bound:g}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

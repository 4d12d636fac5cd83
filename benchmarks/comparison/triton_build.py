"""Compiles Triton's native back end."""

import shutil
import subprocess
import sys
from pathlib import Path

BACKEND = "cublas"

_SOURCE = Path(__file__).with_name("triton_backend.cu")
_COMPILE_SECONDS = 90


def build(folder: Path, architecture: str | None) -> Path:
    """Makes `folder` a directory of back ends, and returns it. No architecture means the CPU."""
    library = folder / BACKEND / f"libtriton_{BACKEND}.so"
    library.parent.mkdir(parents=True)
    common = ["-O3", "-std=c++17", "-shared", str(_SOURCE), "-o", str(library)]
    if architecture is None:
        command = ["g++", "-DCPU_ONLY", "-fPIC", "-fopenmp", "-x", "c++", *common]
    else:
        headers, cublas = _find_cublas()
        command = [
            shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc",
            *(f"-arch={architecture}", "-Xcompiler=-fPIC,-fopenmp", "-isystem", str(headers), *common),
            # Triton brings an older CUDA runtime, which must not answer this library's calls.
            f"-Xlinker=-Bsymbolic,-rpath,{cublas.parent},{cublas}",
            "-lgomp",
        ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=_COMPILE_SECONDS)
    if done.returncode:
        raise RuntimeError(f"Triton's back end did not compile:\n{done.stderr[-2000:]}")
    return folder


def _find_cublas() -> tuple[Path, Path]:
    """The folder of headers, and the library. The wheel that torch uses comes before the toolkit's."""
    wheels = [home for entry in sys.path for home in sorted(Path(entry).absolute().glob("nvidia/cu*"))]
    for home in (*wheels, Path("/usr/local/cuda")):
        libraries = sorted(home.glob("lib*/libcublas.so.*"))
        if libraries and (home / "include/cublas_v2.h").exists():
            return home / "include", libraries[0]
    raise RuntimeError("Triton's back end needs cublas_v2.h and libcublas; pip install nvidia-cublas")

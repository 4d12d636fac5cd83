import pytest
import torch

from fuseline_kernels import kernel_path

GPU_PATHS = [pytest.param(path, marks=pytest.mark.gpu) for path in ("hopper", "portable")]


def use_path(path, monkeypatch):
    torch.manual_seed(0)
    if path == "cpu":
        return torch.device("cpu")
    monkeypatch.setenv("FUSELINE_KERNEL_PATH", "portable" if path == "portable" else "auto")
    if kernel_path("cuda") != path:
        pytest.skip("the wgmma kernels need a Hopper GPU")
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture(params=GPU_PATHS)
def gpu(request, monkeypatch):
    """The GPU, once for each kernel path."""
    return use_path(request.param, monkeypatch)


@pytest.fixture(params=["cpu", *GPU_PATHS])
def device(request, monkeypatch):
    """The CPU, and then the GPU once for each kernel path."""
    return use_path(request.param, monkeypatch)

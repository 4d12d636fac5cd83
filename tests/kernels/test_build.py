import shutil

import pytest

from fuseline_kernels import KernelBuildError, build

SPILLING_KERNEL = """
__global__ void __maxnreg__(24) crowded(volatile float* data) {
  float held[64];
  for (int i = 0; i < 64; ++i) held[i] = data[i];
  for (int i = 0; i < 64; ++i) data[i] = held[63 - i];
}
"""
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc on PATH")


@pytest.fixture
def source(tmp_path, monkeypatch):
    """The one file of a source folder that stands in for the real one."""
    folder = tmp_path / "sources with $paces"
    folder.mkdir()
    monkeypatch.setattr(build, "_SOURCES", folder)
    monkeypatch.setenv("FUSELINE_KERNEL_CACHE", str(tmp_path / "a cache"))
    monkeypatch.delenv("FUSELINE_KERNEL_BUILD", raising=False)
    (folder / "kernel.cu").write_text("__global__ void nothing() {}")
    return folder / "kernel.cu"


@needs_nvcc
def test_a_built_library_is_reused_until_its_source_changes(source, monkeypatch):
    library = build.build("sm_80")
    monkeypatch.setenv("FUSELINE_KERNEL_BUILD", "never")
    assert build.build("sm_80") == library
    assert library.read_bytes().startswith(b"\x7fELF")
    source.write_text("__global__ void changed() {}")
    with pytest.raises(KernelBuildError, match="python -m fuseline_kernels build --arch sm_80"):
        build.build("sm_80")


@needs_nvcc
@pytest.mark.parametrize(
    ("text", "cause"), [("not C++", "(?s)nvcc failed.*error"), (SPILLING_KERNEL, "(?s)slow code.*crowded")]
)
def test_a_failed_build_says_why_and_leaves_no_library(source, text, cause):
    source.write_text(text)
    with pytest.raises(KernelBuildError, match=cause):
        build.build("sm_80")
    assert not build.library_path("sm_80").exists()


def test_a_missing_compiler_says_how_to_get_one(source, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(KernelBuildError, match=r"no nvcc in CUDA_HOME.*`cuda` extra"):
        build.build("sm_80")


def test_a_cache_that_cannot_be_written_names_the_setting(source, monkeypatch):
    monkeypatch.setenv("FUSELINE_KERNEL_CACHE", str(source / "below a file"))
    with pytest.raises(KernelBuildError, match="set FUSELINE_KERNEL_CACHE"):
        build.build("sm_80")


def test_each_gpu_gets_a_library_that_it_can_run():
    capabilities = [(8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0), (12, 1)]
    assert [build.architecture_for(*capability) for capability in capabilities] == [
        *("sm_80", "sm_80", "sm_89", "sm_90a", "sm_100", "sm_100", "sm_120", "sm_120")
    ]
    with pytest.raises(KernelBuildError, match=r"8\.0 or later, and this GPU has 7\.5"):
        build.architecture_for(7, 5)

"""The project as users get it: built, installed into a new environment, and run outside the checkout."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import site
import subprocess
import sys
import venv
import zipfile

import numpy as np
import pytest
from packaging.requirements import Requirement

from tests.harness import ROOT, wait_until
from tests.weight_files import random, save

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("hatchling"), reason="needs hatchling to build")

SOURCE_FOLDERS = ("client", "kernels", "server")
W, X = random(6, 4), random(3, 4)


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Environment:
    """A virtual environment whose working folder and import path have nothing of the checkout."""

    def __init__(self, folder):
        venv.create(folder / "env", symlinks=True)
        self.bin = folder / "env/bin"
        (self.packages,) = folder.glob("env/lib/python*/site-packages")
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.options = {"cwd": folder, "env": variables}

    def share_all_packages(self):
        """A folder named in a .pth file is searched, but an editable install's .pth in it is not."""
        (self.packages / "shared.pth").write_text("\n".join(site.getsitepackages()))

    def share_requirements(self, requirements):
        """Link just these distributions and what they require, as pip would install them."""
        for requirement in map(Requirement, requirements or ()):
            if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
                continue
            distribution = importlib.metadata.distribution(requirement.name)
            for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (self.packages / top).exists():
                    (self.packages / top).symlink_to(distribution.locate_file(top))
            self.share_requirements(distribution.requires)

    def install(self, *source):
        pip = (sys.executable, "-m", "pip", "--python", self.bin / "python")
        flags = ("--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile")
        run(*pip, "install", *flags, *source, **self.options)

    def run(self, program, *arguments):
        return run(self.bin / program, *arguments, **self.options)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository of its own, so that what git ignores is missed here too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in SOURCE_FOLDERS:
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ("git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.org")
    variables = {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": os.devnull}
    for command in (("init",), ("add", "."), ("commit", "-m", "Snapshot")):
        run(*git, *command, env=variables)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    """Built from the source distribution, which checks that too."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)
    (built,) = folder.glob("*.whl")
    return built


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_holds_the_cuda_sources_and_serves_a_layer(source, wheel, repository, tmp_path):
    environment = Environment(tmp_path)
    environment.share_all_packages()
    environment.install(wheel if source == "wheel" else f"git+{repository.as_uri()}")

    sources = [path.relative_to(ROOT / "kernels") for path in (ROOT / "kernels").rglob("*.cu*")]
    assert sources
    assert all(
        (environment.packages / path).read_bytes() == (repository / "kernels" / path).read_bytes()
        for path in sources
    )
    for package in ("fuseline", "fuseline_kernels", "fuseline_server"):
        assert (environment.packages / package / "py.typed").exists()

    save(tmp_path / "fc.npy", {"": W})
    save(tmp_path / "x.npy", {"": X})
    command = [environment.bin / "fuseline-server", "fc.npy", "--port", "0", "--metrics-port", "0"]
    log = tmp_path / "log"
    with log.open("w") as stream, subprocess.Popen(command, stderr=stream, **environment.options) as server:
        try:
            wait_until(lambda: server.poll() is not None or "listening" in log.read_text(), 120)
            assert server.poll() is None, log.read_text()
            address = "127.0.0.1:" + re.search(r"listening.*\bport=(\d+)", log.read_text())[1]
            environment.run("fuseline", "health", "--server", address, "--wait", "--timeout", 240)
            environment.run("fuseline", "dense", "fc", "x.npy", "-o", "y.npy", "--server", address)
        finally:
            server.terminate()
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), X.astype(np.float64) @ W.T, atol=1e-5)


def test_the_client_alone_works_without_torch(wheel, server, tmp_path):
    environment = Environment(tmp_path)
    (metadata,) = (entry for entry in zipfile.Path(wheel).iterdir() if entry.name.endswith(".dist-info"))
    environment.share_requirements(importlib.metadata.PathDistribution(metadata).requires)
    environment.install(wheel)
    assert (
        environment.run("python", "-c", "import importlib.util as u; print(u.find_spec('torch'))") == "None\n"
    )

    environment.options["env"]["FUSELINE_SERVER"] = server.address
    save(tmp_path / "fc.safetensors", {"weight": W})
    save(tmp_path / "x.npy", {"": X})
    environment.run("fuseline", "put", "packaging", "fc.safetensors")
    environment.run("fuseline", "dense", "packaging", "x.npy", "-o", "y.npy")
    environment.run("fuseline", "bench", "packaging", "--duration", 0.1, "--warmup", 0)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), X.astype(np.float64) @ W.T, atol=1e-5)

    save(tmp_path / "fc.pt", {"weight": W})
    for command, advice in ((["fuseline", "put", "fc.pt"], "needs torch"), (["fuseline-server"], "[server]")):
        program = [environment.bin / command[0], *command[1:]]
        refused = subprocess.run(program, capture_output=True, text=True, **environment.options)
        assert (refused.returncode != 0, advice in refused.stderr, "Traceback" in refused.stderr) == (
            True,
            True,
            False,
        )

"""The releases that this checkout must stay compatible with, and their source trees.

A tree comes from git. Where there is no history, unpack it beforehand and name its folder in the release's
variable, such as RELEASED_TREE_0_1_0. A relative path starts at the checkout's root.
"""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests import needs
from tests.harness import ROOT, Server, python_path, server_environment

RELEASES = {
    "0.1.0": "35270b073fa6ec4e4e92073a73e041b2a92300b6",
}

_PRINT_ORIGINS = """
from importlib.util import find_spec
for package in ("fuseline", "fuseline_kernels", "fuseline_server"):
    print(find_spec(package).origin)
"""


@dataclass(frozen=True)
class Tree:
    """A copy of the source, whose code runs in processes of its own."""

    root: Path

    def python(self, *arguments):
        """The standard output of a Python process that must succeed."""
        result = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=server_environment({"PYTHONPATH": python_path(self.root)}),
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def server(self, *flags):
        return Server(*flags, env={"PYTHONPATH": python_path(self.root)})


CURRENT = Tree(ROOT)


def released_tree(version, empty_folder):
    variable = f"RELEASED_TREE_{version.replace('.', '_')}"
    if given := os.environ.get(variable):
        tree = Tree((ROOT / given).resolve())
    else:
        _unpack(RELEASES[version], empty_folder, f"or release {version} unpacked in ${variable}")
        tree = Tree(empty_folder)

    # Python would fall back on an installed copy, and these tests would then compare it with itself.
    for origin in tree.python("-c", _PRINT_ORIGINS).splitlines():
        assert Path(origin).is_relative_to(tree.root), f"{tree.root} lacks a package: Python found {origin}"
    assert tree.python("-m", "fuseline", "--version").split() == ["fuseline", version]
    return tree


def _unpack(commit, folder, alternative):
    try:
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True)
    except FileNotFoundError:
        needs.missing(f"needs git on PATH, {alternative}")
    except subprocess.CalledProcessError as error:
        cause = error.stderr.decode().strip().partition("\n")[0]
        needs.missing(f"needs commit {commit[:7]} ({cause}), {alternative}")
    subprocess.run(["tar", "-xf", "-"], cwd=folder, input=archive.stdout, check=True)

"""Every page's snippets run against a real server, or are skipped by name with the page's reason."""

import ast
import dataclasses
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from tests import needs
from tests.docs.pages import PAGES, RUN_LANGUAGES, blocks
from tests.harness import ROOT, server_environment
from tests.weight_files import gpt2, random, save, save_sharded

BLOCKS = [block for page in PAGES for block in blocks(page)]
HERE = Path(__file__).parent

PARSERS = {
    "python": ast.parse,
    "sh": lambda code: subprocess.run(["bash", "-n"], input=code, text=True, check=True),
    "json": json.loads,
    "yaml": lambda code: list(yaml.safe_load_all(code)),
}
NOT_CODE = ("text", "mermaid", "promql", "proto")


def can_run(block):
    if block.language not in RUN_LANGUAGES or block.not_run:
        return False
    return not block.needs or (
        torch.cuda.is_available() if block.needs == "gpu" else shutil.which(block.needs)
    )


def furnish(folder):
    """The files that the pages speak of, and the commands."""
    weight, bias = random(8, 4), random(8)
    arrays = {"weight": weight, "bias": bias, "x": random(3, 4), "v": random(4), "table": random(20, 4)}
    for name, array in arrays.items():
        save(folder / f"{name}.npy", {"": array})
    save(folder / "model.safetensors", {"fc.weight": weight, "fc.bias": bias})
    save(folder / "params.npz", {"W_enc": weight.T, "b_enc": bias, "threshold": abs(bias)})
    save_sharded(folder / "gpt2", gpt2())
    for name in ("protos", "examples", "docker"):
        (folder / name).symlink_to(ROOT / name)

    programs = folder / ".venv/bin"
    programs.mkdir(parents=True)
    commands = {
        "python": [],
        "fuseline": ["-m", "fuseline"],
        "fuseline-server": [str(HERE / "brief_server.py")],
    }
    for name, arguments in commands.items():
        (programs / name).write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, *arguments])} "$@"\n')
        (programs / name).chmod(0o755)
    return programs


@pytest.mark.parametrize("page", sorted({block.page for block in BLOCKS if can_run(block)}))
def test_a_page_runs_from_top_to_bottom(page, start_server, tmp_path):
    server = start_server()
    ports = {"50051": server.port, "9464": server.metrics_port}

    def aimed(block):
        code = re.sub(r"(localhost|127\.0\.0\.1):(50051|9464)", lambda m: f"{m[1]}:{ports[m[2]]}", block.code)
        return {**dataclasses.asdict(block), "code": code}

    environment = server_environment({"FUSELINE_SERVER": server.address})
    environment["PATH"] = f"{furnish(tmp_path)}:{environment['PATH']}"
    environment["PYTHONPATH"] += f":{ROOT}"
    result = subprocess.run(
        [sys.executable, HERE / "reader.py"],
        input=json.dumps([aimed(block) for block in blocks(page) if can_run(block)]),
        cwd=tmp_path,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("block", [block for block in BLOCKS if not can_run(block)], ids=str)
def test_a_block_that_is_not_run_is_well_formed(block):
    assert block.language in (*PARSERS, *NOT_CODE), "name a language that this test knows"
    if block.language in PARSERS:
        PARSERS[block.language](block.code)
    if block.not_run:
        pytest.skip(f"{block} is parsed and not run: {block.not_run}")
    if block.needs == "gpu":
        pytest.skip(f"{block} needs a CUDA GPU")
    if block.needs:
        needs.missing(f"{block} needs {block.needs} on PATH")

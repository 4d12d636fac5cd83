import re
import subprocess
import sys

from tests.harness import ROOT, server_environment


def demo(*flags):
    command = [sys.executable, ROOT / "examples/demo.py", *flags]
    return subprocess.run(command, env=server_environment(), capture_output=True, text=True)


def test_the_demo_checks_three_layers():
    result = demo("--small")
    assert result.returncode == 0, result.stdout + result.stderr
    errors = dict(re.findall(r"^(\w+) .* ms +(\S+)$", result.stdout, re.MULTILINE))
    assert list(errors) == ["residual", "relu_div", "matvec"]
    assert all(0 < float(error) < 1e-5 for error in errors.values())
    assert re.search(r'^fuseline_requests_total\{.*layer="matvec".*\} 6\.0$', result.stdout, re.MULTILINE)


def test_a_server_that_cannot_start_says_why():
    result = demo("--device", "abacus")
    assert result.returncode == 1
    assert "expected auto, cuda" in result.stderr

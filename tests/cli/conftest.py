import json
import uuid
from dataclasses import dataclass

import pytest

from fuseline.cli import main


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise ValueError(f"{constant} is not JSON")

        assert self.code == 0, self.err
        return json.loads(self.out, parse_constant=refuse)


@pytest.fixture
def fuseline(request, capsys, monkeypatch, tmp_path):
    """Runs the command in a scratch folder, against the shared server unless `on` names another."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, on=None):
        monkeypatch.setenv("FUSELINE_SERVER", on or request.getfixturevalue("server").address)
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        return Result(code, *capsys.readouterr())

    return run


@pytest.fixture
def name():
    return f"cli-{uuid.uuid4().hex[:8]}"

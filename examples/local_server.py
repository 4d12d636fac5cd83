"""A server of an example's own, on free ports."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple


class Addresses(NamedTuple):
    grpc: str
    metrics: str


@contextmanager
def local_server(*flags: str | Path) -> Iterator[Addresses]:
    """Run `fuseline-server` with these flags until the block ends."""
    own_flags = ["--port", "0", "--metrics-port", "0", "--log-format", "json"]
    command = [sys.executable, "-m", "fuseline_server", *map(str, flags), *own_flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            events: dict[str, dict[str, Any]] = {}
            for line in server.stderr or ():
                event = json.loads(line) if line.startswith("{") else {"message": line.rstrip()}
                events[event["message"]] = event
                if event["message"] == "serving":
                    break
            else:
                raise SystemExit("\n".join(["The server did not start:", *events]))
            ports = events["listening"]
            yield Addresses(f"127.0.0.1:{ports['port']}", f"127.0.0.1:{ports['metrics_port']}")
        finally:
            server.terminate()
            server.communicate()

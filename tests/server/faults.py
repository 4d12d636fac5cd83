"""Starts faulty_server.py, and works its switches."""

import contextlib
from pathlib import Path

from tests.harness import Server, wait_until


class FaultyServer(Server):
    def __init__(self, folder, *flags, **options):
        self.faults = folder
        launcher = Path(__file__).with_name("faulty_server.py")
        super().__init__(*flags, env={"FAULTS": str(folder)}, launcher=launcher, **options)

    @contextlib.contextmanager
    def switch(self, name):
        (self.faults / "waiting").unlink(missing_ok=True)
        (self.faults / name).touch()
        try:
            yield
        finally:
            (self.faults / name).unlink()

    def wait_until_held(self):
        wait_until((self.faults / "waiting").exists, what="work to reach the gate")

    def wait_for_queue(self, depth):
        wait_until(lambda: self.metric("fuseline_queue_depth") == depth, what=f"a queue of {depth}")

"""Samples processes with py-spy, into collapsed stacks as flame-graph tools read them."""

import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.comparison.processes import in_background

_SPARE_SECONDS = 8


def find_py_spy() -> str | None:
    """`pip install --target` puts programs in the target's own bin."""
    folders = [*os.get_exec_path(), str(Path(sys.executable).parent), *(f"{entry}/bin" for entry in sys.path)]
    return shutil.which("py-spy", path=os.pathsep.join(folders))


@dataclass(frozen=True)
class Profiler:
    file: Path
    native: bool
    seconds: int = 1

    def record(self, label: str, processes: dict[str, int]) -> None:
        """Adds each process's stacks to the file, under the label and the process's role."""
        samplers = {role: in_background(self._sample, pid) for role, pid in processes.items()}
        with self.file.open("a") as file:
            for role, sampler in samplers.items():
                try:
                    file.writelines(f"{label};{role};{line}\n" for line in sampler.result())
                except (OSError, RuntimeError, subprocess.TimeoutExpired) as error:
                    print(f"py-spy failed on the {role}: {error}", flush=True)

    def _sample(self, pid: int) -> list[str]:
        # Native stacks can be read only from a paused process, so they are sampled less often.
        manner = ["--native", "--rate=50"] if self.native else ["--nonblocking", "--rate=400"]
        with tempfile.NamedTemporaryFile("r") as stacks:
            command = [find_py_spy(), "record", "--threads", "--format=raw", *manner]
            command += [f"--duration={self.seconds}", f"--pid={pid}", f"--output={stacks.name}"]
            done = subprocess.run(
                command, capture_output=True, text=True, timeout=self.seconds + _SPARE_SECONDS
            )
            if done.returncode:
                raise RuntimeError(done.stderr.strip()[-300:])
            return stacks.read().splitlines()

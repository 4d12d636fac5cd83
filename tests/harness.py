"""Real server processes on free ports, for tests and benchmarks."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).resolve().parent.parent
_START_SECONDS = 240  # a first start on a GPU compiles the kernels
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def server_command(*flags, launcher=None):
    """Later flags win, so a caller may choose its own ports. `launcher` is a script to run instead."""
    program = [str(launcher)] if launcher else ["-m", "fuseline_server"]
    return [sys.executable, *program, "--port", "0", "--metrics-port", "0", *map(str, flags)]


def python_path(tree=ROOT):
    """A PYTHONPATH that takes Fuseline's packages from `tree`, whatever is installed."""
    paths = [str(tree / part) for part in ("client", "server", "kernels")]
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    paths += [str(Path(path).absolute()) for path in inherited if path]
    return os.pathsep.join(paths)


def server_environment(extra=None):
    return {**os.environ, "PYTHONPATH": python_path(), **(extra or {})}


def run_server(*flags, env=None, launcher=None):
    """Run a server that is expected to exit by itself: --check, or a start that fails."""
    return subprocess.run(
        server_command(*flags, launcher=launcher),
        env=server_environment(env),
        capture_output=True,
        text=True,
        timeout=_START_SECONDS,
    )


def wait_until(condition, seconds=30, what="the condition"):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.02)
    return value


def open_paths(pid):
    """What each of a process's descriptors refers to. One that closes meanwhile is left out."""
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            yield str(link.readlink())


def resident_bytes(processes):
    """Memory that several of them map counts for each."""
    return sum(process.memory_info().rss for process in processes)


def private_bytes(processes):
    return sum(memory.rss - memory.shared for memory in (process.memory_info() for process in processes))


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def descriptors(processes):
    return sum(process.num_fds() for process in processes)


@contextlib.contextmanager
def stopped(*processes):
    """They keep their sockets open and say nothing, as a host that hangs does."""
    try:
        for process in processes:
            process.suspend()
        wait_until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in processes), what="a stop")
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    """A server that is SERVING once constructed (or only listening, with `ready=False`)."""

    def __init__(self, *flags, env=None, launcher=None, ready=True, **process_options):
        self._folder = Path(tempfile.mkdtemp(prefix="fl-"))
        self._log = self._folder / "log"
        self._final_log = None
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                server_command(*flags, launcher=launcher),
                # What a killed server leaves in its temporary folder goes with ours.
                env=server_environment({"TMPDIR": str(self._folder), **(env or {})}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                **process_options,
            )
        self.pid = self.process.pid
        try:
            ports = self.wait_for_log(r'listening.*\bport"?[=:] ?(\d+).*metrics_port"?[=:] ?(\d+)')
            self.port, self.metrics_port = map(int, ports.groups())
            http = re.search(r'listening.*http_port"?[=:] ?(\d+)', self.log)
            self.http_port = int(http[1]) if http else None
            self.address = f"127.0.0.1:{self.port}"
            if ready:
                self.wait_for_log(r'INFO serving |"message": "serving"')
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def log(self):
        return self._log.read_text(errors="replace") if self._final_log is None else self._final_log

    def family(self):
        """The engine's process, and then its gateways."""
        engine = psutil.Process(self.pid)
        return [engine, *engine.children()]

    def gateways(self):
        return self.family()[1:]

    def peers_of(self, process):
        """The ports from which gRPC connections lead to one of the server's processes."""
        connections = (each for each in process.net_connections("tcp") if each.laddr.port == self.port)
        return {each.raddr.port for each in connections if each.status == psutil.CONN_ESTABLISHED}

    def wait_for_log(self, pattern):
        def find():
            exited = self.process.poll() is not None
            match = re.search(pattern, self.log)
            if exited and not match:
                raise RuntimeError(f"the server exited with status {self.process.returncode}:\n{self.log}")
            return match

        try:
            return wait_until(find, _START_SECONDS, f"{pattern!r} in the server's log")
        except TimeoutError as error:
            error.add_note(self.log)
            raise

    def metrics_text(self):
        with _DIRECT.open(f"http://127.0.0.1:{self.metrics_port}/metrics", timeout=30) as response:
            return response.read().decode()

    def http_status(self, path):
        """What the metrics port answers."""
        try:
            with _DIRECT.open(f"http://127.0.0.1:{self.metrics_port}{path}", timeout=30) as response:
                return response.status
        except urllib.error.HTTPError as error:
            with error:
                return error.code

    def samples(self):
        return [s for family in text_string_to_metric_families(self.metrics_text()) for s in family.samples]

    def metric(self, name, **labels):
        """The sum of the series that have these labels: 0 if there are none."""
        lines = "".join(line for line in self.metrics_text().splitlines(True) if line.startswith(name))
        samples = (s for family in text_string_to_metric_families(lines) for s in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def terminate(self):
        """Send SIGTERM, without waiting."""
        self.process.send_signal(signal.SIGTERM)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def wait(self, timeout=30):
        """The exit status."""
        return self.process.wait(timeout)

    def close(self):
        self.kill()
        self._final_log = self.log
        shutil.rmtree(self._folder, ignore_errors=True)

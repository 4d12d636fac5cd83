"""Prometheus, Traefik and the like as real processes on loopback. A test skips if its program is absent."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import urllib.parse
import urllib.request

import grpc
import pytest
import yaml
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.deploy.files import DOCKER, read_yaml
from tests.harness import wait_until

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def need(*programs):
    for program in programs:
        if shutil.which(program) is None:
            pytest.skip(f"needs {program} on PATH")


def run(program, *arguments, env=None, fails=False, **options):
    """Its standard output; or, if it is meant to fail, its standard error."""
    need(program)
    done = subprocess.run(
        [program, *map(str, arguments)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        **options,
    )
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stderr if fails else done.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def running(folder, program, *arguments, ready):
    """Runs a program in `folder`, from when `ready()` is true. Until then that may raise OSError."""
    need(program)
    log = folder / f"{program}.log"

    def has_started():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(OSError):
            return ready()

    with log.open("w") as output:
        process = subprocess.Popen([program, *map(str, arguments)], cwd=folder, stdout=output, stderr=output)
    try:
        wait_until(has_started, 120, f"{program} to start")
        yield process
    finally:
        process.kill()
        process.wait()


class Prometheus:
    def __init__(self, address):
        self._address = address

    def get(self, path, **parameters):
        url = f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with DIRECT.open(url, timeout=30) as response:
            return json.load(response)["data"]

    def series(self, query):
        """Pairs of labels and a value."""
        return [(s["metric"], float(s["value"][1])) for s in self.get("query", query=query)["result"]]

    def values(self, query):
        return [value for _, value in self.series(query)]


@contextlib.contextmanager
def prometheus(folder, jobs):
    """With the project's config and alerts, but these jobs, and in a hurry."""
    config = read_yaml("prometheus/prometheus.yml")
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["rule_files"] = [str(DOCKER / "prometheus" / name) for name in config["rule_files"]]
    config["scrape_configs"] = jobs
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    api = Prometheus(address := f"127.0.0.1:{free_port()}")
    with running(
        folder,
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={address}",
        ready=lambda: api.values("vector(1)"),
    ):
        yield api


@contextlib.contextmanager
def traefik(folder, servers):
    """With the project's config, in front of these servers. Yields its address."""
    config, routes = read_yaml("traefik/traefik.yaml"), read_yaml("traefik/replicas.yaml")

    config["entryPoints"]["grpc"]["address"] = address = f"127.0.0.1:{free_port()}"
    balancer = routes["http"]["services"]["fuseline"]["loadBalancer"]
    balancer["servers"] = [{"url": f"h2c://{server.address}"} for server in servers]
    (folder / "traefik.yaml").write_text(yaml.safe_dump(config))
    (folder / config["providers"]["file"]["filename"]).write_text(yaml.safe_dump(routes))

    def routes_calls():
        with grpc.insecure_channel(address) as channel, contextlib.suppress(grpc.RpcError):
            return HealthStub(channel).Check(HealthCheckRequest(), timeout=5).status

    with running(folder, "traefik", "--configFile", "traefik.yaml", ready=routes_calls):
        yield address


def compose_config(*overrides, cwd=DOCKER, **variables):
    """What Compose makes of compose.yaml and each compose.OVERRIDE.yaml, without the operator's .env."""
    files = ["--file=compose.yaml", *(f"--file=compose.{name}.yaml" for name in overrides)]
    arguments = ["--env-file", os.devnull, *files, "config", "--format", "json"]
    return json.loads(run("docker-compose", *arguments, cwd=cwd, env=variables))

"""Compose's own reading of the files, and a real server started with the settings that it gives."""

import re
import shutil
from pathlib import Path

import pytest

from fuseline import Client, PermissionDeniedError, UnauthenticatedError
from fuseline_server.settings import Settings
from tests.deploy.files import DASHBOARD, DOCKER, image_environment, read_yaml
from tests.deploy.programs import compose_config, run
from tests.harness import ROOT

PUBLIC = {"PUBLISH_ADDRESS": "0.0.0.0"}


def on_host(service, path):
    """The file behind a path in a container."""
    (mount,) = (m for m in service["volumes"] if Path(path).is_relative_to(m["target"]))
    return Path(mount["source"]) / Path(path).relative_to(mount["target"])


def settings_here(config, folder):
    """The server's variables in its container, with paths on this machine and its ports on loopback."""
    service = config["services"]["fuseline"]
    variables = image_environment() | service["environment"] | {"FUSELINE_HOST": "127.0.0.1"}
    variables["FUSELINE_CONFIG"] = str(on_host(service, variables["FUSELINE_CONFIG"]))
    variables["FUSELINE_STATE_DIR"] = str(folder / "state")
    for secret in service.get("secrets", []):
        (name,) = (name for name, value in variables.items() if value == secret["target"])
        variables[name] = config["secrets"][secret["source"]]["file"]
    return variables


@pytest.mark.parametrize("overrides", [[], ["cpu"], ["public"], ["cpu", "public"]])
def test_every_file_that_is_named_exists(overrides):
    services = compose_config(*overrides, **PUBLIC)["services"]
    server, grafana = services["fuseline"], services["grafana"]
    mounts = [m for service in services.values() for m in service["volumes"] if m["type"] == "bind"]
    files = {Path(m["source"]) for m in mounts} - {Path(server["environment"]["FUSELINE_SOCKET_DIR"])}
    files |= {
        Path(server["build"]["context"], server["build"]["dockerfile"]),
        on_host(server, server["environment"]["FUSELINE_CONFIG"]),
        on_host(services["prometheus"], "/etc/prometheus/prometheus.yml"),
        on_host(grafana, grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]),
        on_host(grafana, read_yaml("grafana/provider.yaml")["providers"][0]["options"]["path"]),
    }
    assert Path(server["build"]["context"]) == ROOT
    assert [file for file in files if not file.exists()] == []


def test_the_services_find_each_other():
    services, scraping = compose_config()["services"], read_yaml("prometheus/prometheus.yml")
    (source,) = read_yaml("grafana/datasource.yaml")["datasources"]
    assert {"fuseline", "prometheus"} <= services.keys()
    assert scraping["scrape_configs"][0]["static_configs"] == [
        {"targets": [f"fuseline:{Settings.metrics_port}"]}
    ]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    assert source["jsonData"]["timeInterval"] == scraping["global"]["scrape_interval"]
    assert source["type"] == DASHBOARD["templating"]["list"][0]["query"]


def test_only_the_public_override_leaves_loopback():
    def beyond_loopback(config):
        services = config["services"].items()
        return [name for name, s in services for port in s.get("ports", []) if port["host_ip"] != "127.0.0.1"]

    assert beyond_loopback(compose_config(**PUBLIC)) == []
    assert beyond_loopback(compose_config("public", **PUBLIC)) == ["fuseline"]
    files = ["-f", "compose.yaml", "-f", "compose.public.yaml"]
    assert "PUBLISH_ADDRESS" in run("docker-compose", *files, "config", cwd=DOCKER, fails=True)


def test_there_is_no_default_password_or_token():
    services = compose_config()["services"]
    names = [name for service in services.values() for name in service.get("environment", {})]
    assert [name for name in names if re.search("PASSWORD|TOKEN|SECRET", name)] == []
    # Or Grafana would make an account with its own default password.
    assert services["grafana"]["environment"]["GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION"] == "true"


def test_a_gpu_is_required_unless_the_override_says_otherwise():
    gpu, cpu = (compose_config(*names, GPU="3")["services"]["fuseline"] for names in ([], ["cpu"]))
    (device,) = gpu["deploy"]["resources"]["reservations"]["devices"]
    assert device == {"driver": "nvidia", "device_ids": ["3"], "capabilities": ["gpu"]}
    assert (image_environment() | gpu["environment"])["FUSELINE_DEVICE"] == "cuda"
    assert "deploy" not in cpu
    assert (
        int(gpu["stop_grace_period"].removesuffix("s")) >= Settings.drain_delay + Settings.drain_timeout + 2
    )


def test_the_example_works_at_once(start_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    config = compose_config("cpu", SOCKETS_UNDER=str(folder))
    service = config["services"]["fuseline"]
    assert on_host(service, service["environment"]["FUSELINE_SOCKET_DIR"]) == folder / "sockets"
    with Client(start_server(env=settings_here(config, folder)).address) as client:
        assert client.dense("example", [1, 1, 1, 1]).tolist() == [5, 0, 1.5]
        assert client.transport == "shm"
        client.put_layer("uploaded", [[1, 2]])
    assert len(list(folder.glob("sockets/*.sock"))) == len(list(folder.glob("state/uploaded-*"))) == 1


def test_the_public_override_asks_for_tokens(start_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    for name in ("compose.yaml", "compose.cpu.yaml", "compose.public.yaml"):
        shutil.copy(DOCKER / name, folder)
    (folder / "secrets").mkdir()
    for name in ("token", "admin-token"):
        (folder / "secrets" / name).write_text(f"{name}-for-this-test\n")
    variables = {"SOCKETS_UNDER": str(folder), "WEIGHTS_DIR": str(DOCKER / "weights"), **PUBLIC}
    server = start_server(env=settings_here(compose_config("cpu", "public", cwd=folder, **variables), folder))

    with Client(server.address) as client, pytest.raises(UnauthenticatedError):
        client.layers()
    with Client(server.address, token="token-for-this-test") as client, pytest.raises(PermissionDeniedError):
        client.put_layer("uploaded", [[1, 2]])
    with Client(server.address, token="admin-token-for-this-test") as client:
        assert client.put_layer("uploaded", [[1, 2]]).in_features == 2

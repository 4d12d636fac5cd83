"""The manifests as kustomize builds them: against Kubernetes' schemas, each other, and the server."""

import pytest
import yaml

from fuseline_server.settings import parse_settings
from tests.deploy.files import DOCKER, image_environment, read_yaml
from tests.deploy.programs import run
from tests.harness import run_server


@pytest.fixture(scope="module")
def manifests():
    return {
        each["kind"]: each for each in yaml.safe_load_all(run("kustomize", "build", DOCKER / "kubernetes"))
    }


@pytest.fixture(scope="module")
def pod(manifests):
    return manifests["Deployment"]["spec"]["template"]


@pytest.mark.parametrize("release", ["1.31", "1.34"])
def test_they_fit_the_strict_schemas(manifests, release):
    schemas = pytest.importorskip("kubernetes_validate")
    assert len(manifests) == 5
    for manifest in manifests.values():
        schemas.validate(manifest, release, strict=True)


def test_probes_and_grace_fit_the_servers_settings(pod):
    (container,) = pod["spec"]["containers"]
    settings = parse_settings(
        [], image_environment() | {each["name"]: each["value"] for each in container["env"]}
    )
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert ports == {"grpc": settings.port, "metrics": settings.metrics_port}
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert container[probe]["grpc"] == {"port": settings.port}
    assert settings.drain_delay > 0
    assert pod["spec"]["terminationGracePeriodSeconds"] >= settings.drain_delay + settings.drain_timeout + 2
    assert (settings.device, container["resources"]["limits"]["nvidia.com/gpu"]) == ("cuda", 1)
    # An upload would reach one replica only.
    assert (settings.on_loopback, settings.allow_remote_writes, settings.admin_token_file) == (
        False,
        False,
        None,
    )


def test_they_name_each_other(manifests, pod):
    service, budget, scaler = (
        manifests[kind]["spec"] for kind in ("Service", "PodDisruptionBudget", "HorizontalPodAutoscaler")
    )
    (job,) = read_yaml("kubernetes/monitoring/scrape.yaml")
    (rule,) = read_yaml("kubernetes/monitoring/adapter-values.yaml")["rules"]["custom"]
    scraped = dict([job["kubernetes_sd_configs"][0]["selectors"][0]["label"].split("=")])
    assert service["selector"] == budget["selector"]["matchLabels"] == scraped == pod["metadata"]["labels"]
    assert service["clusterIP"] == "None"
    assert scaler["scaleTargetRef"]["name"] == manifests["Deployment"]["metadata"]["name"]
    assert scaler["metrics"][0]["pods"]["metric"]["name"] == rule["name"]["as"]
    assert pod["spec"]["volumes"][0]["configMap"]["name"] == manifests["ConfigMap"]["metadata"]["name"]


def test_the_layers_load_from_the_example_weights(manifests, tmp_path):
    config = tmp_path / "layers.yaml"
    config.write_text(
        manifests["ConfigMap"]["data"]["layers.yaml"].replace("/weights/", f"{DOCKER}/weights/")
    )
    checked = run_server("--check", "--config", config)
    assert checked.returncode == 0, checked.stderr
    assert "example" in checked.stdout

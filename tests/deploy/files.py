"""The deployment's files, and the queries in them."""

import json
import re

import yaml

from tests.harness import ROOT

DOCKER = ROOT / "docker"
DASHBOARD = json.loads((DOCKER / "grafana/dashboards/fuseline.json").read_text())
GPU_GAUGE = re.compile("fuseline_gpu_(?:memory|utilization)")


def read_yaml(name):
    return yaml.safe_load((DOCKER / name).read_text())


def panel_queries(interval="1m", **chosen):
    """Each query by "TITLE/LETTER", as Grafana sends it. A variable that is not `chosen` is on All."""
    values = {v["name"]: v["allValue"] for v in DASHBOARD["templating"]["list"] if v["type"] == "query"}
    values |= {"__rate_interval": interval, **chosen}
    return {
        f"{panel['title']}/{target['refId']}": re.sub(
            r"\$(\w+)", lambda name: values[name[1]], target["expr"]
        )
        for panel in DASHBOARD["panels"]
        for target in panel.get("targets", [])
    }


def alert_queries():
    groups = read_yaml("prometheus/alerts.yml")["groups"]
    return {rule["alert"]: rule["expr"] for group in groups for rule in group["rules"]}


def autoscaler_query(matchers):
    """What prometheus-adapter asks for the pods that `matchers` select."""
    (rule,) = read_yaml("kubernetes/monitoring/adapter-values.yaml")["rules"]["custom"]
    return rule["metricsQuery"].replace("<<.GroupBy>>", "pod").replace("<<.LabelMatchers>>", matchers)


def metrics_in(*queries):
    """The server's metrics that these queries read."""
    return {name for query in queries for name in re.findall(r"\b(?:fuseline|process)_\w+", query)}


def image_environment():
    """The server's variables that the Dockerfile sets."""
    runtime = (DOCKER / "Dockerfile").read_text().rpartition("\nFROM ")[2]
    return dict(re.findall(r"(FUSELINE_\w+)=(\S+)", runtime))

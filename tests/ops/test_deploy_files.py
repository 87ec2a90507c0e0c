"""The files under deploy/, as far as their own tools can check them without Docker or Grafana."""

import json
import re
import runpy
import shlex
import shutil
import tomllib
import zipfile
from pathlib import Path

import pytest
import yaml
from ops.chart import CHART, VERSION
from ops.programs import DEPLOY, ROOT, run
from packaging.requirements import Requirement

from vllm_sink.server.metrics import catalog

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
ALERT_TESTS = Path(__file__).with_name("alerts_test.yaml")
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()


def compose(*files):
    flags = [f"--file={DEPLOY / name}" for name in files]
    return json.loads(run("docker-compose", *flags, "config", "--format=json", env={"HOME": "/nonexistent"}))


def test_the_dashboard_is_what_its_source_builds():
    build = runpy.run_path(str(DEPLOY / "grafana" / "build_dashboard.py"))["build"]
    assert json.loads(build()) == json.loads((DEPLOY / "grafana" / "dashboard.json").read_text())


@pytest.mark.parametrize("path", ["deploy/grafana/dashboard.json", "docs/metrics.md"])
def test_every_metric_is_shown_and_documented(path):
    histograms = [name for name, _, _ in catalog.HISTOGRAMS.values()]
    names = [*catalog.COUNTERS, *catalog.GAUGES, *histograms, catalog.REFUSALS[0], catalog.INFO[0]]
    names += [name for name, _ in catalog.EVENTS.values()]
    text = (ROOT / path).read_text()
    assert [name for name in names if catalog.PREFIX + name not in text] == []


def test_alerts_fire_when_they_should_and_only_then():
    assert "SUCCESS" in run("promtool", "test", "rules", ALERT_TESTS)


def test_every_alert_has_a_runbook_and_a_test():
    (group,) = yaml.safe_load((DEPLOY / "prometheus" / "alerts.yaml").read_text())["groups"]
    for rule in group["rules"]:
        page, anchor = rule["annotations"]["runbook"].split("#")
        assert anchor == rule["alert"].lower()
        assert f"\n## {rule['alert']}\n" in (ROOT / page).read_text()
        assert f"alertname: {rule['alert']}\n" in ALERT_TESTS.read_text()


def test_compose_wires_its_services_together_on_loopback():
    services = compose("compose.yaml")["services"]
    ports = {name: service["ports"][0] for name, service in services.items()}
    assert {port["host_ip"] for port in ports.values()} == {"127.0.0.1"}
    mounts = [
        mount for service in services.values() for mount in service["volumes"] if mount["type"] == "bind"
    ]
    assert [mount["source"] for mount in mounts if not Path(mount["source"]).exists()] == []

    scraping = DEPLOY / "prometheus" / "prometheus.yaml"
    assert "5 rules found" in run("promtool", "check", "config", scraping)
    assert f"server:{ports['server']['target']}" in scraping.read_text()
    datasource = DEPLOY / "grafana" / "provisioning" / "datasources" / "prometheus.yaml"
    assert f"http://prometheus:{ports['prometheus']['target']}" in datasource.read_text()


def test_compose_without_a_gpu_asks_for_none():
    server = compose("compose.yaml", "compose.cpu.yaml")["services"]["server"]
    assert server["environment"]["VLLM_SINK_CPU"] == "1"
    assert "deploy" not in server


def test_versions_agree():
    assert re.search(r"vllm-router==\S+", DOCKERFILE)[0] in (ROOT / ".ci" / "install-tools").read_text()
    requirements = map(Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"]["ray"])
    allowed = {requirement.name: requirement.specifier for requirement in requirements}
    assert re.search(r"vllm-openai:v(\S+)", DOCKERFILE)[1] in allowed["vllm"]
    assert (
        re.search(r"rayVersion: (\S+)", (CHART / "templates" / "_ray.tpl").read_text())[1] in allowed["ray"]
    )


@pytest.mark.slow
def test_what_the_dockerfile_copies_builds_the_plugin(tmp_path):
    allowed = (DEPLOY / "Dockerfile.dockerignore").read_text().split()
    for line in re.findall(r"^COPY (.+)", DOCKERFILE, re.MULTILINE):
        for name in shlex.split(line)[:-1]:
            assert f"!{name}" in allowed
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    run("uv", "build", "--wheel", tmp_path)
    with zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))) as wheel:
        entry_points = wheel.read(f"vllm_sink-{VERSION}.dist-info/entry_points.txt")
        assert "vllm_sink/plugin.py" in wheel.namelist()
    assert b"vllm.general_plugins" in entry_points

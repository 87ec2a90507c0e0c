"""The workflows, as far as they can be checked without GitHub, and the chart that a release publishes."""

import os
import sys
from pathlib import Path

import pytest
import yaml
from ops.chart import CHART, EXAMPLES, VERSION, pod_templates
from ops.programs import ROOT, program, run

from scripts import package_chart

IMAGE = "registry.example:5000/team/vllm-sink"


@pytest.fixture(autouse=True)
def helm_on_the_path(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(program("helm")).parent), prepend=os.pathsep)


def test_the_workflows_and_their_scripts_pass_their_linters():
    workflows = sorted((ROOT / ".github" / "workflows").glob("*.yaml"))
    assert workflows
    assert run("actionlint", f"-shellcheck={program('shellcheck')}", *workflows, cwd=ROOT) == ""
    assert run("shellcheck", ROOT / ".github" / "fetch-shared", *(ROOT / ".ci").iterdir()) == ""


@pytest.mark.parametrize("module", ["scripts.package_chart", "scripts.vllm_record"])
def test_what_the_workflows_run_needs_no_package(module):
    assert f"python -m {module}" in run(sys.executable, "-S", "-m", module, "--help", cwd=ROOT)


def test_the_released_chart_runs_each_example_as_it_stands(tmp_path):
    package_chart.main([f"v{VERSION}", IMAGE, str(tmp_path)])
    for example in EXAMPLES:
        values = CHART / "examples" / f"{example}.yaml"
        text = run("helm", "template", tmp_path / f"vllm-sink-{VERSION}.tgz", "--values", values)
        pods = [pod for item in yaml.load_all(text, yaml.CSafeLoader) for pod in pod_templates(item)]
        servers = [pod["spec"]["containers"][0] for pod in pods]
        assert {server["image"] for server in servers if server["name"] == "vllm"} == {f"{IMAGE}:{VERSION}"}


@pytest.mark.parametrize(
    ("tag", "image", "message"),
    [("v0.0.1", IMAGE, f"has the version {VERSION}"), (f"v{VERSION}", f"{IMAGE}:1", "helm lint failed")],
)
def test_a_wrong_tag_or_image_packages_nothing(tag, image, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        package_chart.main([tag, image, str(tmp_path)])
    assert list(tmp_path.iterdir()) == []

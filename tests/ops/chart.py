"""Renders the Helm chart, and reads its pods as a kubelet would."""

import json
import re
from pathlib import Path

import yaml
from ops.programs import ROOT, run

CHART = ROOT / "helm" / "vllm-sink"
VERSION = yaml.safe_load((CHART / "Chart.yaml").read_text())["version"]
EXAMPLES = sorted(path.stem for path in (CHART / "examples").glob("*.yaml"))


def example_flags(example):
    """With an image, as a released chart has."""
    flags = ["--values", CHART / "examples" / f"{example}.yaml"] if example else []
    return ["--values", Path(__file__).with_name("image_values.yaml"), *flags]


def render(example=None, **values):
    """The objects of release `llm` in namespace `ai`, by "Kind/name"."""
    flags = [*example_flags(example), "--values", "-", "--namespace", "ai"]
    text = run("helm", "template", "llm", CHART, *flags, input=json.dumps(values))
    objects = filter(None, yaml.load_all(text, yaml.CSafeLoader))
    return {f"{item['kind']}/{item['metadata']['name']}": item for item in objects}


def pod_templates(item):
    spec = item.get("spec", {})
    cluster = spec.get("rayClusterConfig", spec)
    groups = [cluster, cluster.get("headGroupSpec", {}), *cluster.get("workerGroupSpecs", [])]
    return [group["template"] for group in groups if "template" in group]


def container_of(item):
    return pod_templates(item)[0]["spec"]["containers"][0]


def init_containers_of(item):
    return {container["name"]: container for container in pod_templates(item)[0]["spec"]["initContainers"]}


def serve_config(objects):
    return yaml.safe_load(objects["RayService/llm"]["spec"]["serveConfigV2"])


def served_model(**values):
    (model,) = serve_config(render("ray-serve", **values))["applications"][0]["args"]["llm_configs"]
    return model


def launch_of(container):
    """The command and environment after Kubernetes' expansion of $(NAME) and $$."""
    env = {}

    def expand(text):
        return re.sub(r"\$\$|\$\((\w+)\)", lambda ref: env.get(ref[1], ref[0]) if ref[1] else "$", text)

    for variable in container["env"]:
        if "value" in variable:
            env[variable["name"]] = expand(variable["value"])
    return [expand(word) for word in container.get("command", []) + container.get("args", [])], env

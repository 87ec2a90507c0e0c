"""Run by `local_ray` only: holds a Ray node, deploys FOLDER/serve.json and keeps FOLDER/status.json fresh."""

import json
import socket
import sys
import time
from pathlib import Path

import ray


def deploy(config):
    """What Ray's dashboard does for KubeRay and for `serve deploy`."""
    from ray.serve._private.api import serve_start
    from ray.serve.schema import ServeDeploySchema

    client = serve_start(http_options={**config["http_options"], "host": "127.0.0.1"})
    client.deploy_apps(ServeDeploySchema.model_validate(config))


def application_status():
    from ray import serve

    application = serve.status().applications["vllm-sink"]
    servers = [status for name, status in application.deployments.items() if name.startswith("LLMServer")]
    return {
        "state": application.status.value,
        "replicas": sum(status.replica_states.get("RUNNING", 0) for status in servers),
    }


def main(folder, temp):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    assert (Path.home() / "ray_bootstrap_config.yaml").exists()
    node = ray.init(
        address="local",
        num_cpus=4,
        num_gpus=2,
        include_dashboard=False,
        object_store_memory=100 * 2**20,
        _node_ip_address="127.0.0.1",
        _temp_dir=temp,
        _metrics_export_port=8080,
    )
    if config := json.loads((folder / "serve.json").read_text()):
        deploy(config)
    while True:
        status = {"address": node.address_info["gcs_address"], **(application_status() if config else {})}
        (folder / "status.new").write_text(json.dumps(status))
        (folder / "status.new").rename(folder / "status.json")
        time.sleep(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])

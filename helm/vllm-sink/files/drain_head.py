"""A multi-node worker's preStop hook. The model cannot run without this pod, so the server drains too."""

from pathlib import Path

import psutil
import ray


@ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001}, max_retries=0)
def drain_server():
    server = psutil.Process(int((Path.home() / "server.pid").read_text()))
    server.terminate()
    server.wait()


ray.init(address="auto")
ray.get(drain_server.remote())

"""A real Prometheus that scrapes as the chart's ServiceMonitor would have it, and the dashboard's queries."""

import json
import re
from contextlib import contextmanager
from dataclasses import dataclass

import yaml
from ops.programs import DEPLOY, eventually, get, program, running
from support.server import free_port

DASHBOARD = json.loads((DEPLOY / "grafana" / "dashboard.json").read_text())
QUERIES = {
    (panel["title"], target.get("legendFormat")): target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", [])
}


@dataclass
class Prometheus:
    url: str

    def api(self, path, **params):
        body = get(f"{self.url}/api/v1/{path}", params=params).json()
        assert body["status"] == "success", body
        return body["data"]

    def query(self, expression, **params):
        """Each series' labels and value."""
        result = self.api("query", query=expression, **params)["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]

    def value(self, expression, **params):
        return sum(value for _, value in self.query(expression, **params))

    def panel(self, title, legend, model_name=".+", **params):
        """A dashboard query with Grafana's variables filled in; rates cover all that was scraped."""
        variables = {"namespace": "ai", "job": "llm", "model_name": model_name, "__rate_interval": "1h"}
        return self.query(
            re.sub(r"\$(\w+)", lambda name: variables[name[1]], QUERIES[title, legend]), **params
        )


@contextmanager
def prometheus(folder, objects, targets):
    """Scrapes `targets`, and loads the rules, for the rendered chart `objects`."""
    (endpoint,) = objects["ServiceMonitor/llm"]["spec"]["endpoints"]
    relabelings = [
        {key.replace("Label", "_label"): value for key, value in rule.items()}
        for rule in endpoint.get("metricRelabelings", [])
    ]
    job = {
        "job_name": "llm",
        "static_configs": [{"targets": targets, "labels": {"namespace": "ai"}}],
        "metric_relabel_configs": relabelings,
    }
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [job],
    }
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    (folder / "rules.yaml").write_text(yaml.safe_dump(objects["PrometheusRule/llm"]["spec"]))
    address = f"127.0.0.1:{free_port()}"
    command = [
        program("prometheus"),
        f"--config.file={folder / 'prometheus.yaml'}",
        f"--storage.tsdb.path={folder / 'tsdb'}",
        f"--web.listen-address={address}",
    ]
    with running(command, folder / "prometheus.log") as process:
        server = Prometheus(f"http://{address}")
        eventually(
            lambda: get(f"{server.url}/-/ready").is_success and server.value("up") == len(targets), process
        )
        yield server

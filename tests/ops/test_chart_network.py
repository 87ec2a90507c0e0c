"""Who can reach the chart's pods."""

import pytest
from ops.chart import pod_templates, render

GATEWAY = [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "gateway"}}}]


@pytest.mark.parametrize(
    "values",
    [
        {"allowUnauthenticated": True},
        {"env": {"VLLM_API_KEY": "key"}},
        {"extraArgs": ["--api-key", "key"]},
    ],
)
def test_an_ingress_needs_a_key_or_the_opt_out(values):
    assert "Ingress/llm" in render("cpu", ingress={"enabled": True, "host": "a.example"}, **values)


def test_the_ingress_lets_long_chats_and_slow_answers_through():
    annotations = render("chat", ingress={"annotations": {"mine": "kept"}})["Ingress/llm"]["metadata"][
        "annotations"
    ]
    assert annotations == {
        "mine": "kept",
        "nginx.ingress.kubernetes.io/proxy-body-size": "576m",
        "nginx.ingress.kubernetes.io/proxy-read-timeout": "3600",
    }


def test_the_route_leads_the_guarded_paths_to_the_service_without_a_timeout():
    parents = [{"name": "public", "namespace": "gateway"}]
    objects = render("chat", httpRoute={"enabled": True, "parentRefs": parents, "hostnames": ["*.example"]})
    (port,) = objects["Service/llm"]["spec"]["ports"]
    assert objects["HTTPRoute/llm"]["spec"] == {
        "parentRefs": parents,
        "hostnames": ["*.example"],
        "rules": [
            {
                "matches": [{"path": {"type": "PathPrefix", "value": "/v1"}}],
                "timeouts": {"request": "0s"},
                "backendRefs": [{"name": "llm", "port": port["port"]}],
            }
        ],
    }


@pytest.mark.parametrize("example", ["chat", "multi-node", "ray-serve"])
def test_the_policy_covers_every_pod_and_opens_only_the_api_and_metrics(example):
    objects = render(example, networkPolicy={"enabled": True, "from": GATEWAY})
    policy = objects["NetworkPolicy/llm"]["spec"]
    pods = [pod for item in objects.values() for pod in pod_templates(item)]
    assert len(pods) == 2
    for pod in pods:
        assert policy["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()

    members, clients, *operator = policy["ingress"]
    assert members == {"from": [{"podSelector": policy["podSelector"]}]}
    (metrics,) = objects["Service/llm-replicas"]["spec"]["ports"]
    assert (clients["from"], {port["port"] for port in clients["ports"]}) == (
        GATEWAY,
        {8000, metrics["port"]},
    )
    assert [rule["ports"] for rule in operator] == [[{"port": 8265}, {"port": 8000}]] * (
        example == "ray-serve"
    )


def test_by_default_the_policy_admits_its_own_namespace():
    policy = render("cpu", networkPolicy={"enabled": True})["NetworkPolicy/llm"]["spec"]
    assert policy["ingress"][1]["from"] == [{"podSelector": {}}]

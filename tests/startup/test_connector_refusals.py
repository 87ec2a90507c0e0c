"""Which KV connectors start with the policy, and in which forms."""

import re

import pytest
from support.tiny import tiny_model
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.engine.arg_utils import EngineArgs

from vllm_sink.policy import PolicyError

SERVED = ("OffloadingConnector", "NixlConnector", "NixlPullConnector")


def configure(model=None, **arguments):
    policy = {"kv_policy": {"name": "sink"}}
    return EngineArgs(model or tiny_model(), additional_config=policy, **arguments).create_engine_config()


def transfer(name, options=None, **fields):
    config = KVTransferConfig(
        kv_connector=name, kv_role="kv_both", kv_connector_extra_config=options or {}, **fields
    )
    return {"kv_transfer_config": config}


@pytest.mark.parametrize("name", SERVED)
def test_one_transfer_config_gives_two_engines_our_connector(name):
    arguments = transfer(name)
    for _ in range(2):
        chosen = KVConnectorFactory.get_connector_class(configure(**arguments).kv_transfer_config)
        assert chosen.__module__.startswith("vllm_sink.")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (transfer("ExampleConnector"), "the KV connector ExampleConnector,"),
        (transfer("NixlPushConnector"), "the KV connector NixlPushConnector,"),
        (transfer("MultiConnector", {"connectors": []}), "the KV connector MultiConnector,"),
        ({"kv_offloading_size": 1, "kv_offloading_backend": "lmcache"}, "the KV connector lmcache,"),
        ({"kv_offloading_size": 1, **transfer("NixlConnector")}, "KV offloading beside NixlConnector"),
        (transfer("NixlConnector", {"transfer_mode": "push"}), "option transfer_mode"),
        (transfer("NixlConnector", {"bidirectional_kv_xfer": True}), "option bidirectional_kv_xfer"),
        (transfer("NixlConnector", {"enforce_handshake_compat": False}), "option enforce_handshake_compat"),
        (transfer("NixlConnector", kv_buffer_device="cuda"), "Drop kv_buffer_device"),
        (transfer("OffloadingConnector", {"blocks_per_chunk": 4}), "option blocks_per_chunk"),
        (transfer("OffloadingConnector", {"spec_name": "TieringOffloadingSpec"}), "option spec_name"),
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, "Drop --no-enable-prefix-caching"),
    ],
)
def test_a_refusal_names_the_connector_or_its_option(arguments, message):
    with pytest.raises(PolicyError, match=re.escape(message)):
        configure(**arguments)


@pytest.mark.slow
@pytest.mark.parametrize("name", SERVED[:2])
def test_recurrent_layers_are_refused(name):
    layers = {
        "layer_types": ["linear_attention", "full_attention"],
        "num_experts": 2,
        "num_experts_per_tok": 1,
    }
    with pytest.raises(PolicyError, match=f"{name} on a model with recurrent layers"):
        configure(tiny_model("qwen3_next", **layers), **transfer(name))

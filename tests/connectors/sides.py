"""A prefiller and a decoder on the loopback interface, and a router's two calls."""

from support.engine import Engine, sampling_params
from support.server import free_port

from connectors.chats import BLOCK, POLICY


def nixl_environment():
    return {
        "UCX_TLS": "tcp",
        "UCX_NET_DEVICES": "lo",
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
    }


def transfer_config(role):
    # UCX's own threads would spin.
    extra = {"num_threads": 0}
    return {"kv_connector": "NixlConnector", "kv_role": role, "kv_connector_extra_config": extra}


def side(model, role, policy=POLICY, **options):
    options = {"block_size": BLOCK, "max_num_batched_tokens": 128, **options}
    return Engine(model, policy, env=nixl_environment(), kv_transfer_config=transfer_config(role), **options)


def _generate(llm, prompt, pin, transfer, max_tokens):
    params = sampling_params(pin, max_tokens=max_tokens)
    params.extra_args = {**(params.extra_args or {}), "kv_transfer_params": transfer}
    return llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)[0]


def prefill(engine, prompt, pin=None, max_tokens=1):
    """What a router passes on to the decoder."""
    return engine.call(_generate, prompt, pin, {"do_remote_decode": True}, max_tokens).kv_transfer_params


def decode(engine, prompt, transfer, pin=None):
    return engine.call(_generate, prompt, pin, transfer, 3)

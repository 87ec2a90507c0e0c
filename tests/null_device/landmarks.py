"""Marks in the trace where each step begins, and where each layer's attention begins and ends."""

import functools

from vllm.config import get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.worker.gpu_worker import Worker

from null_device import device
from null_device.replays import ReplayChecker
from null_device.wrapping import wrap


def install():
    checker = ReplayChecker()
    checker.install()
    wrap(Worker, "execute_model", _mark_step)
    wrap(Worker, "initialize_from_config", functools.partial(_watch_layers, checker))


def attention_layers(vllm_config):
    return get_layers_from_vllm_config(vllm_config, Attention).values()


def _mark_step(execute_model, worker, scheduled):
    tokens = scheduled.num_scheduled_tokens.values()
    device.write(f"step {len(tokens)} {max(tokens, default=0)}")
    return execute_model(worker, scheduled)


def _watch_layers(checker, initialize, worker, *args):
    """By now the policy has given the layers their final implementations, and no graph is captured yet."""
    for layer in attention_layers(worker.vllm_config):
        wrap(layer.impl, "forward", functools.partial(_mark_attention, checker))
    return initialize(worker, *args)


def _mark_attention(checker, forward, layer, query, key, value, kv_cache, metadata, *args, **kwargs):
    checker.note_attention(layer.layer_name, metadata)
    device.enqueue(f"attention {layer.layer_name}")
    output = forward(layer, query, key, value, kv_cache, metadata, *args, **kwargs)
    device.enqueue("end")
    return output

"""Marks in the trace where each step begins, and where each layer's attention begins and ends."""

import functools

from vllm.config import get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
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
    return get_layers_from_vllm_config(vllm_config, (Attention, MLAAttention)).values()


def _mark_step(execute_model, worker, scheduled):
    tokens = scheduled.num_scheduled_tokens.values()
    device.write(f"step {len(tokens)} {max(tokens, default=0)}")
    return execute_model(worker, scheduled)


def _watch_layers(checker, initialize, worker, *args):
    """By now the policy has given the layers their final implementations, and no graph is captured yet."""
    for layer in attention_layers(worker.vllm_config):
        mark = functools.partial(_mark_attention, checker, layer.layer_name)
        if isinstance(layer, MLAAttention):
            wrap(layer, "forward_impl", functools.partial(mark, 4))
        else:
            wrap(layer.impl, "forward", functools.partial(mark, 5))
    return initialize(worker, *args)


def _mark_attention(checker, layer_name, metadata_index, forward, *args, **kwargs):
    checker.note_attention(layer_name, args[metadata_index])
    device.enqueue(f"attention {layer_name}")
    output = forward(*args, **kwargs)
    device.enqueue("end")
    return output

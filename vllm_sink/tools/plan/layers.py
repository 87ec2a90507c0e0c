"""Builds a model without its weights, so that its own layers say what they cache."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryDirectory

import torch
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.kv_cache_interface import KVCacheLayerConfig
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

from vllm_sink.compat import index
from vllm_sink.compat.install import install
from vllm_sink.policy import PolicyError, SinkPolicy
from vllm_sink.tools.errors import UserError
from vllm_sink.worker.convert import bound_caches
from vllm_sink.worker.overriding import overriding
from vllm_sink.worker.rope import building_with_fixed_rope, check_modules


@contextmanager
def posing_as_first_rank(num_ranks: int) -> Iterator[None]:
    """Layers divide their heads by the size of the group, and talk to no other rank while they are built."""
    install(index.CPU_WORKER)
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(prefix="vllm-sink-plan-"))
        with set_current_vllm_config(VllmConfig()):
            distributed.init_distributed_environment(1, 0, f"file://{folder}/ranks", 0, "gloo")
            stack.callback(distributed.cleanup_dist_env_and_memory)
            distributed.initialize_model_parallel()
        stack.enter_context(overriding(distributed.get_tp_group(), "world_size", num_ranks))
        yield


def describe_layers(config: VllmConfig) -> dict[str, KVCacheLayerConfig]:
    """This also settles the config's block size, and refuses what a worker would before its trial run."""
    model = _build(config)
    with set_current_vllm_config(config):
        if SinkPolicy.of(config):
            check_modules(model, config.model_config)
            bound_caches(model, config.model_config, config)
        current_platform.update_block_size_for_backend(config)
        return get_kv_cache_layer_configs(config)


def _build(config: VllmConfig) -> torch.nn.Module:
    # A CPU lacks the kernels of most quantizations, and the cache does not depend on them.
    config.quant_config, meta = None, torch.device("meta")
    try:
        with (
            meta,
            overriding(config.device_config, "device", meta),
            set_default_torch_dtype(config.model_config.dtype),
            building_with_fixed_rope(),
        ):
            return initialize_model(config)
    except PolicyError:
        raise
    except Exception as error:  # Each model has checks of its own, and some have code for GPUs only.
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise UserError(
            f"plan cannot build {config.model_config.model} on a CPU ({cause}). Start the server: its "
            "start-up line says how many streams fit."
        ) from error

"""Refuses, at start-up, every combination that the policy cannot serve exactly."""

from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_sink.compat.check import check_vllm
from vllm_sink.cpu_mode import CPU_MODE_VARIABLE, is_cpu_mode
from vllm_sink.policy import VERSION_KEY, PolicyError, SinkPolicy
from vllm_sink.startup.backends import usable_backends
from vllm_sink.startup.connectors import find_connector_conflicts, find_requested_conflicts
from vllm_sink.startup.model_support import find_model_conflicts, shared_window
from vllm_sink.startup.speculation import find_speculation_conflicts

ATTENTION_FUSIONS = ("fuse_attn_quant", "fuse_rope_kvcache", "fuse_qk_norm_rope_kvcache")


def plugin_version() -> str:
    return version("vllm-sink")


def check_versions(vllm_config: VllmConfig) -> None:
    """Run in each worker, which may be on another node than the server."""
    check_vllm()
    expected = vllm_config.additional_config[VERSION_KEY]
    if plugin_version() != expected:
        raise PolicyError(
            f"This worker has vllm-sink {plugin_version()} but the server has {expected}. "
            "Install the same version on every node."
        )


def check_device() -> None:
    if not (current_platform.is_cuda_alike() or is_cpu_mode()):
        raise PolicyError(
            "--kv-policy sink needs an NVIDIA or AMD GPU, and vLLM found none. "
            f"To try it on a CPU, set {CPU_MODE_VARIABLE}=1."
        )


def check_engine(vllm_config: VllmConfig, policy: SinkPolicy) -> None:
    _refuse_first(_find_conflicts(vllm_config, policy))


def check_arguments(engine_args: Any) -> None:
    _refuse_first(find_requested_conflicts(engine_args))


def _refuse_first(conflicts: Iterator[tuple[str, str]]) -> None:
    for cause, way_out in conflicts:
        raise PolicyError(f"--kv-policy sink cannot be used with {cause}. {way_out}.")


def _find_conflicts(config: VllmConfig, policy: SinkPolicy) -> Iterator[tuple[str, str]]:
    cache, parallel, scheduler = config.cache_config, config.parallel_config, config.scheduler_config
    yield from find_connector_conflicts(config)
    if config.attention_config.hisparse_config is not None:
        yield "HiSparse, which manages the KV cache itself", "Drop hisparse_config"
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        yield "context parallelism, which splits a window across GPUs", "Use tensor or pipeline parallelism"
    if parallel.use_ubatching:
        yield "micro-batching, which reorders a batch's pins", "Drop --enable-dbo and --ubatch-size"
    if cache.kv_sharing_fast_prefill:
        yield "--kv-sharing-fast-prefill, which skips positions in some layers", "Drop that flag"
    # vLLM sets this field for either spelling.
    if config.kernel_config.monokernel:
        yield (
            "a model's own decode kernel, which would ignore the pin",
            "Drop --monokernel, or decode_backend from --additional-config",
        )
    if not scheduler.enable_chunked_prefill:
        yield "chunked prefill off, as a long prompt would not fit", "Drop --no-enable-chunked-prefill"
    if scheduler.scheduler_cls is not None:
        yield "another scheduler, because it brings its own", "Drop --scheduler-cls"
    yield from find_model_conflicts(config)
    backends = usable_backends(config.model_config)
    if (backend := config.attention_config.backend) not in (None, *backends):
        names = " or ".join(usable.name for usable in backends)
        yield f"the {backend.name} attention backend, which would ignore the pin", f"Use {names}"
    if envs.VLLM_BATCH_INVARIANT is True:
        yield "batch invariance, as its kernels split their work by the batch", "Unset VLLM_BATCH_INVARIANT"
    if envs.VLLM_USE_RUST_FRONTEND is True:
        yield "the Rust front end, which would skip the policy's checks", "Unset VLLM_USE_RUST_FRONTEND"
    for fusion in ATTENTION_FUSIONS:
        if getattr(config.compilation_config.pass_config, fusion):
            yield f"the compilation pass {fusion}, which bypasses its attention", "Turn the pass off"
    if shared_window(config) is not None and policy.cache > cache.sliding_window:
        yield (
            f"a cache of {policy.cache} tokens, as all layers of this model see only {cache.sliding_window}",
            f"Set --kv-window to at most {cache.sliding_window - policy.sink_tokens}",
        )
    if config.speculative_config is not None:
        yield from find_speculation_conflicts(config.speculative_config, policy)

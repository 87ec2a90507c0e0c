"""Applies the policy to an engine config that vLLM has built for the model's own length."""

from vllm.config import VllmConfig

from vllm_sink.policy import VERSION_KEY, PolicyError, Settings
from vllm_sink.startup.compatibility import check_engine, plugin_version
from vllm_sink.startup.connectors import choose_connector
from vllm_sink.startup.media import configure_media
from vllm_sink.startup.model_support import settle_temperature_tuning, trained_length

SINK_WORKERS = {
    "vllm.v1.worker.gpu_worker.Worker": "vllm_sink.worker.worker.SinkWorker",
    "vllm_sink.cpu.worker.TorchCpuWorker": "vllm_sink.cpu.worker.SinkCpuWorker",
}


def apply_policy(config: VllmConfig, settings: Settings) -> None:
    model = config.model_config
    cache = settings.sink_tokens + settings.window if settings.window and not settings.full_layers else None
    policy = settings.resolve(
        model.max_model_len, trained_length(model, cache), model.get_total_num_hidden_layers()
    )
    check_engine(config, policy)
    configure_media(model)
    settle_temperature_tuning(model)
    # A copy, so that the user's dict can configure another engine. The version keys vLLM's compile cache.
    config.additional_config = {
        **config.additional_config,
        **policy.to_config(),
        VERSION_KEY: plugin_version(),
    }
    _choose_classes(config)
    _raise_length_limit(config, policy.stream_limit)


def _choose_classes(config: VllmConfig) -> None:
    parallel, scheduler = config.parallel_config, config.scheduler_config
    if parallel.worker_cls not in SINK_WORKERS:
        raise PolicyError(
            f"--kv-policy sink brings its own worker and cannot run {parallel.worker_cls}. "
            "Use --worker-extension-cls instead of --worker-cls."
        )
    parallel.worker_cls = SINK_WORKERS[parallel.worker_cls]
    prefix = "Async" if scheduler.async_scheduling else ""
    if config.kv_transfer_config is None:
        scheduler.scheduler_cls = f"vllm_sink.scheduler.scheduler.{prefix}SinkScheduler"
    else:
        scheduler.scheduler_cls = f"vllm_sink.scheduler.connectors.scheduler.{prefix}ConnectedScheduler"
        choose_connector(config)


def _raise_length_limit(config: VllmConfig, stream_limit: int) -> None:
    """To the rest of vLLM, `max_model_len` is the most tokens in a request."""
    model = config.model_config
    if config.cache_config.mamba_block_size == model.max_model_len:
        # vLLM's way of saying "one recurrent state a request".
        config.cache_config.mamba_block_size = stream_limit
    if model.original_max_model_len == -1:
        # Fitting the length to memory would shrink the stream limit, which takes none.
        model.original_max_model_len = model.max_model_len
    model.max_model_len = stream_limit
    if (speculation := config.speculative_config) is not None and speculation.draft_model_config is not None:
        speculation.draft_model_config.max_model_len = stream_limit

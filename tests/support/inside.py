"""Functions for `Engine.call`, which reach into an in-process engine."""

from support.engine import sampling_params, to_result


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def generate_with_poison(llm, prompts, max_tokens, poison_null_block=False, pins=None, sampling=None):
    """After each step, fills every free block that the prefix cache does not hold with NaN."""
    engine, scheduler = llm.llm_engine, scheduler_of(llm)
    caches = engine.model_executor.driver_worker.model_runner.kv_caches
    # A hybrid's recurrent layers see the same memory as bytes.
    caches = [cache for cache in caches if cache.is_floating_point()]
    pool = scheduler.kv_cache_manager.block_pool
    for cache in caches:
        cache[0 if poison_null_block else 1 :] = float("nan")
    for index, prompt in enumerate(prompts):
        params = sampling_params(pins and pins[index], max_tokens=max_tokens, **sampling or {})
        engine.add_request(str(index), {"prompt_token_ids": prompt}, params)
    requests, results = list(scheduler.requests.values()), {}
    while engine.has_unfinished_requests():
        results.update({output.request_id: to_result(output) for output in engine.step()})
        dead = [block.block_id for block in pool.blocks[1:] if not (block.ref_cnt or block.block_hash)]
        for cache in caches:
            cache[dead] = float("nan")
    return list(results.values()), sum(request.num_preemptions for request in requests), pool.get_usage()


def horizons(llm):
    """The scheduler's, and the one by which the API server cuts a chat."""
    from vllm_sink.scheduler.horizon import configured_reach

    scheduler = scheduler_of(llm)
    return scheduler._horizon and scheduler._horizon.reach, configured_reach(
        llm.model_config, scheduler.sink_policy
    )


def impl_names(llm):
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    return {type(layer.impl).__name__ for layer in layers if hasattr(layer, "impl")}


def set_kv_scales(llm, scale):
    for layer in llm.llm_engine.vllm_config.compilation_config.static_forward_context.values():
        layer._k_scale.fill_(scale)
        layer._v_scale.fill_(scale)

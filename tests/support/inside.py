"""Functions for `Engine.call`, which reach into an in-process engine."""

from support.engine import sampling_params, to_result


def scheduler_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def generate_with_poison(llm, prompts, max_tokens, poison_null_block=False):
    """After each step, fills every free block that the prefix cache does not hold with NaN."""
    engine, scheduler = llm.llm_engine, scheduler_of(llm)
    caches = engine.model_executor.driver_worker.model_runner.kv_caches
    pool = scheduler.kv_cache_manager.block_pool
    for cache in caches:
        cache[0 if poison_null_block else 1 :] = float("nan")
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), {"prompt_token_ids": prompt}, sampling_params(max_tokens=max_tokens))
    requests, results = list(scheduler.requests.values()), {}
    while engine.has_unfinished_requests():
        results.update({output.request_id: to_result(output) for output in engine.step()})
        dead = [block.block_id for block in pool.blocks[1:] if not (block.ref_cnt or block.block_hash)]
        for cache in caches:
            cache[dead] = float("nan")
    return list(results.values()), sum(request.num_preemptions for request in requests), pool.get_usage()

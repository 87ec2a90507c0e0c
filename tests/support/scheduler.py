"""vLLM's real scheduler and block pool, driven by a worker that keeps labels in place of keys and values."""

import functools
import itertools
from collections import deque
from dataclasses import dataclass

import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, KVCacheStage
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from support.label_copies import LabelCopies
from support.tiny import tiny_model
from vllm_sink.scheduler.block_manager import SinkManager

LAYERS_PER_GROUP = 2
BLOCK_BYTES = 1000
# vLLM rounds a block in host memory up to a page.
HOST_BLOCK_BYTES = 4096


@functools.cache
def _engine_config(window, sink_tokens, max_sink_tokens, host_blocks, **engine_args):
    policy = {
        "name": "sink",
        "window": window,
        "sink_tokens": sink_tokens,
        "max_sink_tokens": max_sink_tokens,
    }
    if host_blocks:
        engine_args["kv_offloading_size"] = host_blocks * HOST_BLOCK_BYTES / 2**30
        engine_args["kv_transfer_config"] = KVTransferConfig(kv_load_failure_policy="recompute")
    model = tiny_model(max_position_embeddings=8192)
    return EngineArgs(
        model, skip_tokenizer_init=True, additional_config={"kv_policy": policy}, **engine_args
    ).create_engine_config()


@dataclass
class _Row:
    """What a worker knows of a request."""

    tokens: list[int]
    prefixes: list[int]
    pin: int
    tables: list[list[int]]
    computed: int


class LabelWorker:
    """Fails if a query reads a slot of another text or pin, or an output depends on a missing one.

    A slot's label holds its prefix, its pin once that matters, and how many layers computed it exactly.
    """

    def __init__(self, windows, default_pin, block_size):
        self.windows = windows
        self.default_pin = default_pin
        self.block_size = block_size
        self.num_layers = LAYERS_PER_GROUP * len(windows)
        self.rows = {}
        self.slots = {}
        self.num_computed_tokens = 0

    def execute(self, output):
        for request_id in output.finished_req_ids | output.preempted_req_ids:
            self.rows.pop(request_id, None)
        for new in output.scheduled_new_reqs:
            pin = (new.sampling_params.extra_args or {}).get("kv_sink_tokens", self.default_pin)
            tokens = list(new.prefill_token_ids)
            prefixes = list(itertools.accumulate(tokens, _chain, initial=0))[1:]
            tables = list(map(list, new.block_ids))
            self.rows[new.req_id] = _Row(tokens, prefixes, pin, tables, new.num_computed_tokens)
        cached = output.scheduled_cached_reqs
        for request_id, block_ids in zip(cached.req_ids, cached.new_block_ids, strict=True):
            for table, new_ids in zip(self.rows[request_id].tables, block_ids or (), strict=False):
                table.extend(new_ids)
        scheduled = output.num_scheduled_tokens
        sampled = [self._compute(self.rows[request_id], count) for request_id, count in scheduled.items()]
        return ModelRunnerOutput(req_ids=list(scheduled), sampled_token_ids=sampled)

    def _compute(self, row, count):
        self.num_computed_tokens += count
        for position in range(row.computed, row.computed + count):
            depth = self._write(row, position)
        row.computed += count
        if row.computed < len(row.tokens):
            return []
        assert depth > self.num_layers, "an output depends on a token that was skipped"
        row.tokens.append(row.prefixes[-1] % 256 + 3)
        row.prefixes.append(_chain(row.prefixes[-1], row.tokens[-1]))
        return row.tokens[-1:]

    def _write(self, row, position):
        """Layers take turns between the groups; the first group is the one that pins."""
        depths = []
        for group, window in enumerate(self.windows):
            start = max(0, position - window + 1)
            visible = itertools.chain(range(min(row.pin, start) if group == 0 else 0), range(start, position))
            depths.append(min((self._read(row, group, other) for other in visible), default=self.num_layers))
        depth = 1
        while depth <= self.num_layers and depths[(depth - 1) % len(depths)] >= depth:
            depth += 1
        for group in range(len(self.windows)):
            slot = self._slot(row, group, position)
            assert slot >= self.block_size, "a write to the null block"
            self.slots[slot] = (self._label(row, group, position), depth)
        return depth

    def _read(self, row, group, position):
        slot = self._slot(row, group, position)
        if slot < self.block_size:
            return 0
        label, depth = self.slots[slot]
        assert label == self._label(row, group, position), "a query reached a foreign block"
        return depth

    def _slot(self, row, group, position):
        return row.tables[group][position // self.block_size] * self.block_size + position % self.block_size

    def _label(self, row, group, position):
        return row.prefixes[position], group, row.pin if position >= row.pin + self.windows[0] else None


def _chain(prefix, token):
    return hash((prefix, token))


class Simulation:
    """With async scheduling, one step is in flight while the next is scheduled, as in the engine."""

    def __init__(
        self,
        *,
        window,
        sink_tokens,
        num_blocks,
        block_size=4,
        local_window=None,
        max_sink_tokens=None,
        host_blocks=0,
        **args,
    ):
        args = {"max_num_batched_tokens": 32, "max_num_seqs": 8, "async_scheduling": True, **args}
        config = _engine_config(
            window, sink_tokens, max_sink_tokens, host_blocks, block_size=block_size, **args
        )
        config.cache_config.num_gpu_blocks = num_blocks
        config.cache_config.kv_cache_size_tokens = None
        windows = [window, *([local_window] if local_window else [])]
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            config,
            _kv_cache_config(windows, sink_tokens, num_blocks, block_size),
            StructuredOutputManager(config),
            block_size,
            collect_stats=True,
        )
        # vLLM would take the counters after each step; the tests take them when they want them.
        self.scheduler.make_stats = lambda *args, **kwargs: None
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.managers = self.scheduler.kv_cache_manager.coordinator.single_type_managers
        self.worker = LabelWorker(windows, sink_tokens, block_size)
        self.copies = LabelCopies(self.worker, most_steps=4) if host_blocks else None
        hash_function = get_hash_fn_by_name("sha256")
        init_none_hash(hash_function)
        is_caching = config.cache_config.enable_prefix_caching
        self._hasher = get_request_block_hasher(block_size, hash_function) if is_caching else None
        self._depth = config.max_concurrent_batches
        self._in_flight = deque()
        self._ids = itertools.count()

    def add(self, prompt, max_tokens=1, pin=None, **options):
        extra_args = None if pin is None else {"kv_sink_tokens": pin}
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, extra_args=extra_args)
        request = Request(str(next(self._ids)), prompt, params, None, block_hasher=self._hasher, **options)
        self.scheduler.add_request(request)
        return request

    def step(self):
        output = self.scheduler.schedule()
        if self.copies:
            self.copies.before_step(output.kv_connector_metadata)
        result = self.worker.execute(output)
        if self.copies:
            result.kv_connector_output = self.copies.after_step()
        self._in_flight.append((output, result))
        while self._in_flight and (len(self._in_flight) >= self._depth or not output.num_scheduled_tokens):
            self.scheduler.update_from_output(*self._in_flight.popleft())
        return output

    def settle(self):
        """Take the results of the steps in flight."""
        while self._in_flight:
            self.scheduler.update_from_output(*self._in_flight.popleft())

    def finish(self, *requests, max_steps=100_000):
        """Step until these requests, or else all, are done."""
        for _ in range(max_steps):
            if all(request.is_finished() for request in requests or self.scheduler.requests.values()):
                return
            self.step()
        raise AssertionError("a request starved")

    def complete(self, prompt, max_tokens=1, pin=None, **options):
        """The finished request's tokens, and how many of its prompt's were computed."""
        request = self.add(prompt, max_tokens, pin, **options)
        computed = 0
        while not request.is_finished():
            computed += self.step().num_scheduled_tokens.get(request.request_id, 0)
        return list(request.all_token_ids), computed - (max_tokens - 1)


def _kv_cache_config(windows, sink_tokens, num_blocks, block_size):
    spec = AttentionSpec(block_size=block_size, num_kv_heads=1, head_size=8, dtype=torch.float32)
    groups = []
    for group, window in enumerate(windows):
        layer = SinkManager.layer_config(
            spec, sliding_window=window, sink_tokens=sink_tokens if group == 0 else None
        )
        names = [f"layers.{group}.{index}" for index in range(LAYERS_PER_GROUP)]
        groups.append(KVCacheGroup.from_layers(dict.fromkeys(names, layer)))
    config = KVCacheConfig(num_blocks=num_blocks, kv_cache_tensors=[], kv_cache_groups=groups)
    config.prefix_cache_retention_interval = 0
    config.global_kv_cache_groups = groups
    layers = frozenset(name for group in groups for name in group.layer_names)
    config.pipeline_stages = (KVCacheStage(bytes_per_block=BLOCK_BYTES, layers=layers),)
    return config

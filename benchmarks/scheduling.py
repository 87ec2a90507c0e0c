"""The real scheduler of a real engine core, stepped without running the model."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from vllm import SamplingParams
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.outputs import ModelRunnerOutput

from vllm_sink.tools.bench.dummy import DummyModel
from vllm_sink.tools.bench.report import Row, tokens_text
from vllm_sink.tools.bench.setups import WINDOW, Setup, Setups
from vllm_sink.tools.errors import UserError

CACHE, BLOCK = 4096, 64
FEW_STREAMS = 4
ROUNDS = 21
# Longer than the scheduler's pause between two tries of a waiting request.
WAITING_STEPS = 320


class Stepper:
    def __init__(self, core: EngineCore, model: DummyModel) -> None:
        self.core, self.scheduler = core, core.scheduler
        self._model = model

    def add(self, name: str, num_tokens: int) -> None:
        params = SamplingParams(max_tokens=16 * CACHE, ignore_eos=True)
        prompt = self._model.token_ids(num_tokens, name)
        request = EngineCoreRequest(name, prompt, None, params, None, time.time(), None, None, None)
        self.core.add_request(*self.core.preprocess_add_request(request))

    def start_streams(self, count: int) -> None:
        """Each past its cache, and crossing into a new block at its own step."""
        for index in range(count):
            self.add(f"stream-{index}", CACHE + 2 * BLOCK + index % BLOCK)
        while self.scheduler.waiting or any(request.is_prefill_chunk for request in self.scheduler.running):
            self.step()

    def step(self) -> int:
        """Nanoseconds of CPU time in the scheduler."""
        start = time.thread_time_ns()
        plan = self.scheduler.schedule()
        elapsed = time.thread_time_ns() - start
        names = list(plan.num_scheduled_tokens)
        tokens = [[] if self.scheduler.requests[name].is_prefill_chunk else [300] for name in names]
        result = ModelRunnerOutput(req_ids=names, sampled_token_ids=tokens)
        start = time.thread_time_ns()
        self.scheduler.update_from_output(plan, result)
        return elapsed + time.thread_time_ns() - start

    def step_us(self, num_steps: int) -> float:
        return sum(self.step() for _ in range(num_steps)) / num_steps / 1000


@contextmanager
def _stepper(setup: Setup, model: DummyModel) -> Iterator[Stepper]:
    args = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(
        ["--model", setup.model, *setup.flags]
    )
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config()
    core = EngineCore(config, Executor.get_class(config), collect_stats=True)
    try:
        yield Stepper(core, model)
    finally:
        core.shutdown()


def _setups(model: DummyModel, num_streams: int) -> Setups:
    num_blocks = (num_streams + 8) * (CACHE // BLOCK + 8)
    flags = (
        f"--max-num-seqs={num_streams + 1}",
        f"--num-gpu-blocks-override={num_blocks}",
        "--dtype=bfloat16",
    )
    return Setups(model, CACHE, (*flags, f"--block-size={BLOCK}", "--max-num-batched-tokens=4096"))


def many_streams(model: DummyModel, num_streams: int) -> Iterator[Row]:
    setups, limit = _setups(model, num_streams), 32 * CACHE
    with _stepper(setups.sink(limit), model) as ours, _stepper(setups.window(limit), model) as theirs:
        for stepper in (ours, theirs):
            stepper.start_streams(num_streams)
        rounds = [(ours.step_us(BLOCK), theirs.step_us(BLOCK)) for _ in range(2 * ROUNDS)]
    policy, stock = map(median, zip(*rounds, strict=True))
    yield Row(f"Scheduler step, {num_streams} streams", policy, WINDOW, stock, "µs", at_most=1.05)


def waiting_request(model: DummyModel, num_tokens: int) -> Iterator[Row]:
    rounds = []
    with _stepper(_setups(model, FEW_STREAMS).sink(num_tokens + 16 * CACHE), model) as stepper:
        stepper.start_streams(FEW_STREAMS)
        # Stand in for other streams: leave room to go on decoding, but not for one more window.
        pool = stepper.scheduler.kv_cache_manager.block_pool
        pool.get_new_blocks(pool.get_num_free_blocks() - 4 * FEW_STREAMS)
        for _ in range(ROUNDS):
            alone = stepper.step_us(WAITING_STEPS)
            stepper.add("cold", num_tokens)
            rounds.append((stepper.step_us(WAITING_STEPS), alone))
            if len(stepper.scheduler.running) != FEW_STREAMS or not stepper.scheduler.waiting:
                raise UserError("The cold request did not wait for blocks, so its cost was not measured.")
            stepper.core.abort_requests(["cold"])
    beside, alone = map(median, zip(*rounds, strict=True))
    name = f"Scheduler step while a cold {tokens_text(num_tokens)}-token request waits"
    yield Row(name, beside, "without it", alone, "µs", at_most=1.1)

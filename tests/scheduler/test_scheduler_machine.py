"""Random traffic on a nearly full pool. `SINK_MACHINE_STEPS=1000000` is the long mode."""

import os
from collections import Counter

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support.scheduler import BLOCK_BYTES, Simulation
from support.tiny import random_tokens
from vllm.utils.math_utils import cdiv
from vllm.v1.request import RequestStatus

TARGET_STEPS = int(os.getenv("SINK_MACHINE_STEPS", "12000"))
BLOCK_SIZE = 4
CHUNK = 24
MAX_PIN = 22
PINS = st.sampled_from([None, 0, 3, 8, MAX_PIN])
# The longest prompts pass the horizon.
LENGTHS = st.integers(1, 60) | st.integers(300, 500)
seen = Counter()


class Traffic(RuleBasedStateMachine):
    def __init__(self, is_parking):
        super().__init__()
        self.is_parking = is_parking

    @initialize(
        window=st.sampled_from([1, 9, 16]),
        local_window=st.sampled_from([None, 6]),
        spare_blocks=st.sampled_from([0, 5, 30, 200]),
        is_async=st.booleans(),
        order=st.sampled_from(["fcfs", "priority"]),
        is_caching=st.sampled_from([True, True, False]),
        host_blocks=st.sampled_from([8, 200, 5000]),
    )
    def start(self, window, local_window, spare_blocks, is_async, order, is_caching, host_blocks):
        in_flight = CHUNK * (1 + is_async)
        self.window_bounds = [
            cdiv(size - 1 + in_flight, BLOCK_SIZE) + 1 for size in (window, local_window) if size
        ]
        self.simulation = Simulation(
            window=window,
            local_window=local_window,
            sink_tokens=5,
            max_sink_tokens=MAX_PIN,
            num_blocks=1 + cdiv(MAX_PIN, BLOCK_SIZE) + sum(self.window_bounds) + spare_blocks,
            block_size=BLOCK_SIZE,
            max_num_batched_tokens=CHUNK,
            async_scheduling=is_async,
            scheduling_policy=order,
            enable_prefix_caching=is_caching or self.is_parking,
            host_blocks=host_blocks if self.is_parking else 0,
        )
        if self.is_parking:
            self.simulation.copies.failure_rate = 0.1
        self.scheduler = self.simulation.scheduler
        self.requests = []
        self.pins = {}

    def add(self, prompt, max_tokens, pin, priority):
        request = self.simulation.add(prompt, max_tokens, pin, priority=priority)
        self.requests.append(request)
        self.pins[request.request_id] = 5 if pin is None else pin

    @rule(
        length=LENGTHS,
        text=st.integers(0, 2),
        tokens=st.integers(1, 70),
        pin=PINS,
        priority=st.integers(0, 2),
    )
    def arrive(self, length, text, tokens, pin, priority):
        self.add(random_tokens(length, seed=text), tokens, pin, priority)

    @precondition(lambda self: self.requests)
    @rule(which=st.integers(0), rewind=st.integers(0, 40), more=LENGTHS, pin=st.just("same") | PINS)
    def follow_up(self, which, rewind, more, pin):
        earlier = self.requests[which % len(self.requests)]
        history = earlier.all_token_ids[: max(0, earlier.num_tokens - rewind)]
        pin = self.pins[earlier.request_id] if pin == "same" else pin
        self.add(history + random_tokens(more, seed=which), 20, pin, priority=1)

    @precondition(lambda self: self.scheduler.requests)
    @rule(which=st.integers(0))
    def abort(self, which):
        request_ids = list(self.scheduler.requests)
        self.scheduler.finish_requests(request_ids[which % len(request_ids)], RequestStatus.FINISHED_ABORTED)
        self.check()

    @precondition(lambda self: self.is_parking)
    @rule(pin=PINS)
    def crowd_in(self, pin):
        """Short prompts are all admitted, and then outgrow a small pool."""
        for priority in (2, 0, 1, 2):
            self.add(random_tokens(3, seed=len(self.requests)), 50, pin, priority)

    @precondition(lambda self: self.is_parking)
    @rule()
    def abort_a_load(self):
        for _ in range(40):
            for job, _ in self.simulation.copies.loads.values():
                seen["aborted loads"] += len(
                    self.scheduler.finish_requests(job.req_id, RequestStatus.FINISHED_ABORTED)
                )
                return
            self.run(1)

    @rule(with_host=st.sampled_from([False, False, True]))
    def preempt_all_and_drop_the_cache(self, with_host):
        if self.is_parking:
            # Beside a connector, vLLM can do this only when no step or load is in flight.
            self.simulation.settle()
            if self.scheduler.kv_holding_waiting or self.simulation.copies.loads:
                return
        assert self.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=with_host)
        self.check()

    @rule(count=st.integers(1, 40))
    def run(self, count):
        for _ in range(count):
            if self.scheduler.requests:
                self.step()

    def step(self):
        output = self.simulation.step()
        seen["steps"] += 1
        seen["preemptions"] += len(output.preempted_req_ids)
        for new in output.scheduled_new_reqs:
            if new.num_computed_tokens > MAX_PIN + 16:
                last_block = new.block_ids[0][new.num_computed_tokens // BLOCK_SIZE - 1]
                seen["window hits" if last_block else "jumps"] += 1
        self.check()

    def check(self):
        """The worker has checked what queries read; this checks who holds what."""
        holders, pinned, pinning_group, absent = Counter(), set(), set(), Counter()
        for group, manager in enumerate(self.simulation.managers):
            for request_id, blocks in manager.req_to_blocks.items():
                held = [block.block_id for block in blocks if not block.is_null]
                holders.update(held)
                head = cdiv(self.pins[request_id], BLOCK_SIZE) if group == 0 else 0
                assert len(held) <= head + self.window_bounds[group]
                assert not any(block.is_null for block in blocks[:head])
                if group == 0:
                    pinned.update(held[:head])
                    pinning_group.update(held)
                    absent[request_id] = len(blocks) - len(held)
        holders.update(block.block_id for _, blocks in self.scheduler.deferred_frees for block in blocks)
        pool = self.simulation.pool
        assert holders == {block.block_id: block.ref_cnt for block in pool.blocks[1:] if block.ref_cnt}
        stats = self.scheduler.take_sink_stats()
        assert stats.free_blocks == len(pool.blocks) - 1 - len(holders)
        assert (stats.pinned_blocks, stats.window_blocks) == (len(pinned), len(pinning_group - pinned))
        assert (stats.saved_bytes, stats.evicting_streams) == (absent.total() * BLOCK_BYTES, len(+absent))
        seen["loads"] += stats.resumed_requests

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        # Far more steps than the requests would take one after another, a token at a time.
        for _ in range(4 * sum(r.num_prompt_tokens + r.max_tokens for r in self.scheduler.requests.values())):
            if self.scheduler.requests:
                self.step()
        assert not self.scheduler.requests, "a request starved"
        for _ in range(10):
            self.step()
        assert not self.scheduler.has_requests(), "a copy was never reported"
        assert self.simulation.pool.get_num_free_blocks() == len(self.simulation.pool.blocks) - 1
        if copies := self.simulation.copies:
            seen.update({"fenced stores": copies.num_fenced, "failed loads": copies.num_failed})


@pytest.mark.parametrize("is_parking", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_no_block_is_lost_foreign_or_miscounted(is_parking):
    seen.clear()
    options = settings(
        max_examples=20,
        stateful_step_count=40,
        deadline=None,
        database=None,
        suppress_health_check=HealthCheck,
    )
    round_number = 0
    while seen["steps"] < TARGET_STEPS:
        run_state_machine_as_test(seed(round_number)(lambda: Traffic(is_parking)), settings=options)
        round_number += 1
    print(dict(seen))
    assert min(seen["preemptions"], seen["window hits"], seen["jumps"]) > 0
    if is_parking:
        assert min(seen["loads"], seen["aborted loads"], seen["failed loads"], seen["fenced stores"]) > 0

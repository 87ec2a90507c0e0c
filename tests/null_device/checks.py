"""What must hold for every set-up. Each GPU has a test file that inherits these, to run in parallel."""

import re

import pytest

from null_device.comparison import compare_decode_steps, scores_keys
from null_device.rehearsal import rehearse_policy, rehearse_stock
from null_device.setups import SETUPS
from null_device.workload import COMPARED_CASES, cases

MIB = 2**20
# vLLM's many small buffers, which do not grow with the stream limit.
OTHER_PINNED_BYTES = 16 * MIB
# vLLM does not compile Qwen3.5, so its table of RoPE angles takes up to this many launches a step.
ANGLE_TABLE_LAUNCHES = 12


class Checks:
    """A subclass gives the parameter `name`."""

    @pytest.fixture(scope="class")
    @staticmethod
    def policy(name):
        return rehearse_policy(name, SETUPS[name])

    @pytest.fixture(scope="class")
    @staticmethod
    def stock(name):
        return rehearse_stock(name, SETUPS[name])

    @pytest.fixture
    def decode_steps(self, stock, policy):
        steps = compare_decode_steps(stock.trace, policy.trace)
        for step in steps:
            assert step.policy.requests == step.stock.requests == len(COMPARED_CASES[step.case].lengths)
            assert step.policy.longest_query == step.stock.longest_query
            assert len(step.layers) >= 2
        return steps

    def test_the_backend_is_chosen_without_a_flag(self, name, policy):
        assert policy.trace.backends == {SETUPS[name].backend}

    def test_replays_have_the_layout_of_their_capture(self, policy):
        for case in (
            "a lone short request",
            "a batch of 4",
            "a million tokens in a batch of 4",
            "a long pin",
        ):
            assert policy.trace.events("replay", case), f"{case} replayed no graph"
        assert policy.trace.events("mismatch") == []

    def test_a_lone_short_request_replays_the_kernels_that_a_long_one_needs(self, policy):
        short, long = map(policy.trace.decode_step, ("a lone short request", "a long pin"))
        assert [call.launches for call in short.attention] == [call.launches for call in long.attention]

    def test_decode_runs_the_kernel_of_stock_on_nearly_its_grid(self, decode_steps):
        for step in decode_steps:
            for layer in step.layers:
                ours, theirs = layer.policy_kernel, layer.stock_kernel
                assert ours.kernel == theirs.kernel, step.case
                assert ours.thread_blocks == pytest.approx(theirs.thread_blocks, rel=0.3), step.case

    def test_decode_adds_at_most_two_launches_a_layer(self, decode_steps):
        for step in decode_steps:
            assert max(layer.added_launches for layer in step.layers) <= 2, step.case
            assert step.added_by_a_whole_layer <= 2, step.case

    def test_decode_adds_little_once_a_step(self, name, decode_steps):
        for_angles = ANGLE_TABLE_LAUNCHES if SETUPS[name].model.startswith("qwen3.5") else 0
        for step in decode_steps:
            # Narrowing a block table takes one or two launches, and at worst no two layers share a table.
            assert step.added_outside_attention <= 2 * len(step.layers) + for_angles, step.case

    def test_no_step_launches_more_than_two_kernels_a_layer_that_stock_never_does(self, name, stock, policy):
        """As in stock vLLM, a latent layer may attend several times a step. Each counts as a layer."""
        stock_kernels = {family(launch) for step in stock.trace.steps for launch in step.launches}
        for step in policy.trace.steps:
            for call in step.attention:
                added = [launch for launch in call.launches if family(launch) not in stock_kernels]
                times = sum(scores_keys(launch.kernel) for launch in call.launches)
                assert len(added) <= 2 * (times if SETUPS[name].backend.endswith("_MLA") else 1)

    def test_nothing_compiles_after_start_up(self, name, stock, policy):
        """But for kernels that stock vLLM compiles late too and that are not attention, such as experts'."""
        excused = {kernel for _, kernel in stock.trace.events("compile") if not is_attention(kernel)}
        assert list(policy.trace.cases) == list(cases(SETUPS[name].media))
        assert [event for event in policy.trace.events("compile") if event[1] not in excused] == []

    def test_the_host_waits_for_nothing_but_the_tokens_of_each_step(self, policy):
        waits = [call for _, call in policy.trace.events("sync")]
        assert set(waits) == {"cudaEventSynchronize"}
        assert len(waits) <= sum(step.requests > 0 for step in policy.trace.steps)

    def test_the_logged_host_memory_is_what_is_pinned(self, policy):
        logged = re.search(r"([\d,]+) MiB of host memory", policy.log_path.read_text())[1]
        unexplained = policy.trace.pinned_bytes - int(logged.replace(",", "")) * MIB
        assert 0 <= unexplained < OTHER_PINNED_BYTES


def family(launch):
    """A kernel's name without its template arguments."""
    return launch.kernel.partition("<")[0]


def is_attention(kernel):
    return scores_keys(kernel) or "Flash" in kernel or "reduce_segments" in kernel

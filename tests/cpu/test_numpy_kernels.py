"""In a real engine's launches, each kernel writes the same on NumPy as in Triton's interpreter."""

import pytest
import torch
from media.streams import Stream, generate
from support.engine import Engine, sampling_params
from support.media_models import media_model
from support.tiny import random_tokens, tiny_model

from vllm_sink.cpu.step_kernels import KERNELS

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3, "prompt_lookup_min": 1}


def _compare_launches(llm):
    """From now on, a launch raises if it leaves other values in memory than the interpreter does."""
    from vllm_sink.cpu.numpy_triton import NumpyKernel

    tables = llm.llm_engine.model_executor.driver_worker.model_runner.block_tables
    launch, names = NumpyKernel._launch, set()
    llm.launched = names

    def launch_both(self, grid, *args, **kwargs):
        # The kernels reach the block tables by their addresses.
        tensors = [x for x in (*args, *kwargs.values(), *tables.input_block_tables) if torch.is_tensor(x)]
        before = [tensor.clone() for tensor in tensors]
        self._kernel[grid](*args, **kwargs)
        expected = [tensor.clone() for tensor in tensors]
        for tensor, values in zip(tensors, before, strict=True):
            tensor.copy_(values)
        launch(self, grid, *args, **kwargs)
        names.add(name := self._function.__name__)
        torch.testing.assert_close(tensors, expected, rtol=1e-6, atol=0, equal_nan=True, msg=name)

    NumpyKernel._launch = launch_both


def _sample_in_every_way(llm):
    from vllm.sampling_params import StructuredOutputsParams

    options = [
        {"prompt_logprobs": 0},
        {"temperature": 0.7, "seed": 2**40 + 1, "min_p": 0.1},
        {"temperature": 1.3, "seed": -5, "repetition_penalty": 1.2, "presence_penalty": 0.5},
        {"frequency_penalty": 0.5, "structured_outputs": StructuredOutputsParams(regex="[a-f]{40}")},
    ]
    prompts = [{"prompt_token_ids": random_tokens(7, seed) * (1 + 4 * seed)} for seed in range(len(options))]
    params = [sampling_params(max_tokens=6, detokenize=True, **overrides) for overrides in options]
    llm.generate(prompts, params, use_tqdm=False)


def _launched_by(engine, serve):
    with engine:
        engine.call(_compare_launches)
        serve(engine)
        return engine.call(lambda llm: llm.launched)


@pytest.fixture(scope="module")
def launched():
    small = {"max_num_batched_tokens": 48, "max_model_len": 256}
    policy = {"sink_tokens": 4, "window": 32, "stream_limit": 256}

    def sample(engine):
        engine.call(_sample_in_every_way)

    def watch(engine):
        generate(engine, Stream.of("qwen3-vl", 3), max_tokens=2)

    return (
        _launched_by(Engine(tiny_model(), policy, speculative_config=NGRAM, **small), sample)
        | _launched_by(Engine(tiny_model("mistral", sliding_window=32), **small), sample)
        | _launched_by(
            Engine(media_model("qwen3-vl"), {**policy, "window": 51}, max_num_batched_tokens=48), watch
        )
    )


def test_every_kernel_matches_the_interpreter(launched):
    assert launched == {target.partition(":")[2] for target in KERNELS} | {"_gumbel_sample_kernel"}

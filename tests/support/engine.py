"""A real offline `LLM` in a child process, because vLLM's workers change the process they run in."""

import traceback
from dataclasses import dataclass

import cloudpickle

from support.children import CONTEXT, Child

TIMEOUT_SECONDS = 900
DEFAULTS = {"dtype": "float32", "kv_cache_memory_bytes": 2**26, "max_num_seqs": 8, "block_size": 16}
# In a child: its `LLM`, once there is one.
_started = []


class EngineError(Exception):
    """What the child raised: its type and message, with the traceback as a note."""


@dataclass
class Result:
    prompt: list[int]
    output: list[int]
    prompt_logprobs: list[float]
    """Of `prompt[1:]`; empty unless asked for."""
    output_logprobs: list[float]
    num_cached_tokens: int

    @property
    def token_ids(self):
        return self.prompt + self.output


def _chosen(logprobs, token_ids):
    pairs = zip(logprobs or (), token_ids, strict=False)
    return [entry[token_id].logprob for entry, token_id in pairs if entry]


def to_result(output):
    prompt, completion = list(output.prompt_token_ids), output.outputs[0]
    return Result(
        prompt,
        list(completion.token_ids),
        _chosen(output.prompt_logprobs, prompt),
        _chosen(completion.logprobs, completion.token_ids),
        output.num_cached_tokens,
    )


def sampling_params(pin=None, **overrides):
    from vllm import SamplingParams

    extra_args = None if pin is None else {"kv_sink_tokens": pin}
    defaults = {"max_tokens": 1, "temperature": 0, "logprobs": 0, "ignore_eos": True, "detokenize": False}
    return SamplingParams(**{**defaults, "extra_args": extra_args, **overrides})


def _generate(llm, prompts, pins, lora_request, overrides):
    params = [sampling_params(pin, **overrides) for pin in pins or [None] * len(prompts)]
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    return list(map(to_result, llm.generate(inputs, params, use_tqdm=False, lora_request=lora_request)))


def _start(model, setup, kwargs):
    from vllm import LLM

    if setup is not None:
        setup()
    _started.append(LLM(model, **kwargs))


def _answer_calls(connection):
    while True:
        function, args = cloudpickle.loads(connection.recv_bytes())
        try:
            connection.send_bytes(cloudpickle.dumps((function(*_started, *args), None)))
        except BaseException as error:
            failure = (f"{type(error).__name__}: {error}", traceback.format_exc())
            connection.send_bytes(cloudpickle.dumps((None, failure)))


class Remote:
    """Runs functions in a child process. Use it as a context manager, or call `close`."""

    def __init__(self, env=None, on_gpu=False):
        self._connection, child_end = CONTEXT.Pipe()
        self._child = Child(_answer_calls, child_end, env=env, on_gpu=on_gpu)
        child_end.close()

    def call(self, function, *args):
        """The result of `function(*args)` in the child. Lambdas work."""
        self._connection.send_bytes(cloudpickle.dumps((function, args)))
        if not self._connection.poll(TIMEOUT_SECONDS):
            raise TimeoutError(self.log[-4000:])
        value, failure = cloudpickle.loads(self._connection.recv_bytes())
        if failure is not None:
            error = EngineError(failure[0])
            error.add_note(f"{failure[1]}\nThe end of its log:\n{self.log[-3000:]}")
            raise error
        return value

    @property
    def log(self):
        return self._child.log

    def close(self):
        self._child.stop()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


class Engine(Remote):
    """`policy` holds the keys of `kv_policy` besides its name; None is stock vLLM.

    `setup()` runs in the child before the `LLM` is built, and `call` passes that `LLM` first.
    """

    def __init__(self, model, policy=None, *, env=None, setup=None, on_gpu=False, **llm_kwargs):
        super().__init__({"VLLM_ENABLE_V1_MULTIPROCESSING": "0", **(env or {})}, on_gpu)
        if policy is not None:
            llm_kwargs["additional_config"] = {"kv_policy": {"name": "sink", **policy}}
        try:
            self.call(_start, str(model), setup, {**DEFAULTS, **llm_kwargs})
        except BaseException:
            self.close()
            raise

    def generate(self, prompts, *, pins=None, lora_request=None, **sampling):
        """A `Result` for each list of token ids; greedy and one token unless `sampling` says otherwise."""
        return self.call(_generate, prompts, pins, lora_request, sampling)

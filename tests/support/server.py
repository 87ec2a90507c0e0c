"""A real `vllm serve` on a free loopback port."""

import contextlib
import sys

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from support.children import Child
from support.engine import Result
from vllm_sink.tools import server as launcher
from vllm_sink.tools.server import ServerExited as ServerExited

MODEL_NAME = "model"
TIMEOUT_SECONDS = 600
DEFAULT_FLAGS = ["--dtype", "float32", "--kv-cache-memory-bytes", 2**26, "--served-model-name", MODEL_NAME]
# Finer than the default of 64, so that short test streams cross many block edges.
DEFAULT_FLAGS += ["--block-size", 16]
_reserved_ports = contextlib.ExitStack()


def free_port():
    """It stays reserved, because a program may take many seconds to bind it."""
    return _reserved_ports.enter_context(launcher.reserved_port())


def _run_vllm(argv, setup):
    from vllm.entrypoints.cli.main import main

    if setup is not None:
        setup()
    sys.argv = argv
    main()


class Server:
    model = MODEL_NAME

    def __init__(self, url, child):
        self.url = url
        self.child = child
        self.http = httpx.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)

    @property
    def log(self):
        return self.child.log

    def post(self, path, **body):
        return self.http.post(path, json={"model": self.model, **body})

    def complete(self, prompt, *, pin=None, **body):
        """A greedy completion of token ids, as a `Result`."""
        body = {"max_tokens": 1, "temperature": 0, "logprobs": 0, "ignore_eos": True, **body}
        xargs = None if pin is None else {"kv_sink_tokens": pin}
        response = self.post(
            "/v1/completions", prompt=prompt, return_token_ids=True, vllm_xargs=xargs, **body
        )
        assert response.is_success, response.text
        (choice,), usage = response.json()["choices"], response.json()["usage"]
        scored = zip((choice["prompt_logprobs"] or [])[1:], prompt[1:], strict=False)
        return Result(
            prompt,
            choice["token_ids"],
            [entry[str(token_id)]["logprob"] for entry, token_id in scored],
            choice["logprobs"]["token_logprobs"],
            (usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
        )

    def metric(self, name, **labels):
        """The sum of the samples of this name that carry these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        assert samples, f"/metrics has no {name}"
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextlib.contextmanager
def serve(model, *flags, env=None, on_gpu=False, setup=None):
    """`flags` come last, so they override `DEFAULT_FLAGS`. The policy is on only if they say so.

    `setup()` runs in the server before it starts.
    """
    # The command's own default, spawn, would import vLLM once more.
    env = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn" if on_gpu else "fork", **(env or {})}
    children = []

    @contextlib.contextmanager
    def fork(arguments, env):
        child = Child(_run_vllm, ["vllm", *arguments], setup, env=env, on_gpu=on_gpu)
        children.append(child)
        try:
            yield launcher.Process(child.process.pid, child.process.is_alive, child.log_path)
        finally:
            child.stop()

    arguments = map(str, [model, *DEFAULT_FLAGS, *flags])
    with launcher.serve(*arguments, env=env, launch=fork, start_seconds=TIMEOUT_SECONDS) as started:
        yield Server(started.url, *children)

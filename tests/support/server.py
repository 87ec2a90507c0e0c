"""A real `vllm serve` on a free loopback port."""

import contextlib
import socket
import sys
import time

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from support.children import Child
from support.engine import Result

MODEL_NAME = "model"
TIMEOUT_SECONDS = 600
DEFAULT_FLAGS = ["--dtype", "float32", "--kv-cache-memory-bytes", 2**26, "--served-model-name", MODEL_NAME]
# Finer than the default of 64, so that short test streams cross many block edges.
DEFAULT_FLAGS += ["--block-size", 16]


class ServerExited(Exception):
    """The server stopped during start-up; the message is its log."""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _run_vllm(argv):
    from vllm.entrypoints.cli.main import main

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

    def wait_until_ready(self):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            if not self.child.process.is_alive():
                raise ServerExited(self.log)
            with contextlib.suppress(httpx.TransportError):
                if self.http.get("/health", timeout=2).is_success:
                    return
            time.sleep(0.2)
        raise TimeoutError(self.log)


@contextlib.contextmanager
def serve(model, *flags, env=None, on_gpu=False):
    """`flags` come last, so they override `DEFAULT_FLAGS`. The policy is on only if they say so."""
    port = free_port()
    argv = ["vllm", "serve", model, "--host", "127.0.0.1", "--port", port, *DEFAULT_FLAGS, *flags]
    # The command's own default, spawn, would import vLLM once more.
    env = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn" if on_gpu else "fork", **(env or {})}
    child = Child(_run_vllm, list(map(str, argv)), env=env, on_gpu=on_gpu)
    try:
        server = Server(f"http://127.0.0.1:{port}", child)
        server.wait_until_ready()
        yield server
    finally:
        child.stop()

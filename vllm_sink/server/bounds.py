"""The lengths that a request's prompt plus output must not pass, each with its cause and the way out."""

from dataclasses import dataclass

from vllm_sink.policy import PIN_ARG, SinkPolicy
from vllm_sink.server.metrics.request_counts import Reason
from vllm_sink.server.options import PIN_MODE_ARG


@dataclass(frozen=True, order=True)
class Bound:
    num_tokens: int
    reason: Reason
    explanation: str

    def problem(self, num_prompt: int, num_output: int) -> str | None:
        if num_prompt + num_output <= self.num_tokens:
            return None
        return (
            f"{opening_words(self.num_tokens)} However, your prompt contains {num_prompt} input tokens "
            f"and needs room for {num_output} output tokens. {self.explanation}"
        )


def opening_words(num_tokens: int) -> str:
    """vLLM's own, by which gateways recognise a length error."""
    return f"This model's maximum context length is {num_tokens} tokens."


def stream_limit(policy: SinkPolicy) -> Bound:
    return Bound(
        policy.stream_limit,
        "stream_limit",
        f"One request may hold no more (--kv-stream-limit); the model sees {policy.cache} tokens at a time.",
    )


def pin_ceiling(policy: SinkPolicy, pin: int, ceiling: int) -> Bound:
    return Bound(
        ceiling + policy.window,
        "pin_ceiling",
        f"Beyond that, part of its pin of {pin} tokens would be evicted: this server pins at most {ceiling} "
        f"(--kv-max-sink-tokens). Shorten the request, or pin less with {PIN_MODE_ARG} or {PIN_ARG}.",
    )


def unknown_pin(policy: SinkPolicy) -> Bound:
    return Bound(
        policy.cache,
        "unsupported",
        "Beyond that, the system prompt could be evicted: this chat template does not show where it ends. "
        f"Give its length in {PIN_ARG}, or set {PIN_MODE_ARG}=none.",
    )


def beam_search(policy: SinkPolicy, pin: int) -> Bound:
    """vLLM sends each step of a beam search as a new request, without the pin that the client asked for."""
    return Bound(
        min(pin, policy.sink_tokens) + policy.window,
        "unsupported",
        f"Beyond that, its pin of {pin} tokens would be lost: beam search always pins {policy.sink_tokens} "
        f"(--kv-sink-tokens). Turn beam search off, or set {PIN_MODE_ARG}=none and leave out {PIN_ARG}.",
    )


def media(policy: SinkPolicy) -> Bound:
    return Bound(
        policy.cache,
        "unsupported",
        "The sink policy evicts from text only, so a request with images, audio or video must fit the cache.",
    )

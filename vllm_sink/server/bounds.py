"""The lengths that a request must not pass, each with its cause and the way out."""

from dataclasses import dataclass

from vllm_sink.policy import PIN_ARG, SinkPolicy
from vllm_sink.server.metrics.request_counts import Reason
from vllm_sink.server.options import OVERFLOW_ARG, PIN_MODE_ARG
from vllm_sink.server.view.view import Question

# LangChain's clients for OpenAI and for Anthropic each know an overflow by one half of this.
CLOSING_WORDS = "The prompt is too long (context_length_exceeded)."


@dataclass(frozen=True)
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


def tightest(*bounds: Bound | None) -> Bound:
    """Of equal ones, the first."""
    return min(filter(None, bounds), key=lambda bound: bound.num_tokens)


def opening_words(num_tokens: int) -> str:
    """vLLM's own, by which gateways recognise a length error."""
    return f"This model's maximum context length is {num_tokens} tokens."


def unseen_question(policy: SinkPolicy, question: Question, ceiling: int) -> tuple[Reason, str]:
    opening = f"{opening_words(policy.window)} However,"
    if question.is_task:
        return "pin_ceiling", (
            f"{opening} the current task and what followed it take {question.num_tokens} tokens. It would be "
            f"evicted (--kv-window), and cannot be pinned: this server pins at most {ceiling} "
            f"(--kv-max-sink-tokens). Shorten the chat, or accept the loss with {OVERFLOW_ARG}=all."
        )
    return "overflow", (
        f"{opening} the newest messages take {question.num_tokens} tokens with what the chat template puts "
        f"around them, and the model would not see their start (--kv-window). Send less at once, or accept a "
        f"loss with {OVERFLOW_ARG}=clip or all (--kv-overflow)."
    )


def nothing_evicted(policy: SinkPolicy, pin: int) -> Bound:
    return Bound(
        pin + policy.window,
        "overflow",
        f'None may be out of view ({OVERFLOW_ARG}=none, --kv-overflow none or truncation="disabled").',
    )


def stream_limit(policy: SinkPolicy) -> Bound:
    return Bound(
        policy.stream_limit,
        "stream_limit",
        "One request may hold no more (--kv-stream-limit). A chat is cut to fit where that cannot change the "
        "answer, or where it asks for automatic truncation.",
    )


def no_exact_cut(policy: SinkPolicy) -> str:
    return (
        f"{opening_words(policy.stream_limit)} However, your chat cannot be cut to that and keep its answer."
    )


def long_opening(policy: SinkPolicy, ceiling: int) -> Bound:
    return Bound(
        ceiling + policy.window,
        "overflow",
        "Beyond that, the model would not see the start of the first user message (--kv-max-sink-tokens plus "
        f"--kv-window). Send less at once, or accept a loss with {OVERFLOW_ARG}=clip or all (--kv-overflow).",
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


def embeddings(policy: SinkPolicy) -> Bound:
    return Bound(
        policy.cache,
        "unsupported",
        "A chat with embeddings among its content parts must fit the cache. Send the media themselves.",
    )


def large_item(policy: SinkPolicy, num_tokens: int, may_fit_cache: bool) -> Bound:
    return Bound(
        policy.cache if may_fit_cache else policy.window,
        "overflow",
        f"One image, video or audio clip takes {num_tokens} tokens, more than the window of {policy.window} "
        "(--kv-window), so the model could not see it whole. Send a smaller image or a shorter clip.",
    )

"""Bounds the memory and time that tokenising takes, and shares the tokenizer's threads between requests.

A tokenizer needs up to 200 bytes of memory for each byte that it is given at once, and cannot be interrupted.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import NoReturn, TypeVar

from vllm import envs

from vllm_sink.server.admission import Admission
from vllm_sink.server.bounds import opening_words
from vllm_sink.server.limits.sizes import MAX_UNBROKEN_BYTES, MIB, Sizes, utf8_size

T = TypeVar("T")

# They mostly wait for their turn.
MAX_LONG_REQUESTS, MAX_MEDIA_REQUESTS = 64, 256
MIN_HUGE_BYTES = MIB


class Lanes:
    """The threads for long requests. Short ones keep vLLM's own pool to themselves."""

    def __init__(self, num_workers: int) -> None:
        self.requests = ThreadPoolExecutor(MAX_LONG_REQUESTS, "long_requests")
        # A request queues anew for each step, so a warm turn waits for at most one step of each other.
        self.steps = ThreadPoolExecutor(num_workers, "tokenizer_steps")
        self.huge_steps = ThreadPoolExecutor(1, "huge_tokenizer_steps")
        # Apart, because they may wait for a slow host.
        self.media_requests = ThreadPoolExecutor(MAX_MEDIA_REQUESTS, "media_requests")
        self.media_steps = ThreadPoolExecutor(envs.VLLM_MEDIA_LOADING_THREAD_COUNT, "media_steps")

    def shutdown(self) -> None:
        for threads in (self.requests, self.steps, self.huge_steps, self.media_requests, self.media_steps):
            threads.shutdown(wait=False)


class Work:
    """What a long request does off the event loop."""

    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self.is_abandoned = False

    def take_turn(self, step: Callable[[], T], num_bytes: int) -> T:
        lane = self._lanes.huge_steps if num_bytes >= MIN_HUGE_BYTES else self._lanes.steps
        return lane.submit(self._unless_abandoned, step).result()

    def decode_in_turn(self, step: Callable[[], T]) -> T:
        return self._lanes.media_steps.submit(self._unless_abandoned, step).result()

    def _unless_abandoned(self, step: Callable[[], T]) -> T:
        if self.is_abandoned:
            raise CancelledError
        return step()


class TextLimits:
    """Each call of the tokenizer for one text goes through `run`."""

    def __init__(
        self, admission: Admission, sizes: Sizes, work: Work | None, is_cut_into_words: bool
    ) -> None:
        self._admission, self._sizes, self._work = admission, sizes, work
        self._is_cut_into_words = is_cut_into_words

    def run(self, step: Callable[[], T], texts: Sequence[str]) -> T:
        sizes = list(map(utf8_size, texts))
        if self._is_cut_into_words and max(sizes) > MAX_UNBROKEN_BYTES:
            self._admission.refuse(
                "too_large",
                f"The prompt has a run of more than {MAX_UNBROKEN_BYTES} bytes without a gap between two "
                "words, the limit of this server. Shorten it, or send token ids.",
                "input_text",
            )
        if max(sizes) > self._sizes.whole_text_bytes:
            refuse_whole_text(self._admission, self._sizes.whole_text_bytes)
        return self._work.take_turn(step, sum(sizes)) if self._work else step()

    def check_length(self, num_tokens: int) -> None:
        """For a text without a limit of its own, as when it is truncated only once its pin is known."""
        if num_tokens > (limit := self._sizes.uncut_tokens):
            _refuse_length(self._admission, f"The prompt has more than {limit} tokens, the most to truncate.")


def refuse_whole_text(admission: Admission, limit: int) -> NoReturn:
    _refuse_length(
        admission, f"The prompt has more than {limit} bytes of text, the most to tokenise at once."
    )


def _refuse_length(admission: Admission, problem: str) -> NoReturn:
    explained = f"{problem} {opening_words(admission.policy.stream_limit)}"
    admission.refuse_above_stream_limit(explained, "input_text")

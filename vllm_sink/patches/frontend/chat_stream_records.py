"""Stop a chat stream from copying its own records for each token.

Target: the local lists `previous_texts` and `generated_token_ids` of
`OpenAIServingChat.chat_completion_stream_generator_raw`, reached from its call of `should_include_usage`.
Reason: the first grows by `+=` though only --enable-log-outputs reads it; with continuous usage, the second
is copied and counted again for each token. Outputs are unchanged.
Retire when: the generator keeps the text only for logging, as that of completions does, and counts by deltas.
"""

import inspect
import traceback
from collections.abc import Callable
from typing import Any

from vllm.entrypoints.openai.chat_completion import serving

from vllm_sink.frontend.growing_output import UnreadText, count_reasoning_incrementally
from vllm_sink.patches import wrap


def install() -> None:
    wrap(serving, "should_include_usage", _should_include_usage)


def _should_include_usage(original: Callable[..., tuple[bool, bool]], *args: Any, **kwargs: Any) -> Any:
    include_usage, is_continuous = original(*args, **kwargs)
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_qualname == "OpenAIServingChat.chat_completion_stream_generator_raw":
            _replace_records(frame.f_locals, is_continuous)
            break
    return include_usage, is_continuous


def _replace_records(stream: dict[str, Any], is_continuous: bool) -> None:
    processors = stream["processors"]
    if not stream["self"].enable_log_outputs:
        stream["previous_texts"][:] = [UnreadText()] * len(processors)
    for processor, token_ids in zip(processors, stream["generated_token_ids"], strict=True):
        if is_continuous and processor.parser is not None:
            count_reasoning_incrementally(processor.parser, token_ids)

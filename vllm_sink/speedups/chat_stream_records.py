"""Stop a chat stream from copying its own records for each token.

The records are two local lists of vLLM's generator, reached from its call of `should_include_usage`.
"""

import inspect
import traceback
from typing import Any

from vllm_sink.compat import targets
from vllm_sink.compat.patch import Original, Patch
from vllm_sink.speedups.growing_output import UnreadText, count_reasoning_incrementally


def _should_include_usage(original: Original, *args: Any, **kwargs: Any) -> Any:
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


PATCH = Patch(
    reason="previous_texts grows by += though only --enable-log-outputs reads it. With continuous usage, "
    "generated_token_ids is copied and counted again for each token.",
    retire_when="The generator keeps the text only for logging, and counts by deltas.",
    is_required=False,
    wraps={"vllm.entrypoints.openai.chat_completion.serving:should_include_usage": _should_include_usage},
    changes=(f"{targets.CHAT}.chat_completion_stream_generator_raw",),
)

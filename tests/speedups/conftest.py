import inspect
from contextlib import contextmanager

import pytest

from vllm_sink.compat import index
from vllm_sink.compat.install import install


@pytest.fixture
def stock():
    """A context in which the output path is vLLM's own again."""
    from vllm.entrypoints.openai.chat_completion import serving
    from vllm.entrypoints.openai.responses.context import SimpleContext
    from vllm.entrypoints.openai.responses.streaming_events import SimpleStreamingEventProcessor
    from vllm.parser.abstract_parser import Parser
    from vllm.tool_parsers.hermes_tool_parser import Hermes2ProToolParser
    from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer

    install(index.SERVER)
    targets = [
        (BaseIncrementalDetokenizer, "update"),
        (BaseIncrementalDetokenizer, "get_next_output_text"),
        (Parser, "__init__"),
        (Hermes2ProToolParser, "extract_tool_calls_streaming"),
        (SimpleContext, "append_output"),
        (SimpleStreamingEventProcessor, "emit_delta"),
        (serving, "should_include_usage"),
    ]

    @contextmanager
    def unpatched():
        with pytest.MonkeyPatch.context() as patch:
            for owner, name in targets:
                patched = getattr(owner, name)
                assert inspect.unwrap(patched) is not patched
                patch.setattr(owner, name, inspect.unwrap(patched))
            yield

    return unpatched

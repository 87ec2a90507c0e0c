import pytest
from support.server import serve

from server.chatting import CEILING, NUM_BLOCKS, STREAM_LIMIT, WINDOW, model


@pytest.fixture(scope="package")
def server():
    policy = ["--kv-policy", "sink", "--kv-window", WINDOW, "--num-gpu-blocks-override", NUM_BLOCKS]
    limits = ["--kv-max-sink-tokens", CEILING, "--kv-stream-limit", STREAM_LIMIT]
    tools = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    extras = ["--enable-prompt-tokens-details", "--trust-request-chat-template", "--enable-scale-out"]
    # Random weights would fill any JSON with white space.
    grammar = ["--structured-outputs-config", '{"backend": "xgrammar", "disable_any_whitespace": true}']
    with serve(model(), *policy, *limits, *tools, *extras, *grammar) as running:
        yield running

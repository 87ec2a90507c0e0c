"""Ask one question of a growing log: `tail -f app.log | python log_monitor.py "Any errors?"`.

A server with `--kv-session-store` is sent only the new lines. Any other gets the earlier ones again.
"""

import argparse
import io
import sys
from collections.abc import Iterator
from typing import Any

import openai
from openai.types.responses import Response

INSTRUCTIONS = "Answer the question about the latest lines of this log."
TEMPLATE_ALLOWANCE = 32


def new_lines(source: io.BufferedIOBase, num_bytes: int) -> Iterator[str]:
    """Whole lines as they arrive, up to `num_bytes` at a time. Only a longer line is split."""
    pending = b""
    while more := source.read1(num_bytes - len(pending)):
        pending += more
        if end := pending.rfind(b"\n") + 1 or (len(pending) == num_bytes and num_bytes):
            yield pending[:end].decode(errors="replace")
            pending = pending[end:]
    if pending:
        yield pending.decode(errors="replace")


def monitor(
    client: openai.OpenAI, source: io.BufferedIOBase, question: str, **request_options: Any
) -> Iterator[Response]:
    card = client.models.list().data[0]
    # A token is at least a byte, so the lines leave half of the window for earlier ones and the answer.
    step = (card.kv_window - len(question.encode()) - TEMPLATE_ALLOWANCE) // 2
    if step < 1:
        raise ValueError(f"The question leaves no room for the log in a window of {card.kv_window} tokens.")
    previous_id, unstored = None, []
    for lines in new_lines(source, step):
        unstored.append({"role": "user", "content": f"{lines}\n{question}"})
        response = client.responses.create(
            model=card.id,
            instructions=INSTRUCTIONS,
            previous_response_id=previous_id,
            input=unstored,
            # Older lines are meant to go out of view, the first ones too.
            extra_body={"vllm_xargs": {"kv_pin": "system", "kv_overflow": "all"}},
            **request_options,
        )
        yield response
        if getattr(response, "store", False):
            previous_id, unstored = response.id, []
            continue
        unstored.append({"role": "assistant", "content": response.output_text})
        if response.usage.input_tokens > card.kv_stream_limit // 2:
            # Seldom and much, since the next turn is cold.
            del unstored[:-2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--api-key", default="unused")
    parser.add_argument("--max-tokens", type=int, default=64)
    args = parser.parse_args()
    client = openai.OpenAI(base_url=args.url, api_key=args.api_key)
    for response in monitor(client, sys.stdin.buffer, args.question, max_output_tokens=args.max_tokens):
        print(response.output_text, flush=True)


if __name__ == "__main__":
    main()

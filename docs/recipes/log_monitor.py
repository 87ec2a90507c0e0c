"""Ask one question of a growing log: `tail -f app.log | python log_monitor.py "Any errors?"`."""

import argparse
import io
import sys
from collections.abc import Iterator
from typing import Any

import openai
from openai.types.chat import ChatCompletion

SYSTEM_PROMPT = "Answer the question about the latest lines of this log."
TEMPLATE_ALLOWANCE = 32


def monitor(
    client: openai.OpenAI, source: io.BufferedIOBase, question: str, **request_options: Any
) -> Iterator[ChatCompletion]:
    card = client.models.list().data[0]
    # A token is at least a byte, so two steps fit the window: a line cut by one is seen whole by the next.
    step = (card.kv_window - len(question.encode()) - TEMPLATE_ALLOWANCE) // 2
    if step < 1:
        raise ValueError(f"The question leaves no room for the log in a window of {card.kv_window} tokens.")
    log = b""
    while more := source.read1(step):
        log += more
        response = client.chat.completions.create(
            model=card.id,
            # The question goes last, so that all of the earlier log is a prefix that the server has cached.
            messages=[
                {"role": "system", "content": SYSTEM_PROMPT},
                {"role": "user", "content": f"{log.decode(errors='replace')}\n{question}"},
            ],
            # The log is one long message whose older part is meant to be out of view.
            extra_body={"vllm_xargs": {"kv_overflow": "all", "kv_pin": "system"}},
            **request_options,
        )
        yield response
        if response.usage.prompt_tokens > card.kv_stream_limit // 2:
            log = log[-step:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--api-key", default="unused")
    parser.add_argument("--max-tokens", type=int, default=64)
    args = parser.parse_args()
    client = openai.OpenAI(base_url=args.url, api_key=args.api_key)
    for response in monitor(client, sys.stdin.buffer, args.question, max_tokens=args.max_tokens):
        print(response.choices[0].message.content, flush=True)


if __name__ == "__main__":
    main()

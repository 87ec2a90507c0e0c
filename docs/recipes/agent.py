"""An agent that works through a file of any length, a page at a time, with its task always in view."""

import argparse
import sys
from typing import Any

import openai

# Old pages are forgotten. Only what the model writes down again stays in its window.
SYSTEM_PROMPT = "Read every page, then answer. You forget old pages: restate your notes before each call."
NEXT_PAGE = {"name": "next_page", "parameters": {"type": "object", "properties": {}}}


def run_agent(client: openai.OpenAI, task: str, text: str, **request_options: Any) -> str | None:
    """The answer, or None if the model keeps asking for pages after the last."""
    card = client.models.list().data[0]
    # A tool result must fit the window, or the server refuses it. A character is seldom over three tokens.
    page_size = card.kv_window // 4
    pages = [text[start : start + page_size] for start in range(0, len(text), page_size)]
    # The server pins the system prompt, the tools and this first user message.
    messages: list[Any] = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": task}]
    for page in [*pages, "End of file.", None]:
        response = client.chat.completions.create(
            model=card.id,
            messages=messages,
            tools=[{"type": "function", "function": NEXT_PAGE}],
            parallel_tool_calls=False,
            **request_options,
        )
        usage, reply = response.usage, response.choices[0].message
        print(f"{usage.kv_pinned_tokens} tokens pinned, {usage.kv_evicted_tokens} evicted", file=sys.stderr)
        if not reply.tool_calls:
            return reply.content or ""
        messages += [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": page}]
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=argparse.FileType(encoding="utf-8-sig", errors="replace"))
    parser.add_argument("task")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--api-key", default="unused")
    args = parser.parse_args()
    client = openai.OpenAI(base_url=args.url, api_key=args.api_key)
    answer = run_agent(client, args.task, args.file.read())
    if answer is None:
        sys.exit("The model gave no answer.")
    print(answer)


if __name__ == "__main__":
    main()

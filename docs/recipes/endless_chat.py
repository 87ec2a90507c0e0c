"""A chat that never ends: one message a line on standard input, the replies on standard output."""

import argparse
import sys
from typing import Any

import openai


class EndlessChat:
    def __init__(self, client: openai.OpenAI, system_prompt: str, **request_options: Any) -> None:
        self.client = client
        self.model = client.models.list().data[0].id
        self.request_options = request_options
        self.messages: list[Any] = [{"role": "system", "content": system_prompt}]

    def say(self, text: str) -> str:
        # Send all of the history, unchanged: the server has it cached, and cuts it when it must.
        messages = [*self.messages, {"role": "user", "content": text}]
        # This allows a cut even on a model where it could change the answer.
        extra_body = {"truncate_prompt_tokens": -1, **self.request_options.get("extra_body", {})}
        response = self.client.chat.completions.create(
            model=self.model, messages=messages, **{**self.request_options, "extra_body": extra_body}
        )
        reply = response.choices[0].message.content or ""
        self.messages = [*messages, {"role": "assistant", "content": reply}]
        return reply


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--api-key", default="unused")
    parser.add_argument("--system", default="You are a helpful assistant.")
    args = parser.parse_args()
    chat = EndlessChat(openai.OpenAI(base_url=args.url, api_key=args.api_key), args.system)
    for line in filter(None, map(str.strip, sys.stdin)):
        try:
            print(chat.say(line), flush=True)
        except openai.BadRequestError as error:
            print(error.body["message"], file=sys.stderr)


if __name__ == "__main__":
    main()

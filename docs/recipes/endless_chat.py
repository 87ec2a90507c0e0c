"""A chat that never ends: one message a line on standard input, the replies on standard output."""

import argparse
import sys
from collections import deque
from typing import Any, NamedTuple

import openai


class Turn(NamedTuple):
    messages: list[dict[str, str]]
    num_tokens: int


class EndlessChat:
    def __init__(self, client: openai.OpenAI, system_prompt: str, **request_options: Any) -> None:
        self.client = client
        self.card = client.models.list().data[0]
        self.request_options = request_options
        self.system = {"role": "system", "content": system_prompt}
        self.turns: deque[Turn] = deque()
        self.num_tokens = 0

    def say(self, text: str) -> str:
        self.make_room()
        message = {"role": "user", "content": text}
        earlier = [message for turn in self.turns for message in turn.messages]
        response = self.client.chat.completions.create(
            model=self.card.id, messages=[self.system, *earlier, message], **self.request_options
        )
        # Send the reply back unchanged, or the server must compute it again.
        reply = {"role": "assistant", "content": response.choices[0].message.content or ""}
        usage = response.usage
        num_before = self.num_tokens or usage.kv_pinned_tokens
        self.turns.append(Turn([message, reply], usage.total_tokens - num_before))
        self.num_tokens = usage.total_tokens
        return reply["content"]

    def make_room(self) -> None:
        """Each drop makes the next turn cold, so drop seldom and much. The model forgot it long ago."""
        budget = self.card.kv_stream_limit - 2 * self.card.max_model_len
        if self.num_tokens > budget:
            while self.turns and self.num_tokens > budget // 2:
                self.num_tokens -= self.turns.popleft().num_tokens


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

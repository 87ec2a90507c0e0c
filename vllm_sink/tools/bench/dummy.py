"""A model from a config alone: dummy weights, a generated tokenizer, and text to feed it."""

import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import ByteLevelBPETokenizer

from vllm_sink.tools.errors import UserError

SHAPES = Path(__file__).with_name("shapes")
VOCABULARY = 4096
MESSAGE_TOKENS = 256
# The two role markers, the role and two line breaks.
MESSAGE_OVERHEAD = 5
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
NON_ASCII_WORDS = (" naïve", " привет", " 你好", " 🙂")

Message = dict[str, str]


class DummyModel:
    def __init__(self, config: dict[str, Any], root: Path) -> None:
        self.config = config
        self.tokenizer = _train_tokenizer(min(VOCABULARY, config.get("vocab_size", VOCABULARY)))
        self._folders = (root / f"model-{number}" for number in count())
        decoded = (self.tokenizer.decode([token]) for token in range(self.tokenizer.get_vocab_size()))
        words = [word for word in decoded if word.startswith(" ") and word.isascii() and word[1:].isalpha()]
        self._words = [word for word in words if len(self.encode(word)) == 1]
        self._word_ids = self.encode("".join(self._words))

    def write(self, **overrides: Any) -> str:
        """A folder for `vllm serve --load-format dummy`."""
        folder = next(self._folders)
        folder.mkdir()
        end = self.tokenizer.token_to_id("<|im_end|>")
        special_ids = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": end}
        (folder / "config.json").write_text(json.dumps(self.config | special_ids | overrides))
        settings = {"tokenizer_class": "TokenizersBackend", "eos_token": "<|im_end|>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": CHAT_TEMPLATE}))
        self.tokenizer.save(str(folder / "tokenizer.json"))
        return str(folder)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text).ids

    def token_ids(self, num_tokens: int, seed: object) -> list[int]:
        return random.Random(str(seed)).choices(self._word_ids, k=num_tokens)

    def text(self, num_tokens: int, seed: object) -> str:
        return "".join(random.Random(str(seed)).choices(self._words, k=num_tokens))

    def chat(self, num_messages: int, seed: object, message_tokens: int = MESSAGE_TOKENS) -> list[Message]:
        """A system prompt, then user and assistant in turn. A longer chat of one seed extends a shorter."""
        roles = ("system", *(("user", "assistant") * num_messages))
        num_words = message_tokens - MESSAGE_OVERHEAD
        return [{"role": roles[i], "content": self.text(num_words, (seed, i))} for i in range(num_messages)]


@contextmanager
def dummy_model(name: str) -> Iterator[DummyModel]:
    """`name` is a shipped shape, a config file, a model's folder or its name on the Hugging Face Hub."""
    with TemporaryDirectory(prefix="vllm-sink-bench-") as root:
        yield DummyModel(_read_config(name), Path(root))


def _read_config(name: str) -> dict[str, Any]:
    shipped = {path.stem: path for path in SHAPES.iterdir()}
    path = shipped.get(name, Path(name))
    if path.is_dir():
        path /= "config.json"
    elif path.suffix != ".json":
        from transformers.utils import cached_file

        path = Path(cached_file(name, "config.json"))
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict) or "architectures" not in config:
        raise UserError(f'{path} is not a model\'s config: it names no "architectures".')
    return config


def _train_tokenizer(size: int) -> ByteLevelBPETokenizer:
    chance = random.Random(0)
    syllables = [consonant + vowel for consonant in "bdfghklmnprstvwz" for vowel in "aeiou"]
    words = ["".join(chance.choices(syllables, k=chance.randint(1, 3))) for _ in range(2 * size)]
    corpus = [" " + " ".join(words), *(["system\nuser\nassistant", *NON_ASCII_WORDS[:-1]] * 100)]
    markup = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        corpus,
        vocab_size=size - len(markup),
        min_frequency=1,
        special_tokens=["<|im_start|>", "<|im_end|>"],
        show_progress=False,
    )
    tokenizer.add_tokens(markup)
    return tokenizer

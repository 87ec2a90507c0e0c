"""Chats that take turns on an engine whose pool holds only a few of them."""

from dataclasses import dataclass

from support.engine import Engine
from support.exactness import TOLERANCE, assert_exact, oracle_error
from support.inside import scheduler_of
from support.tiny import random_tokens, tiny_model

SINKS, WINDOW, BLOCK, MAX_PIN = 5, 40, 8, 24
PINS = (SINKS, 0, 16, 19, MAX_PIN)
POLICY = {"sink_tokens": SINKS, "window": WINDOW, "max_sink_tokens": MAX_PIN}
# The longest pin, the window and the block being written.
CHAT_BLOCKS = (MAX_PIN + WINDOW) // BLOCK + 1
# Past the horizon of four layers and the rewind margin.
JUMPING_LENGTH = 600


def two_group_model():
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
    return tiny_model("gemma2", head_dim=16, tie_word_embeddings=True, attn_logit_softcapping=None, **layers)


def parking_engine(model, num_chats, groups=1, policy=POLICY, **options):
    """Its pool holds `num_chats`."""
    defaults = {
        "block_size": BLOCK,
        "num_gpu_blocks_override": 1 + num_chats * CHAT_BLOCKS * groups,
        "max_num_batched_tokens": 128,
        "kv_offloading_size": 2**-4,
    }
    return Engine(model, policy, **{**defaults, **options})


def take_counts(engine):
    """The scheduler's, since the last call."""
    return engine.call(lambda llm: scheduler_of(llm).take_sink_stats())


@dataclass
class Chats:
    engine: Engine
    tokens: list[list[int]]
    pins: list[int]

    @classmethod
    def begin(cls, engine, count, seed=0):
        """Every tenth jumps. A third share their first 32 tokens, as with a system prompt."""
        lengths = [JUMPING_LENGTH + index if index % 10 == 9 else 70 + index % 23 for index in range(count)]
        prompts = [random_tokens(length, seed + index) for index, length in enumerate(lengths)]
        for prompt in prompts[::3]:
            prompt[:32] = prompts[0][:32]
        chats = cls(engine, prompts, [PINS[index % 7 % len(PINS)] for index in range(count)])
        chats.turn(0)
        return chats

    def turn(self, message_length=9, reply_length=3):
        """Each chat's result, and how many tokens of its history it had to compute again."""
        prompts = [history + random_tokens(message_length, len(history)) for history in self.tokens]
        results = self.engine.generate(prompts, pins=self.pins, max_tokens=reply_length)
        pairs = zip(self.tokens, results, strict=True)
        recomputed = [len(history) - result.num_cached_tokens for history, result in pairs]
        self.tokens = [result.token_ids for result in results]
        return results, recomputed

    def assert_exact(self, model, results, **options):
        for result, pin in zip(results, self.pins, strict=True):
            assert_exact(model, result, pin, WINDOW, **options)
        assert oracle_error(model, results[0], self.pins[0], WINDOW + 1, **options) > 10 * TOLERANCE

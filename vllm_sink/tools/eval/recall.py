"""Where memory ends: a generated fact, some distance of generated filler, and the fact's opening words again.

The fact is recalled if greedy decoding would give its whole code.
"""

import argparse
import random
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from vllm_sink.policy import Settings
from vllm_sink.tools.arguments import sink_flags
from vllm_sink.tools.errors import UserError
from vllm_sink.tools.eval.filler import sentence
from vllm_sink.tools.offline import Prompt, Scorer, Scores
from vllm_sink.tools.text import opening_tokens, plain_encoder

DEFAULT_TRIALS = 5
DISTANCES_IN_WINDOWS = (0.25, 0.5, 0.9, 1.1, 1.5, 2, 3)

PLACES = ("harbour", "library", "orchard", "stable", "museum", "garden", "station", "castle")


@dataclass(frozen=True)
class Point:
    distance: int
    """Tokens from the start of the fact to the end of the answer."""
    place: str
    """Where the fact is when it is asked for: pin, window or evicted."""
    recalled: float
    probability: float
    """The mean probability of the whole code."""


@dataclass(frozen=True)
class Series:
    name: str
    points: list[Point]


@dataclass(frozen=True)
class Recall:
    model: str
    sink_tokens: int
    window: int
    full_layers: list[int]
    trials: int
    series: list[Series]


@dataclass(frozen=True)
class Fact:
    statement: list[int]
    question: list[int]
    code: list[int]

    def __len__(self) -> int:
        return len(self.statement) + len(self.question) + len(self.code)


class Quiz:
    """The same facts and filler for every series, so that only the policy and the place differ."""

    def __init__(self, tokenizer: Any, sink_tokens: int, window: int, trials: int, longest: int) -> None:
        self.sink_tokens, self.window = sink_tokens, window
        self.opening = opening_tokens(tokenizer)
        encode, generator = plain_encoder(tokenizer), random.Random(0)
        self.facts = [_invent_fact(encode, generator) for _ in range(trials)]
        # A sentence has at least eight tokens.
        num_sentences = (sink_tokens + window * max(DISTANCES_IN_WINDOWS)) // 8 + 1
        self.filler = encode(" ".join(sentence(generator) for _ in range(int(num_sentences))))
        shortest, room = max(map(len, self.facts)), longest - sink_tokens - len(self.opening)
        distances = sorted({round(window * share) for share in DISTANCES_IN_WINDOWS})
        self.distances = [distance for distance in distances if shortest <= distance <= room]
        if not self.distances or self.distances[0] > window:
            raise UserError(f"A window of {window} tokens is too small to ask for a fact. Raise --cache.")

    def prompts(self, pinned: bool) -> list[Prompt]:
        return [self._prompt(fact, distance, pinned) for distance in self.distances for fact in self.facts]

    def _prompt(self, fact: Fact, distance: int, pinned: bool) -> Prompt:
        # Filler takes the server's pin, so that an unpinned fact lies wholly outside it.
        head = self.opening + self.filler[: self.sink_tokens]
        between = self.filler[len(self.filler) - (distance - len(fact)) :]
        parts = (head, fact.statement, between, fact.question, fact.code)
        return Prompt(parts, len(fact.code), len(head) + len(fact.statement) if pinned else None)

    def grade(self, name: str, scores: list[Scores], pinned: bool) -> Series:
        shape = (len(self.distances), len(self.facts))
        recalled = np.reshape([score.is_likeliest.all() for score in scores], shape).mean(axis=1)
        chances = np.reshape([np.exp(score.logprobs.sum()) for score in scores], shape).mean(axis=1)
        places = [
            "pin" if pinned else "window" if far <= self.window else "evicted" for far in self.distances
        ]
        return Series(name, list(map(Point, self.distances, places, recalled.tolist(), chances.tolist())))


def _invent_fact(encode: Any, generator: random.Random) -> Fact:
    question = f"\nThe secret code of the {generator.choice(PLACES)} is"
    answered = f"{question} {generator.randrange(10_000, 100_000)}"
    asked = encode(question)
    return Fact(encode(f"{answered}. Remember it.\n"), asked, encode(answered)[len(asked) :])


def measure(args: argparse.Namespace) -> Recall:
    sink_tokens = args.sinks[0] if args.sinks else Settings.sink_tokens
    window, trials = args.cache - sink_tokens, args.trials or DEFAULT_TRIALS
    full_layers = sorted(set(chain.from_iterable(args.kv_full_layers or [])))
    if window < 1:
        raise UserError(f"{sink_tokens} sinks leave no window in a --cache of {args.cache}.")
    scorer = Scorer(args.model, args.vllm_flags)
    context = scorer.config.max_model_len
    settings = Settings("sink", sink_tokens, window, full_layers=tuple(full_layers))
    policy = settings.resolve(context, context, scorer.config.get_total_num_hidden_layers())
    quiz = Quiz(scorer.tokenizer, sink_tokens, window, trials, longest=policy.stream_limit - 1)

    unpinned, pinned = quiz.prompts(pinned=False), quiz.prompts(pinned=True)
    limit = max(args.cache, *map(len, unpinned)) + 1
    flags = [*sink_flags(sink_tokens, window), "--kv-stream-limit", str(limit)]
    ceiling = ["--kv-max-sink-tokens", str(max(prompt.pin or 0 for prompt in pinned))]
    scores = list(scorer.score("facts", flags + ceiling, unpinned + pinned))
    series = [
        quiz.grade("not pinned", scores[: len(unpinned)], pinned=False),
        quiz.grade("pinned", scores[len(unpinned) :], pinned=True),
    ]
    if full_layers:
        flags += ["--kv-full-layers", *map(str, full_layers)]
        scores = list(scorer.score("facts, with full layers", flags, unpinned))
        series.append(quiz.grade("not pinned, with full layers", scores, pinned=False))
    return Recall(args.model, sink_tokens, window, full_layers, trials, series)

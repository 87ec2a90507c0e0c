"""The requests of a rehearsal, in named cases."""

import itertools
import random
from dataclasses import dataclass, replace

SINK_TOKENS, WINDOW = 16, 4080
CACHE = SINK_TOKENS + WINDOW
LONG_PIN = 8192
MILLION = 1_000_000
# In tokens: 4 requests have 16 with their drafts, and a draft model adds one to each.
GRAPH_SIZES = (1, 4, 16, 20)
# FlashAttention 4 has other kernels for batches above 256.
MAX_BATCH = 300
# Enough for stock vLLM's kernels to see a full cache, with room left to decode.
NEARLY_FULL = CACHE - 48


@dataclass(frozen=True)
class Case:
    """Requests that arrive together, as the lengths of their prompts."""

    lengths: list[int]
    pin: int | None = None
    conversation: int = 0
    """Prompts of one conversation begin alike, so they hit the prefix cache."""
    penalty: float = 0.0
    images: int = 0
    """Each prompt is followed by this many, one after every few words."""

    def for_stock(self):
        """Without the policy, a stream can only fill the context."""
        lengths = [min(length, CACHE // 4 if self.images else NEARLY_FULL) for length in self.lengths]
        return replace(self, lengths=lengths, pin=None, images=min(self.images, 60))


# 1 and 4 requests decode in a graph; 24 and 88 do not.
DECODE_BATCHES = (1, 4, 24, 88)
LONG_AMONG_SHORT = {
    f"a million tokens in a batch of {batch}": Case([MILLION] + [100] * (batch - 1), conversation=batch)
    for batch in (4, 24)
}
COMPARED_CASES = {
    **{f"a batch of {batch}": Case([3 * CACHE] * batch) for batch in DECODE_BATCHES},
    **LONG_AMONG_SHORT,
}

TURN_SIZES = (0, 2, 7, 16, 17, 33, 50, 100, 200, 600, 1500, 3000, 9000)
CASES = {
    # First, so that no earlier request can have prepared anything for it.
    "a lone short request": Case([20], conversation=1),
    **{f"a prompt of {n}": Case([n], conversation=n) for n in (1, 100, 700, WINDOW - 2, 5000)},
    **COMPARED_CASES,
    **{
        f"a turn of {size}": Case([3 * CACHE + length])
        for size, length in zip(TURN_SIZES, itertools.accumulate(TURN_SIZES), strict=True)
    },
    **{f"{n} short requests": Case([30] * n, conversation=2) for n in (2, 3, 9, 17, 40, 150, MAX_BATCH)},
    **{f"{n} turns": Case([3 * CACHE + 5] * n) for n in (2, 9, 40, MAX_BATCH)},
    "mixed lengths": Case([300, 5000, 40, 20000], conversation=3),
    "no pin": Case([2 * CACHE], pin=0),
    "a long pin": Case([LONG_PIN + 2 * CACHE], pin=LONG_PIN),
    "a long shared pin": Case([LONG_PIN + 2 * CACHE + 50] * 16, pin=LONG_PIN),
    "a cold million tokens with a penalty": Case([MILLION], conversation=5, penalty=0.5),
}
MEDIA_CASES = {
    "one image": Case([20], conversation=6, images=1),
    "a cold stream of images": Case([20], conversation=7, images=900),
    "its next image": Case([20], conversation=7, images=901),
    "images in a batch of 4": Case([20, 300, 3 * CACHE, MILLION // 10], conversation=8, images=3),
}


def cases(has_media):
    return CASES | MEDIA_CASES if has_media else CASES


def prompt(case, length):
    pattern = random.Random(case.conversation).choices(range(10, 1000), k=997)
    return list(itertools.islice(itertools.cycle(pattern), length))

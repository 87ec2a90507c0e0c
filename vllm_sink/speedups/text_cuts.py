"""Where a text can be cut so that tokenising the pieces gives exactly the ids of the whole.

A Hugging Face fast tokenizer first splits its input at added tokens, such as a chat template's role markers,
and treats the stretches between them independently. Byte-level ones then split each stretch into words.
"""

import json
import re
from dataclasses import dataclass
from typing import Any, Self

from tokenizers import AddedToken, Tokenizer
from transformers import TokenizersBackend
from vllm.tokenizers.hf import ThreadSafeHFTokenizerMixin

# Each marker is one more branch to try at every "<" of the text.
MAX_MARKERS = 32
_ENCODING_HOOKS = ("__call__", "_encode_plus", "_convert_encoding", "_switch_to_input_mode")

_WORD_GAP = "(?<=[a-z]) (?=[a-z])"
_OVERLAPS_WORD_GAP = re.compile(r"\A ?[a-z]|[a-z] ?\Z|[a-z] [a-z]|\A \Z")
_SUFFIXES, _LEAD, _SPACES = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
# Of Llama 3, Qwen 2, Qwen 3.5 and Mistral NeMo. None matches a letter and then a space, or looks behind.
WORD_PATTERNS = (
    rf"{_SUFFIXES}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    rf"{_SUFFIXES}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    rf"{_SUFFIXES}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
)


@dataclass(frozen=True)
class Cuts:
    markers: tuple[str, ...]
    between_words: bool

    @classmethod
    def of(cls, tokenizer: Any) -> Self | None:
        """None where no cut is proved to be safe."""
        if not _is_plain_fast_tokenizer(tokenizer):
            return None
        backend = tokenizer.backend_tokenizer
        added = [token for _, token in sorted(backend.get_added_tokens_decoder().items())]
        markers = _find_markers(
            added, f"{tokenizer.chat_template} {tokenizer.bos_token} {tokenizer.eos_token}"
        )
        if not markers or not _wraps_text_once(backend, markers[0]):
            return None
        is_gap_free = not any(_OVERLAPS_WORD_GAP.search(token.content) for token in added)
        return cls(markers, is_gap_free and _splits_words(backend))

    def at_markers(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.markers)))

    def anywhere(self) -> re.Pattern[str]:
        return (
            re.compile(f"{self.at_markers().pattern}|{_WORD_GAP}")
            if self.between_words
            else self.at_markers()
        )


def _find_markers(added: list[AddedToken], preferred: str) -> tuple[str, ...]:
    # Neither bracket is a word or a space, which the neighbours' `single_word` and `rstrip` would look at.
    candidates = [token.content for token in added if token.content[0] in "<[" and not token.normalized]
    candidates.sort(key=lambda marker: marker not in preferred)
    return tuple(marker for marker in candidates[:MAX_MARKERS] if _always_splits(marker, added))


def _splits_words(backend: Tokenizer) -> bool:
    """Whether the pre-tokenizer ends a word at each `_WORD_GAP`, and nothing looks across one."""
    if _settings(backend.normalizer) not in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []}):
        return False
    settings = _settings(backend.pre_tokenizer) or {}
    match settings.get("pretokenizers", [settings]):
        case [{"type": "ByteLevel"} as last] | [{"type": "Digits"}, {"type": "ByteLevel"} as last]:
            return last["use_regex"]
        case [{"type": "Split", "behavior": "Isolated", "invert": False} as split, {"type": "ByteLevel"}]:
            return split["pattern"].get("Regex") in WORD_PATTERNS
    return False


def _settings(stage: Any) -> dict[str, Any] | None:
    return None if stage is None else json.loads(stage.__getstate__())


def _is_plain_fast_tokenizer(tokenizer: Any) -> bool:
    """Whether calling `tokenizer` is one deterministic run of the Rust pipeline, added tokens included."""
    if not isinstance(tokenizer, TokenizersBackend) or type(tokenizer.backend_tokenizer) is not Tokenizer:
        return False
    classes = type(tokenizer).__mro__
    for cls in classes[: classes.index(TokenizersBackend)]:
        is_pool = issubclass(cls, ThreadSafeHFTokenizerMixin)
        if not is_pool and any(hook in vars(cls) for hook in _ENCODING_HOOKS):
            return False
    backend = tokenizer.backend_tokenizer
    try:
        _settings(backend.normalizer), _settings(backend.pre_tokenizer), _settings(backend.decoder)
    except Exception:  # The library's bare error for a stage that is written in Python.
        return False
    model = backend.model
    is_random = getattr(model, "dropout", None) or getattr(model, "alpha", None)
    return not is_random and not tokenizer.split_special_tokens


def _always_splits(marker: str, added: list[AddedToken]) -> bool:
    """Whether an added token starts at each `marker` in a text, whatever stands before it."""
    for token in added:
        content = token.content
        if content.startswith(marker) and (token.lstrip or token.single_word):
            return False
        tails = (content[start:] for start in range(1, len(content)) if content[start] == marker[0])
        if any(tail.startswith(marker) or marker.startswith(tail) for tail in tails):
            return False
    return True


def _wraps_text_once(backend: Tokenizer, marker: str) -> bool:
    processor = backend.post_processor
    num_special = processor.num_special_tokens_to_add(False) if processor else 0
    return len(backend.encode(marker, add_special_tokens=True)) == num_special + 1

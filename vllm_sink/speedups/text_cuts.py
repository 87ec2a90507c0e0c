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

# Letters and digits that NFC leaves alone: ASCII, Greek, Cyrillic, Hebrew, Arabic, Devanagari, Thai, kana,
# Han and Hangul.
_MANY_SCRIPTS = (
    r"[a-zA-Z0-9\u03b1-\u03c9\u0430-\u044f\u05d0-\u05ea\u0627-\u063a\u0641-\u064a\u0915-\u0928\u092a-\u0930"
    r"\u0e01-\u0e2e\u3041-\u3096\u30a1-\u30fa\u4e00-\u9fa5\uac00-\ud7a3]"
)
_SEPARATORS = r"[ \n,.\u3001\u3002\uff0c]"
_SUFFIXES, _LEAD, _SPACES = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
# Of Llama 3, Qwen 2, Qwen 3.5 and Mistral NeMo. None looks behind, or goes on from a letter or digit to
# one of the separators.
WORD_PATTERNS = (
    rf"{_SUFFIXES}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    rf"{_SUFFIXES}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    rf"{_SUFFIXES}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
)


@dataclass(frozen=True)
class WordGap:
    """A separator between two letters, both given as character classes."""

    letter: str
    separator: str

    @property
    def pattern(self) -> str:
        return f"{self.separator}(?<={self.letter}{self.separator})(?={self.letter})"

    def may_touch(self, token: str) -> bool:
        letter, separator = self.letter, self.separator
        ways = rf"\A{separator}?{letter}|{letter}{separator}?\Z|{letter}{separator}{letter}|\A{separator}\Z"
        return re.search(ways, token) is not None


# The widest first. A tokenizer that puts a space before each text can be cut at spaces only.
_GAPS_AT_SPACES = (WordGap(_MANY_SCRIPTS, " "), WordGap("[a-z]", " "))
_GAPS = (WordGap(_MANY_SCRIPTS, _SEPARATORS), *_GAPS_AT_SPACES)


@dataclass(frozen=True)
class Cuts:
    markers: tuple[str, ...]
    gap: WordGap | None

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
        free = (
            gap for gap in _word_gaps(backend) if not any(gap.may_touch(token.content) for token in added)
        )
        return cls(markers, next(free, None))

    @property
    def between_words(self) -> bool:
        return self.gap is not None

    def at_markers(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.markers)))

    def anywhere(self) -> re.Pattern[str]:
        return (
            re.compile(f"{self.at_markers().pattern}|{self.gap.pattern}") if self.gap else self.at_markers()
        )


def _find_markers(added: list[AddedToken], preferred: str) -> tuple[str, ...]:
    # Neither bracket is a word or a space, which the neighbours' `single_word` and `rstrip` would look at.
    candidates = [token.content for token in added if token.content[0] in "<[" and not token.normalized]
    candidates.sort(key=lambda marker: marker not in preferred)
    return tuple(marker for marker in candidates[:MAX_MARKERS] if _always_splits(marker, added))


def _word_gaps(backend: Tokenizer) -> tuple[WordGap, ...]:
    """The gaps at which the pre-tokenizer ends a word, and across which nothing looks."""
    if _settings(backend.normalizer) not in (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []}):
        return ()
    settings = _settings(backend.pre_tokenizer) or {}
    match settings.get("pretokenizers", [settings]):
        case [{"type": "ByteLevel"} as last] | [{"type": "Digits"}, {"type": "ByteLevel"} as last]:
            splits_words = last["use_regex"]
        case [
            {"type": "Split", "behavior": "Isolated", "invert": False} as split,
            {"type": "ByteLevel"} as last,
        ]:
            splits_words = split["pattern"].get("Regex") in WORD_PATTERNS
        case _:
            return ()
    if not splits_words:
        return ()
    return _GAPS_AT_SPACES if last["add_prefix_space"] else _GAPS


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

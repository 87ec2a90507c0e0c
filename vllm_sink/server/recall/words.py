"""The words that are indexed and searched for. SQLite folds their case and accents, and stems them."""

import re

# Scripts that put no spaces between words, and Korean, which joins particles to them.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff"
    "\U00020000-\U0003134f]+"
)
_WORD = re.compile(r"[^\s!-/:-@\[-`{-~\u2000-\u206f\u3000-\u303f\uff01-\uff0f\uff1a-\uff20]+")
_IDENTIFIER = re.compile(r"(?<![A-Za-z0-9])[A-Za-z0-9]+(?:[-_./:@#][A-Za-z0-9]+)+")
_CAMEL_CASE = re.compile(r"\b[A-Za-z]*?[a-z][A-Z][A-Za-z]*")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")

# They are common in questions and rare in statements, so their rarity in a chat would count for too much.
_QUESTION_WORD = re.compile(
    "a|about|again|am|an|and|any|are|as|at|be|been|being|but|by|can|could|d|did|do|does|for|from|had|has|"
    "have|he|her|him|his|how|i|if|in|is|it|its|ll|m|me|my|of|on|or|our|please|re|remember|remind|s|said|she|"
    "should|so|t|tell|that|the|their|them|there|they|this|to|told|us|ve|was|we|were|what|when|where|which|"
    "who|whom|whose|why|will|with|would|you|your"
)
# Of a long message, such as a paste with its question, the two ends are searched for.
_MAX_QUERY_CHARS = 256


def spaced(text: str) -> str:
    """With a word for each character and pair of an unspaced script, and each part of a camelCase name."""
    if not text.isascii():
        text = _UNSPACED.sub(lambda run: f" {' '.join(_characters_and_pairs(run[0]))} ", text)
    return _CAMEL_CASE.sub(lambda name: f"{name[0]} {_HUMP.sub(' ', name[0])}", text)


def query_phrases(text: str) -> list[str]:
    """An identifier such as ORD-4471 is searched for whole, and by its parts."""
    if len(text) > 2 * _MAX_QUERY_CHARS:
        text = f"{text[:_MAX_QUERY_CHARS]} {text[-_MAX_QUERY_CHARS:]}"
    phrases = (phrase.lower() for phrase in (*_WORD.findall(spaced(text)), *_IDENTIFIER.findall(text)))
    return [phrase for phrase in dict.fromkeys(phrases) if not _QUESTION_WORD.fullmatch(phrase)]


def _characters_and_pairs(run: str) -> list[str]:
    return [*run, *(run[start : start + 2] for start in range(len(run) - 1))]

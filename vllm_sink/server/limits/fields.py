"""Refuses a parsed body whose fields vLLM would work on, without a bound, before a renderer sees them."""

from collections.abc import Iterator
from typing import Any

from vllm_sink.server.limits.sizes import MAX_PHRASE_CHARS, MAX_SEQUENCES, MAX_TOOLS, takes_media, utf8_size
from vllm_sink.server.limits.text import refuse_whole_text

_MEDIA_KEYS = {"url", "data", "image_url", "image_embeds", "audio_embeds", "images", "audio", "videos"}


def check_fields(renderer: Any, fields: dict[str, Any], num_bytes: int) -> None:
    _check_phrases(renderer, fields)
    _check_lists(renderer, fields)
    # The decision routes ask many questions about one input, and tokenise by themselves.
    if is_decision := isinstance(fields.get("questions"), list | dict):
        _check_questions(renderer, fields)
    is_chat = "messages" in fields or "input" in fields
    if num_bytes <= (limit := renderer.sizes.whole_text_bytes):
        return
    is_tokenized_whole = is_decision or (is_chat and renderer.tokenizes_while_rendering)
    if is_tokenized_whole and _text_bytes(renderer, fields) > limit:
        refuse_whole_text(renderer.admission, limit)


def _check_phrases(renderer: Any, fields: dict[str, Any]) -> None:
    """vLLM limits their number only, and tokenises or searches them on the event loop."""
    holders = [holder for holder in (fields, fields.get("sampling_params")) if isinstance(holder, dict)]
    for name in ("stop", "stop_sequences", "bad_words"):
        phrases = _strings([holder.get(name) for holder in holders])
        if sum(len(phrase) for phrase in phrases) > MAX_PHRASE_CHARS:
            problem = f"{name} has more than {MAX_PHRASE_CHARS} characters, the limit of this server."
            renderer.admission.refuse("too_large", problem, name)


def _check_lists(renderer: Any, fields: dict[str, Any]) -> None:
    limits = {"tools": MAX_TOOLS, "input": renderer.sizes.input_items}
    match fields.get("messages"):
        case [list(), *_]:
            # A batch is rendered in full before its first sequence is counted.
            limits["messages"] = MAX_SEQUENCES
    for name, limit in limits.items():
        if isinstance(entries := fields.get(name), list) and len(entries) > limit:
            problem = f"{name} has more than {limit} entries, the limit of this server."
            renderer.admission.refuse("too_large", problem, name)


def _check_questions(renderer: Any, fields: dict[str, Any]) -> None:
    count, size = len(fields["questions"]), _text_bytes(renderer, fields | {"questions": None})
    if count * size > (limit := renderer.sizes.total_tokens):
        problem = f"The {count} questions each repeat {size} bytes of input: more than {limit} in all"
        renderer.admission.refuse("too_large", f"{problem}, the limit of this server.", "questions")


def _text_bytes(renderer: Any, value: Any) -> int:
    skipped = _MEDIA_KEYS if takes_media(renderer.model_config) else set()
    return sum(map(utf8_size, _strings(value, skipped)))


def _strings(value: Any, skipped_keys: set[str] | None = None) -> Iterator[str]:
    pending = [value]
    while pending:
        match pending.pop():
            case str(text):
                yield text
            case list(items):
                pending += (item for item in items if type(item) is not int)
            case dict(entries):
                pending += entries
                pending += (entries[key] for key in entries.keys() - (skipped_keys or set()))

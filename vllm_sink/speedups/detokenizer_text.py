"""Keep the detokenizer's working text short."""

from typing import Any

from vllm_sink.compat.patch import Original, Patch

# Copying less text than this costs no more than avoiding the copy.
SHORT_TEXT = 1024


def _update(original: Original, self: Any, new_token_ids: list[int], stop_terminated: bool) -> Any:
    if len(self.output_text) > SHORT_TEXT and not hasattr(self, "_is_read_whole"):
        _settle(self)
    return original(self, new_token_ids, stop_terminated)


def _get_next_output_text(original: Original, self: Any, finished: bool, delta: bool) -> str:
    if settled := getattr(self, "_settled_text", None):
        self.output_text = "".join([*settled, self.output_text])
        settled.clear()
        if not delta:
            # Cumulative outputs hold all the text every time, so there is nothing to save.
            self._is_read_whole = True
    return original(self, finished, delta)


def _settle(self: Any) -> None:
    """Move out the text that no stop string can reach any more. What has been streamed is dropped."""
    cut = len(self.output_text) - max(map(len, self.stop), default=0)
    if cut <= 0:
        return
    if sent := self._last_output_text_offset:
        cut = min(cut, sent)
        self._last_output_text_offset -= cut
    else:
        vars(self).setdefault("_settled_text", []).append(self.output_text[:cut])
    self.output_text = self.output_text[cut:]


PATCH = Patch(
    reason="Appending to output_text copies the whole output for each token.",
    retire_when="The detokenizer keeps its text in parts.",
    is_required=False,
    wraps={
        "vllm.v1.engine.detokenizer:BaseIncrementalDetokenizer.update": _update,
        "vllm.v1.engine.detokenizer:BaseIncrementalDetokenizer.get_next_output_text": _get_next_output_text,
    },
)

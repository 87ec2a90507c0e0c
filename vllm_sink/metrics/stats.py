"""What the scheduler reports about the policy after each step."""

from dataclasses import dataclass, field


@dataclass
class SinkStats:
    """Block figures add up the policy's KV cache groups; a block shared by several streams counts once."""

    # Since the previous report.
    evicted_blocks: int = 0
    evicted_tokens: int = 0
    computed_prompt_tokens: int = 0
    """Tokens run through the model at admission or after a preemption: neither cached nor skipped."""
    skipped_prompt_tokens: int = 0
    """Tokens that the horizon jumped over."""
    finished_stream_lengths: list[int] = field(default_factory=list)
    finished_pin_sizes: list[int] = field(default_factory=list)

    # Now.
    pinned_blocks: int = 0
    window_blocks: int = 0
    free_blocks: int = 0
    evicting_streams: int = 0
    saved_bytes: int = 0
    """What full attention would hold for the live streams beyond what they hold, on one worker."""

"""Every metric's name and meaning. The first three tables are keyed by fields of `SinkStats`."""

# vLLM unregisters every collector named "vllm:..." when it builds its own.
PREFIX = "vllm_sink_"

COUNTERS = {
    "evicted_blocks": "Whole KV blocks of evicted tokens.",
    "evicted_tokens": "Tokens that left the model's view, counted once for all the turns of a chat.",
    "computed_prompt_tokens": "Tokens run through the model at admission or again after a preemption.",
    "skipped_prompt_tokens": "Prompt tokens that the horizon jumped over.",
    "parked_blocks": "KV blocks copied to host memory.",
    "resumed_requests": "Times that a request loaded its pin or window from host memory.",
    "resumed_blocks": "KV blocks loaded from host memory.",
}

GAUGES = {
    "pinned_blocks": "KV blocks that hold pinned tokens.",
    "window_blocks": "KV blocks that hold windows.",
    "free_blocks": "KV blocks that no stream holds, cached prefixes included.",
    "evicting_streams": "Running streams that have lost at least one block.",
    "saved_bytes": "KV memory that full attention would need on top for the running streams, on one worker.",
}

# Field: name, meaning, bucket bounds. Fixed bounds add up across servers with different settings.
HISTOGRAMS = {
    "finished_stream_lengths": (
        "stream_length_tokens",
        "Prompt plus output tokens of finished streams.",
        [2**exponent for exponent in range(7, 25)],
    ),
    "finished_pin_sizes": (
        "pin_size_tokens",
        "Pinned tokens of finished streams.",
        [2**exponent for exponent in range(2, 18)],
    ),
}

# Event of `count_request`: name, meaning.
EVENTS = {
    "evicted": ("evicted_context_requests", "Requests answered with part of their prompt evicted or cut."),
    "cut": ("cut_requests", "Chats from which messages were dropped before rendering."),
    "clipped": ("clipped_requests", "Chats in which the middle of an oversized message was removed."),
}

REFUSALS = ("refused_requests", "Requests that the policy refused, by reason.")
INFO = ("policy_info", "The policy's settings, as labels. Always 1.")

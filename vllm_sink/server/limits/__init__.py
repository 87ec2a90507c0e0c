"""Bounds on the time and memory that one request can take.

Most of vLLM's own guards are multiples of `max_model_len`, which the policy raises to the stream limit.
"""

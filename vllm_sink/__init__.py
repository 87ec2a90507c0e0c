"""Attention sinks for unmodified vLLM."""

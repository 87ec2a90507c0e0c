"""Subclasses of vLLM that run in the engine core and its workers."""

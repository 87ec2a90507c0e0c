"""The API server, or the offline `LLM`: pins, admission, usage and metrics."""

"""vLLM's attention backends, extended by a window that costs nothing and by the pinned tokens."""

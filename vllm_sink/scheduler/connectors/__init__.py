"""vLLM's KV connectors, taught that a stream resumes from its pin and its window, with a gap between."""

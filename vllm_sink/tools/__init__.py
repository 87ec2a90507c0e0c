"""The `vllm-sink` command."""

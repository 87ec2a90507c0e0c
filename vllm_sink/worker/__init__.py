"""The worker: model conversion, attention backends and RoPE."""

"""The policy's Prometheus metrics."""

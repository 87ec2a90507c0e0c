"""Runs vLLM's real GPU engine on a CUDA device that computes nothing. docs/null-device.md is the guide."""

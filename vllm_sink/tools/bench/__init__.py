"""Measure the policy beside stock vLLM."""

"""Benchmarks of the API server and the scheduler. They are not part of the installed package."""

"""Flags, configuration and refusals."""

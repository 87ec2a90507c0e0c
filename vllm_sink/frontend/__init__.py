"""Requests in, responses out: pins, validation and usage."""

"""Recall: search a chat's evicted messages for its newest one, and quote the best parts before it."""

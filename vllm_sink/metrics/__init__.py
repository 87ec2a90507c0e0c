"""Counters in the engine, exporters in the server."""

"""The engine core: blocks, the horizon and block hashes."""

"""CPU mode: the official CUDA wheel of vLLM on a CPU, for trying the product and for tests."""

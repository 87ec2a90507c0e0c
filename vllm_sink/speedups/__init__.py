"""Optional patches that spare vLLM repeated work on long streams. Answers are the same without them."""

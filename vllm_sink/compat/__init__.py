"""The boundary with vLLM: what is patched, and the record of the code that the plugin relies on."""

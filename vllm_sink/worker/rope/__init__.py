"""RoPE that is exact at any position, for vLLM's own models and for those of the Transformers backend."""

from vllm_sink.worker.rope.exact import check_modules, make_rope_exact
from vllm_sink.worker.rope.transformers import building_with_fixed_rope

__all__ = ["building_with_fixed_rope", "check_modules", "make_rope_exact"]

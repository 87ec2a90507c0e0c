"""The forms of speculation that are tested with the policy. Every other one is refused."""

from collections.abc import Iterator

from vllm.config import SpeculativeConfig

from vllm_sink.policy import MAX_GRID_HEIGHT, SinkPolicy

# With the classes that run each, because a draft's checkpoint can choose another under the same method.
TESTED_METHODS = {
    "ngram": ("NgramGPUSpeculator",),
    "ngram_gpu": ("NgramGPUSpeculator",),
    "suffix": ("SuffixSpeculator",),
    "draft_model": ("StandaloneARSpeculator",),
    "eagle": ("EagleSpeculator",),
    "eagle3": ("EagleSpeculator",),
    "mtp": ("MTPSpeculator", "MultiModuleMTPSpeculator", "Gemma4Speculator"),
}
LOSSY_REJECTION_METHODS = ("synthetic", "fly")
# These launch one CUDA block for every 256 tokens of the stream limit, along the grid's height.
SCANNING_METHODS = ("ngram", "ngram_gpu", "suffix")
MAX_SCANNED_TOKENS = MAX_GRID_HEIGHT * 256


def find_speculation_conflicts(config: SpeculativeConfig, policy: SinkPolicy) -> Iterator[tuple[str, str]]:
    """Each as its cause and the way out."""
    method = config.custom_method or config.method
    speculator = str(config.speculator_config.speculator_class).rpartition(".")[2]
    if config.speculator_config.parallel_drafting:
        yield f"{method} speculation, whose drafts are not causal", _use_another(method)
    if method not in TESTED_METHODS:
        yield f"{method} speculation, which is not tested with it", _use_another(method)
    elif speculator not in TESTED_METHODS[method]:
        yield f"{method} speculation by {speculator}, which is not tested with it", _use_another(method)
    if config.rejection_sample_method in LOSSY_REJECTION_METHODS:
        yield (
            f"{config.rejection_sample_method} rejection sampling, which changes the model's answers",
            "Drop rejection_sample_method",
        )
    if config.enable_adaptive_verification:
        yield "adaptive verification, which is not tested with it", "Drop enable_adaptive_verification"
    if method in SCANNING_METHODS and policy.stream_limit > MAX_SCANNED_TOKENS:
        yield (
            f"{method} speculation at this stream limit, which its kernels cannot scan",
            f"Lower --kv-stream-limit to {MAX_SCANNED_TOKENS}",
        )


def _use_another(method: str) -> str:
    others = ", ".join(name for name in TESTED_METHODS if name != method)
    return f"Drop --speculative-config, or use one of {others}"

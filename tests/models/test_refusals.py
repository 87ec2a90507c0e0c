"""Models that cannot be served exactly stop start-up, with the cause."""

import pytest
from families import GQA, SERVED, SHAPE, make_config, save_model
from support.engine import Engine, EngineError

BY_CONFIG = {
    "gpt2": ("GPT2LMHeadModel", SHAPE, "learned or absolute positions"),
    "opt": ("OPTForCausalLM", SHAPE, "learned or absolute positions"),
    "gpt_bigcode": ("GPTBigCodeForCausalLM", SHAPE, "learned or absolute positions"),
    "deepseek_v32": ("DeepseekV32ForCausalLM", SHAPE, "sparse attention"),
    "longcat_flash": ("LongcatFlashForCausalLM", {}, "attends twice"),
    "mamba2": ("Mamba2ForCausalLM", {}, "no attention layers"),
    "bert": ("BertModel", SHAPE, "pools its input"),
    "whisper": ("WhisperForConditionalGeneration", {}, "encoder-decoder"),
}
QUICK = {"gpt2", "deepseek_v32"}


def assert_refused(model, cause, **options):
    with pytest.raises(
        EngineError, match=f"PolicyError: --kv-policy sink .*{cause}.*[Dd]rop --kv-policy sink"
    ):
        Engine(model, {"sink_tokens": 4, "window": 28}, **options).close()


@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in BY_CONFIG]
)
def test_refused_before_any_weights_are_read(model_type, tmp_path):
    architecture, settings, cause = BY_CONFIG[model_type]
    make_config(model_type, {**settings, "architectures": [architecture]}).save_pretrained(tmp_path)
    assert_refused(tmp_path, cause, skip_tokenizer_init=True)


def scale_queries_by_position():
    """The scale is 1 until far beyond this cache."""
    from vllm.model_executor.models.mistral import MistralAttention

    def forward(self, positions, hidden_states):
        query, key, value = self.qkv_proj(hidden_states)[0].split(
            [self.q_size, self.kv_size, self.kv_size], -1
        )
        query, key = self.rotary_emb(positions, query, key)
        query = query * (1 + 0.07 * (positions[:, None] >= 2**19)).to(query.dtype)
        return self.o_proj(self.attn(query, key, value))[0]

    MistralAttention.forward = forward


def test_an_unknown_query_scale_that_grows_with_position_is_refused(tmp_path):
    model = save_model(tmp_path, *SERVED["mistral"])
    assert_refused(model, "some way other than rotation", dtype="bfloat16", setup=scale_queries_by_position)


@pytest.mark.slow
def test_a_weighted_norm_after_rope_is_refused(tmp_path):
    """Hunyuan's scores depend on where a pair of tokens stands, not only on their distance."""

    def leave_it_to_the_trial_run():
        from vllm_sink.startup import model_support

        model_support._NORMED_AFTER_ROPE = ()

    model = save_model(tmp_path, "hunyuan_v1_dense", GQA)
    assert_refused(model, "some way other than rotation", setup=leave_it_to_the_trial_run)


def add_sinusoids_to_embeddings():
    from vllm.model_executor.models.mistral import MistralDecoderLayer

    forward = MistralDecoderLayer.forward
    MistralDecoderLayer.forward = lambda self, positions, hidden_states, *args, **kwargs: forward(
        self, positions, hidden_states + positions.sin()[:, None], *args, **kwargs
    )


def read_the_table():
    from vllm.model_executor.models.mistral import MistralAttention

    MistralAttention.forward = lambda self, positions, hidden_states: self.rotary_emb.cos_sin_cache[positions]


def subclass_the_rope():
    from vllm.model_executor.layers import rotary_embedding

    rotary_embedding.RotaryEmbedding = type("NovelRotaryEmbedding", (rotary_embedding.RotaryEmbedding,), {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change_model_code", "cause"),
    [
        (add_sinusoids_to_embeddings, "adds absolute positions"),
        (read_the_table, "reads vLLM's RoPE table"),
        (subclass_the_rope, "NovelRotaryEmbedding is a kind of RoPE that is not supported"),
    ],
)
def test_model_code_that_uses_positions_its_own_way_is_refused(change_model_code, cause, tmp_path):
    assert_refused(save_model(tmp_path, *SERVED["mistral"]), cause, setup=change_model_code)

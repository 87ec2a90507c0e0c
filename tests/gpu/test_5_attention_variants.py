"""Servers with latent attention, a query scale and ALiBi."""

import pytest
from serving import LONG_WINDOW, check_server, wide_model
from support.devices import gpu_generation
from support.tiny import tiny_model

pytestmark = pytest.mark.gpu

LATENT_BACKENDS = {9: "FLASH_ATTN_MLA", 10: "CUTLASS_MLA"}


def deepseek(heads):
    """With the head and latent sizes of the real ones, which are the config's defaults."""
    if gpu_generation() < 8:
        pytest.skip("this GPU has no FlashAttention")
    shape = {"hidden_size": 256, "num_attention_heads": heads, "num_key_value_heads": heads}
    settings = {"q_lora_rank": 64, "first_k_dense_replace": 2, "max_position_embeddings": 900}
    return tiny_model("deepseek_v3", initializer_range=0.07, **shape, **settings)


@pytest.mark.parametrize("heads", [16, 40])
def test_latent_attention_on_the_backend_of_this_gpu(heads):
    backend = LATENT_BACKENDS.get(int(gpu_generation()), "TRITON_MLA")
    check_server(deepseek(heads), log_says=backend, window=LONG_WINDOW)


def test_latent_attention_on_triton():
    check_server(deepseek(16), "--attention-backend", "TRITON_MLA", log_says="TRITON_MLA")


def test_a_query_scale_follows_each_request_s_pin_in_graphs():
    scaling = {"beta": 0.5, "original_max_position_embeddings": 64}
    check_server(wide_model("mistral", sliding_window=None, llama_4_scaling=scaling), log_says="_ATTN")


def test_alibi():
    shape = {"hidden_size": 256, "max_position_embeddings": 900, "initializer_range": 0.07}
    model = tiny_model("falcon", alibi=True, multi_query=False, **shape)
    check_server(model, "--dtype", "float32", log_says="TRITON_ATTN")

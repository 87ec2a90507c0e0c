"""`benchmarks/llama_cpp.py`: its counting, its baseline and its model file. No test judges a time."""

import gguf
import pytest
import torch
from support.server import serve
from support.tiny import random_tokens, tiny_model
from transformers import AutoModelForCausalLM

from benchmarks import llama_cpp
from benchmarks.gguf_file import write_gguf
from benchmarks.streaming_speed import Speeds, joint_speed, token_times
from vllm_sink.kernels.rotation import Rotation, turns_per_token
from vllm_sink.tools import cli
from vllm_sink.tools.errors import UserError
from vllm_sink.tools.server import Server


def test_streams_are_timed_only_while_all_of_them_run():
    assert joint_speed([[0, 1, 2, 3, 4], [2, 3, 4, 5, 6]]) == 2
    with pytest.raises(UserError, match="--tokens"):
        joint_speed([[0, 1], [2, 3]])


def test_each_row_is_against_the_best_set_up():
    rows = llama_cpp.compare(Speeds(30, 4, 10), {"one": Speeds(10, 1, 8), "other": Speeds(5, 2, 4)})
    assert [(row.against, row.ratio, row.met) for row in rows] == [
        ("llama.cpp, one", 3, True),
        ("llama.cpp, other", 2, True),
        ("llama.cpp, one", 1.25, False),
    ]


def test_a_missing_llama_server_is_named(capsys):
    assert cli.run(llama_cpp.parse(["--llama-server", "no-such-program"])) == 1
    assert "no-such-program" in capsys.readouterr().err


def test_converted_weights_give_the_same_scores_under_interleaved_rope(tmp_path):
    write_gguf(model := tiny_model(), "float32", tmp_path / "model.gguf")
    written = {
        tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors
    }
    attention = AutoModelForCausalLM.from_pretrained(model).model.layers[1].self_attn
    hidden, turns = torch.randn(5, 64), turns_per_token(torch.rand(8))

    def scores(weights, interleaved):
        rotation = Rotation(turns, interleaved)
        query, key = (rotation.apply((hidden @ w.T).view(5, -1, 16), torch.arange(5)) for w in weights)
        return torch.einsum("qhc,kgc->hgqk", query, key)

    torch.testing.assert_close(
        scores([written["blk.1.attn_q.weight"], written["blk.1.attn_k.weight"]], interleaved=True),
        scores([attention.q_proj.weight, attention.k_proj.weight], interleaved=False),
    )


@pytest.mark.slow
def test_every_token_is_timed_though_events_hold_several():
    with serve(tiny_model(), "--kv-policy", "sink", "--kv-window", 32, "--stream-interval", 4) as server:
        times = token_times(Server(server.url, server.http, None), random_tokens(40), 21)
    assert len(times) == 21 > len(set(times)) > 1

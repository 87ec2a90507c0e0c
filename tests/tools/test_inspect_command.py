import numpy as np
import pytest
import torch
from commands import STORY, run_command, write_story
from support.oracle import load_model
from support.tiny import byte_tokenizer, random_tokens, tiny_model

from vllm_sink.tools.inspect.attention import Totals

SINKS, WINDOW = 3, 40
TOKENS = byte_tokenizer().encode(STORY)
MODELS = {
    "llama": {},
    "gemma2": {"head_dim": 16, "sliding_window": 24},
}


@pytest.mark.parametrize("model_type", MODELS)
def test_chunks_give_the_figures_of_one_plain_pass(model_type, tmp_path):
    model = tiny_model(model_type, **MODELS[model_type])
    flags = ["--text", write_story(tmp_path), "--sinks", SINKS, "--window", WINDOW, "--top", 3, "--json"]
    # About 29 queries a chunk.
    result = run_command(
        "inspect", model, *flags, constants={"inspect.attention.MAX_CHUNK_WEIGHTS": 2**16}
    ).json()

    reference, values = load_model(model), []
    projection = reference.model.layers[1].self_attn.v_proj
    with projection.register_forward_hook(lambda *call: values.append(call[2])), torch.no_grad():
        weights = torch.cat(reference(torch.tensor([TOKENS]), output_attentions=True).attentions).numpy()
    queries = range(SINKS + WINDOW, len(TOKENS))
    sink_mass = weights[:, :, queries, :SINKS].sum(-1).mean(-1)
    far_mass = np.mean([weights[:, :, t, SINKS : t - WINDOW + 1].sum(-1).mean(-1) for t in queries], axis=0)
    norms = values[0].view(len(TOKENS), 2, 16).norm(dim=-1).mean(-1)

    assert np.array(result["sink_mass"]) == pytest.approx(sink_mass, abs=1e-5)
    assert [layer["far_mass"] for layer in result["layers"]] == pytest.approx(far_mass, abs=1e-5)
    assert result["mass_by_position"][100] == pytest.approx(weights[:, :, 100:, 100].mean(), rel=1e-3)
    assert result["layers"][1]["value_norms_of_sinks"] == pytest.approx(norms[:SINKS].tolist(), rel=1e-4)
    assert result["layers"][1]["value_norm_of_others"] == pytest.approx(norms[SINKS:].mean().item(), rel=1e-4)
    ranked = [sink_mass[head["layer"], head["head"]] for head in result["sink_heads"]]
    assert ranked == sorted(sink_mass.ravel(), reverse=True)[:3]
    # A local layer cannot look far, and cannot be a full layer.
    assert sorted(result["far_layers"]) == np.flatnonzero(far_mass).tolist()


def test_a_copying_head_outranks_one_that_rests_on_a_far_token():
    passage = random_tokens(50)
    tokens = torch.tensor(random_tokens(10, seed=1) + passage + random_tokens(100, seed=2) + passage)
    copying, resting = torch.eye(len(tokens)), torch.eye(len(tokens))
    copying[160:] = torch.eye(len(tokens))[11:61]
    resting[20:] = torch.eye(len(tokens))[20]
    totals = Totals((2, 1), tokens, SINKS, WINDOW)
    totals.add([copying[None, None], resting[None, None]], 0, len(tokens))
    assert totals.far[1].sum() > totals.far[0].sum()
    assert totals.far_copying().flatten().tolist() == pytest.approx([1, 0], abs=0.05)


def test_tables_and_picture(tmp_path):
    outcome = run_command(
        "inspect", tiny_model(), "--text", write_story(tmp_path), "--plot", tmp_path / "a.png"
    )
    assert outcome.status == 0, outcome.stderr
    assert outcome.stdout.splitlines()[-1].endswith("--kv-full-layers 0 1")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")

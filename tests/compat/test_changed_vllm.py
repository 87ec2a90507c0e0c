"""Real servers on a vLLM in which wrapped functions were renamed or changed."""

import os
import subprocess
import sys

import pytest
from edited_vllm import EditedVllm
from support.tiny import random_tokens, tiny_model

from vllm_sink.tools.server import ServerExited, serve

# A fresh interpreter, unlike the other tests' servers: the fork server has imported the installed vLLM.
FLAGS = ("--dtype=float32", f"--kv-cache-memory-bytes={2**26}", "--served-model-name=model")
POLICY = ("--kv-policy=sink", "--kv-window=60", "--kv-sink-tokens=4")
FORK = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}


def complete(server, prompt):
    body = {"model": "model", "prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    return server.client.post("/v1/completions", json=body).raise_for_status().json()


@pytest.fixture(scope="module")
def with_needed_code_edited(tmp_path_factory):
    edited = EditedVllm(tmp_path_factory.mktemp("needed"))
    edited.replace("config/vllm.py", "_limit_max_model_len_to_draft", "_fit_length_to_draft")
    edited.add_statement("v1/engine/input_processor.py", "process_inputs")
    return edited.env | FORK


def test_without_the_policy_it_still_serves(with_needed_code_edited):
    with serve(tiny_model(), *FLAGS, env=with_needed_code_edited) as server:
        assert complete(server, random_tokens(20))["usage"]["completion_tokens"] == 8
        assert "vllm-sink" not in server.log()


def test_the_policy_is_refused_by_the_names_of_the_functions(with_needed_code_edited):
    with (
        pytest.raises(ServerExited) as refusal,
        serve(tiny_model(), *FLAGS, *POLICY, env=with_needed_code_edited),
    ):
        pass
    assert "VllmConfig._limit_max_model_len_to_draft (gone)" in str(refusal.value)
    assert "InputProcessor.process_inputs (changed)" in str(refusal.value)


@pytest.mark.slow
def test_only_the_speed_ups_that_are_affected_are_dropped(tmp_path):
    edited = EditedVllm(tmp_path)
    edited.replace("v1/engine/core_client.py", "_with_packed_prompt", "_packing_prompt")
    edited.add_statement("renderers/params.py", "get_encode_kwargs")
    prompt, answers = "The ferry left at dawn. " * 40, []
    for env in (FORK, edited.env | FORK):
        with serve(tiny_model(), *FLAGS, *POLICY, env=env) as server:
            answer, log = complete(server, prompt), server.log()
            answers.append((answer["choices"][0]["text"], answer["usage"]))
    assert answers[1] == answers[0]
    assert answer["usage"]["kv_evicted_tokens"] == len(prompt) + 8 - 64
    packing, reuse = sorted(
        line.partition("optional patch ")[2] for line in log.splitlines() if "optional patch" in line
    )
    assert packing.startswith("speedups.packed_ids,") and "_with_packed_prompt (gone)" in packing
    assert reuse.startswith("speedups.token_reuse,") and "get_encode_kwargs (changed)" in reuse


@pytest.mark.slow
@pytest.mark.parametrize("gate", ["create_engine_config", "create_model_config"])
def test_where_one_gate_is_renamed_the_other_refuses(tmp_path, gate):
    edited = EditedVllm(tmp_path)
    edited.replace("engine/arg_utils.py", gate, f"{gate}_2")
    program = f"""
from vllm.engine.arg_utils import EngineArgs
for settings in ({{}}, {{"kv_policy": {{"name": "sink"}}}}):
    args = EngineArgs({tiny_model()!r}, additional_config=settings)
    (getattr(args, "create_engine_config", None) or args.create_engine_config_2)()
    print("configured with", settings)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | edited.env, capture_output=True, text=True
    )
    assert [line for line in done.stdout.splitlines() if "configured" in line] == ["configured with {}"]
    assert f"EngineArgs.{gate} (gone)" in done.stderr.splitlines()[-1]

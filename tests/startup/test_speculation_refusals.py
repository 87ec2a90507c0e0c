"""Speculation that is not tested with the policy is refused by name."""

import pytest
from support.tiny import tiny_model
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.worker.gpu.spec_decode import speculator_config
from vllm.v1.worker.gpu.spec_decode.ngram.config import NgramSpeculatorConfig

from vllm_sink.policy import PolicyError, SinkPolicy
from vllm_sink.startup.speculation import TESTED_METHODS, find_speculation_conflicts


def configure(**speculation):
    return EngineArgs(
        tiny_model(),
        speculative_config={"method": "ngram", "num_speculative_tokens": 2, **speculation},
        additional_config={"kv_policy": {"name": "sink"}},
    ).create_engine_config()


def first_conflict(**fields):
    """The cause of the refusal, for fields that are set after vLLM's own checks."""
    config = configure()
    vars(config.speculative_config).update(fields)
    vars(config.speculative_config).pop("speculator_config", None)
    cause, _ = next(find_speculation_conflicts(config.speculative_config, SinkPolicy.of(config)))
    return cause


@pytest.mark.parametrize("method", sorted(speculator_config._CONFIG_BY_METHOD.keys() - TESTED_METHODS))
def test_each_other_method_of_vllm(method):
    """vLLM would ask for a checkpoint of that method."""
    assert first_conflict(method=method).startswith(f"{method} speculation")


def test_a_plugin_s_method_that_extends_a_tested_one(monkeypatch):
    monkeypatch.setitem(speculator_config._CUSTOM_CONFIGS, "guesswork", NgramSpeculatorConfig)
    with pytest.raises(PolicyError, match="guesswork speculation, which is not tested"):
        configure(method="guesswork")


def test_another_speculator_under_a_tested_method(monkeypatch):
    monkeypatch.setattr(NgramSpeculatorConfig, "speculator_class", "elsewhere.NewSpeculator")
    with pytest.raises(PolicyError, match="ngram speculation by NewSpeculator"):
        configure()


@pytest.mark.parametrize("options", [{"synthetic_acceptance_length": 2}, {}], ids=["synthetic", "fly"])
def test_lossy_rejection_sampling(options):
    name = "synthetic" if options else "fly"
    with pytest.raises(PolicyError, match=f"{name} rejection sampling"):
        configure(rejection_sample_method=name, **options)


def test_adaptive_verification():
    """vLLM itself refuses it without CUDA graphs."""
    assert first_conflict(enable_adaptive_verification=True).startswith("adaptive verification")

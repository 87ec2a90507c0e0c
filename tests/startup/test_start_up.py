"""What users type, and what stops start-up."""

import argparse
import re
import subprocess
import sys

import pytest
import vllm
from support.engine import Engine, EngineError
from support.server import ServerExited, serve
from support.tiny import random_tokens, tiny_model
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_sink.policy import PolicyError, SinkPolicy, flag_for
from vllm_sink.startup.flags import FLAGS


def configure(*flags, model=None):
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(exit_on_error=False))
    args = parser.parse_args(["--model", model or tiny_model(), *flags])
    return AsyncEngineArgs.from_cli_args(args).create_engine_config()


def test_the_policy_alone_keeps_what_the_model_sees():
    config = configure("--kv-policy", "sink", "--max-model-len", "300")
    assert SinkPolicy.of(config) == SinkPolicy(
        sink_tokens=16, window=284, trained_length=512, stream_limit=2**20, max_sink_tokens=256
    )
    assert config.model_config.max_model_len == 2**20
    assert config.scheduler_config.enable_chunked_prefill
    assert config.scheduler_config.async_scheduling
    assert config.cache_config.enable_prefix_caching


def test_flags_override_their_keys_in_additional_config():
    given = '{"other": 1, "kv_policy": {"name": "sink", "window": 50, "sink_tokens": 3}}'
    config = configure("--kv-window", "60", "--additional-config", given, "--kv-full-layers", "1")
    policy = SinkPolicy.of(config)
    assert (policy.sink_tokens, policy.window, policy.full_layers, policy.stream_limit) == (3, 60, (1,), 512)
    assert config.additional_config["other"] == 1


def test_parsed_flags_need_no_plugin_to_be_read():
    """Further API servers and data-parallel supervisors get the arguments before they load plugins."""
    parser = FlexibleArgumentParser()
    AsyncEngineArgs.add_cli_args(parser.add_subparsers().add_parser("run"))
    args = parser.parse_args(["run", "--kv-policy", "sink", "--kv-window", "60"])
    assert args.additional_config == {"kv_policy": {"name": "sink", "window": 60}}


def test_one_dict_configures_two_engines():
    additional = {"kv_policy": {"name": "sink"}}
    for length in (100, 200):
        config = EngineArgs(
            tiny_model(), max_model_len=length, additional_config=additional
        ).create_engine_config()
        assert SinkPolicy.of(config).cache == length
    assert additional == {"kv_policy": {"name": "sink"}}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--kv-sink-tokens=-1", "--kv-sink-tokens must be an integer of at least 0, not -1"),
        ("--kv-window 0", "--kv-window must be an integer of at least 1"),
        ("--kv-window 500", "516 tokens, more than the 512"),
        ("--kv-sink-tokens 512", "more than the 512"),
        ("--kv-stream-limit 100", "between the cache size"),
        ("--kv-stream-limit 67107841", "67107840, the longest prompt that vLLM's GPU kernels"),
        ("--monokernel", "Drop --monokernel"),
        ('--additional-config {"decode_backend":"latency_specialized"}', "decode_backend from --additional"),
        ("--kv-max-sink-tokens 4", "is below --kv-sink-tokens"),
        ("--kv-full-layers 0,2", "layers are 0 to 1"),
        ("--kv-full-layers 0 --kv-stream-limit 600", "cannot pass the trained context"),
        ("--kv-full-layers 0 --kv-horizon-windows 2", "Drop one of the two"),
        ("--kv-policy full --kv-window 100", "--kv-window has no effect without the sink policy"),
        ('--additional-config {"kv_policy":{"windw":9}}', "Unknown kv_policy key 'windw'"),
        ('--additional-config {"kv_policy":{"window":9.5}}', "must be an integer"),
        ('--additional-config {"kv_policy":{"window":true}}', "must be an integer"),
        ('--additional-config {"kv_policy":{"pin":"all"}}', "--kv-pin must be one of"),
        ('--additional-config {"kv_policy":"sink"}', "must be a mapping"),
        ('--additional-config {"kv_window":9}', "Unknown additional_config key 'kv_window'"),
        ("--no-enable-chunked-prefill", "Drop --no-enable-chunked-prefill"),
        ("--tensor-parallel-size 4 --decode-context-parallel-size 2", "context parallelism"),
        ("--attention-backend FLASHINFER", "FLASHINFER attention backend"),
        ("--scheduler-cls vllm.v1.core.sched.scheduler.Scheduler", "Drop --scheduler-cls"),
        ("--worker-cls my.Worker", "Use --worker-extension-cls"),
        (
            '--kv-stream-limit 16777216 --speculative-config {"method":"ngram","num_speculative_tokens":2}',
            "Lower --kv-stream-limit",
        ),
    ],
)
def test_refusals_name_the_cause(flags, message):
    with pytest.raises(PolicyError, match=re.escape(message)):
        configure("--kv-policy", "sink", *flags.split())


def test_a_setting_without_the_policy_is_refused():
    with pytest.raises(PolicyError, match="Add --kv-policy sink"):
        configure("--kv-window", "100")


@pytest.mark.parametrize("flag", ["--kv-window=1.5", "--kv-full-layers=a", "--kv-policy=sinks"])
def test_malformed_flags_are_refused_by_name(flag):
    with pytest.raises(argparse.ArgumentError, match=flag.split("=")[0]):
        configure(flag)


def test_a_cache_larger_than_the_window_of_every_layer_is_refused():
    with pytest.raises(PolicyError, match="Set --kv-window to at most 48"):
        configure("--kv-policy", "sink", model=tiny_model("mistral", sliding_window=64))


def test_another_vllm_is_refused_only_with_the_policy_on(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.37.0")
    assert SinkPolicy.of(configure()) is None
    with pytest.raises(PolicyError, match=r"this is vLLM 0\.37\.0"):
        configure("--kv-policy", "sink")


def test_a_machine_without_a_gpu_is_told_of_cpu_mode(monkeypatch):
    monkeypatch.delenv("VLLM_SINK_CPU")
    with pytest.raises(PolicyError, match="set VLLM_SINK_CPU=1"):
        configure("--kv-policy", "sink")


def test_the_rust_front_end_is_refused(monkeypatch):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    with pytest.raises(PolicyError, match="Rust front end"):
        configure("--kv-policy", "sink")


def test_batch_invariance_is_refused(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(PolicyError, match="Unset VLLM_BATCH_INVARIANT"):
        configure("--kv-policy", "sink")


def worker_lacks_the_package():
    sys.modules["vllm_sink.cpu.worker"] = None


def worker_has_another_version():
    from vllm_sink.startup import configure

    configure.plugin_version = lambda: "9.9"


def layers_run_on_another_backend():
    from vllm_sink.cpu import attention

    attention.TorchPagedBackend.get_impl_cls = lambda: type("OtherImpl", (attention.TorchPagedImpl,), {})


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        ({}, {"num_gpu_blocks_override": 20}, "MiB more than there is. Lower --kv-window"),
        ({"full_layers": [0, 1]}, {}, "No layer is left"),
        (
            {"full_layers": [0]},
            {"disable_hybrid_kv_cache_manager": True},
            "--disable-hybrid-kv-cache-manager",
        ),
        ({}, {"setup": worker_lacks_the_package}, "vllm_sink.cpu.worker"),
        ({}, {"setup": worker_has_another_version}, "Install the same version on every node"),
        ({}, {"setup": layers_run_on_another_backend}, "OtherImpl, which would ignore the pinned tokens"),
    ],
)
def test_refusals_of_a_loaded_model(policy, options, message):
    with pytest.raises(EngineError, match=re.escape(message)):
        Engine(tiny_model(), policy, **options)


def test_a_server_that_cannot_start_says_why():
    with pytest.raises(ServerExited, match="Add --kv-policy sink"), serve(tiny_model(), "--kv-window", 9):
        pass


def test_a_yaml_config_and_the_start_up_line(tmp_path):
    config = tmp_path / "serve.yaml"
    config.write_text("kv-policy: sink\nkv-window: 48\nkv-sink-tokens: 4\nmax-num-batched-tokens: 32\n")
    with serve(tiny_model(), "--config", config, "--num-gpu-blocks-override", 51) as server:
        server.complete(random_tokens(200))
        assert server.metric("vllm_sink_evicted_blocks_total") > 0
        (line,) = [line for line in server.log.splitlines() if "KV policy sink" in line]
        assert "Maximum concurrency" not in server.log
    # 1 pinned and 4 window blocks of 16 tokens, 2 layers, 2 heads, 2 * 16 channels, 4 bytes.
    for part in (
        "4 sink tokens",
        "window 48",
        "limit 1,048,576",
        "40,960 KV bytes a stream",
        "10 streams fit",
    ):
        assert part in line


def log_shapes(env):
    """The source line of every log message from start-up to the first answer."""
    with serve(tiny_model(), env=env) as server:
        server.complete(random_tokens(20))
        assert "vllm_sink_" not in server.http.get("/metrics").text
        assert not server.post("/v1/completions", prompt=random_tokens(600)).is_success
        assert "kv_policy" not in server.log
        return set(re.findall(r"\[(\w+\.py:\d+)\]", server.log))


def test_with_the_policy_off_vllm_logs_as_if_the_plugin_were_absent():
    without_plugin = log_shapes({"VLLM_PLUGINS": "vllm_sink_cpu"})
    assert log_shapes({}) <= without_plugin


@pytest.mark.parametrize("command", ["serve", pytest.param("bench latency", marks=pytest.mark.slow)])
def test_the_real_command_lists_the_flags(command):
    arguments = [sys.executable, "-m", "vllm.entrypoints.cli.main", *command.split(), "--help=all"]
    listing = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout
    for key in FLAGS:
        assert flag_for(key) in listing

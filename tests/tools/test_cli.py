import subprocess
import sys

import pytest

from vllm_sink.tools.cli import COMMANDS, main, parse
from vllm_sink.tools.server import failure_in


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "vllm_sink.tools", "--help"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "vllm", "transformers", "matplotlib", "numpy"}
    assert all(name in finished.stdout for name in COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse([name, "--help"])
    assert f"usage: vllm-sink {name}" in capsys.readouterr().out


def test_flags_after_two_dashes_go_to_vllm():
    assert parse(["eval", "m", "--sinks", "4", "--", "--seed", "3"]).vllm_flags == ["--seed", "3"]


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("", "required: COMMAND"),
        ("eval m --cache 0", "at least 1"),
        ("eval m --cache -3", "whole number"),
        ("eval m --plot no/such/folder.png", "no folder no/such"),
        ("eval m --plot picture.txt", "must end in .png"),
        ("eval m --max-loss 0.05", "such as 5%"),
        ("plan m --gpu-memory 80", "such as 80GiB"),
        ("inspect m --text t -- --seed 3", "no flags for vLLM"),
    ],
)
def test_a_bad_argument_gets_one_line(argv, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(argv.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("eval m", "needs --text FILE or --recall"),
        ("eval m --recall --text t", "--text has no effect with --recall"),
        ("eval m --text t --kv-full-layers 1", "--kv-full-layers needs --recall"),
        ("eval m --text t --cache 16 --sinks 16", "leaves no window"),
        ("eval m --text t --max-tokens 100", "at least 2048"),
        ("eval m --recall --sinks 1 2", "takes one count"),
        ("eval m --text no-such-file", "no-such-file"),
        ("eval m --recall --windows 64", "--windows has no effect with --recall"),
        ("eval m --text t --no-full-attention --max-loss 1%", "no effect with --no-full-attention"),
        ("replay no-such-file", "no-such-file"),
        ("replay .", "must be a regular file"),
        ("inspect m --text .", "Is a directory"),
    ],
)
def test_a_mistake_gets_one_line_before_any_model_loads(argv, cause, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(argv.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (
            "(EngineCore pid=7) ERROR [core.py:1] ValueError: No room.\n"
            "(APIServer pid=5) RuntimeError: Engine core initialization failed. See root cause above.\n",
            "No room.",
        ),
        (
            "pydantic_core._pydantic_core.ValidationError: 1 validation error for ModelConfig\n"
            "  Value error, Too long. [type=value_error, input_value=ArgsKwargs((), {})]\n"
            "    For further information visit the manual\n",
            "Too long.",
        ),
        ("usage: vllm serve\nvllm: error: unrecognized arguments: --x\n", "unrecognized arguments: --x"),
        ("", "it left no message"),
    ],
)
def test_the_cause_is_found_in_a_log(log, cause):
    assert failure_in(log) == cause

"""Scoring prompts on real vLLM engines, one after another.

The window is a setting of the engine, so each policy needs its own. vLLM is imported once, here, and each
engine lives in a forked child, which starts in seconds and gives all GPU memory back when it ends.
"""

import argparse
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from vllm_sink.policy import PIN_ARG, SETTINGS_KEY
from vllm_sink.tools.errors import UserError
from vllm_sink.tools.importing import lasting_imports
from vllm_sink.tools.loading import load_tokenizer, loading, quiet_libraries
from vllm_sink.tools.output import progress_bars, status_console
from vllm_sink.tools.processes import has_gpu, lead_group, stop_group, vllm_environment
from vllm_sink.tools.server import failure_in

# Scoring is all prefill, where compiling and CUDA graphs would cost more at start-up than they save.
SCORING_FLAGS = ("--enforce-eager", "--max-num-seqs=1", "--no-enable-prefix-caching", "--disable-log-stats")


@dataclass(frozen=True)
class Prompt:
    parts: tuple[Sequence[int] | np.ndarray, ...]
    num_scored: int
    """How many of the last tokens are scored."""
    pin: int | None = None

    def __len__(self) -> int:
        return sum(map(len, self.parts))


@dataclass(frozen=True)
class Scores:
    logprobs: np.ndarray
    is_likeliest: np.ndarray


def engine_arguments(model: str, flags: Sequence[str], policy_flags: Sequence[str] = ()) -> Any:
    """vLLM's `EngineArgs`, from the flags that `vllm serve` would take: the user's, then the command's."""
    _import_vllm()
    from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs

    with loading(model):
        # Only the asynchronous variant loads the plugins that add flags.
        parsed = _parse(AsyncEngineArgs.add_cli_args, [f"--model={model}", *flags, *policy_flags])
        arguments = EngineArgs.from_cli_args(parsed)
    if not policy_flags and SETTINGS_KEY in arguments.additional_config:
        raise UserError("This command sets the policy's flags itself. Drop those after the --.")
    return arguments


def server_arguments(model: str, flags: Sequence[str]) -> argparse.Namespace:
    """As `vllm serve` parses them: the engine's flags and the API server's."""
    _import_vllm()
    with lasting_imports():
        from vllm.entrypoints.common.cli_args import make_arg_parser

    with loading(model):
        return _parse(make_arg_parser, [f"--model={model}", *flags])


def _import_vllm() -> None:
    quiet_libraries()
    os.environ.update(vllm_environment(), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    with lasting_imports():
        import vllm.engine.arg_utils  # noqa: F401


def _parse(add_flags: Callable[[Any], Any], flags: Sequence[str]) -> argparse.Namespace:
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise UserError(f"vLLM refused its flags: {message}")

    parser = add_flags(FlexibleArgumentParser())
    parser.error = refuse
    return parser.parse_args(flags)


class Scorer:
    def __init__(self, model: str, flags: Sequence[str]) -> None:
        self.model = model
        self.flags = [*SCORING_FLAGS, *flags]
        arguments = engine_arguments(model, self.flags)
        with loading(model):
            self.config = config = arguments.create_model_config()
        self.tokenizer = load_tokenizer(config.tokenizer, config.tokenizer_revision, config.trust_remote_code)
        self.streams: dict[str, int] = {}
        """By label, how many streams the pool of each engine so far holds at steady state."""
        if not has_gpu():
            _import_cpu_engine()

    def score(self, label: str, flags: Sequence[str], prompts: Sequence[Prompt]) -> Iterator[Scores]:
        """Start an engine with these flags as well, and yield each prompt's scores under a progress bar."""
        configure = partial(engine_arguments, self.model, self.flags, flags)
        with _engine_process(configure, prompts) as (connection, streams), progress_bars() as bars:
            self.streams[label] = streams
            bar = bars.add_task(f"{label:<24}", total=sum(map(len, prompts)))
            for _ in prompts:
                while isinstance(message := connection.recv(), int):
                    bars.advance(bar, message)
                if not np.isfinite(message.logprobs).all():
                    raise UserError(f"The model overflowed under {label}. Try --dtype bfloat16 or float32.")
                yield message


def _import_cpu_engine() -> None:
    """Once, instead of in each child. A GPU's worker might initialise CUDA, which rules forking out."""
    with lasting_imports():
        import vllm_sink.cpu.worker  # noqa: F401

        # isort: split
        import vllm.entrypoints.cli.launch
        import vllm.model_executor.models.transformers.causal

        vllm.platforms.current_platform.register_triton_kernel_overrides()


@contextmanager
def _engine_process(
    configure: Callable[[], Any], prompts: Sequence[Prompt]
) -> Iterator[tuple[Connection, int]]:
    from vllm.utils.system_utils import get_mp_context

    # Fork, unless reading the model's config has initialised CUDA.
    context = get_mp_context()
    receiver, sender = context.Pipe(duplex=False)
    with receiver, tempfile.NamedTemporaryFile(prefix="vllm-sink-", suffix=".log") as log:
        process = context.Process(target=_run_engine, args=(configure, prompts, sender, log.name))
        with sender:
            process.start()
        assert process.pid is not None
        try:
            with status_console.status("Starting the engine"):
                streams = receiver.recv()
            yield receiver, streams
        except EOFError:
            process.join(5)
            cause = failure_in(Path(log.name).read_text(errors="replace"))
            raise UserError(f"The vLLM engine stopped: {cause}") from None
        finally:
            stop_group(process.pid, process.join)


def _run_engine(
    configure: Callable[[], Any], prompts: Sequence[Prompt], sender: Connection, log: str
) -> None:
    """Sends the streams that fit, then a count of tokens after each step, and each prompt's scores."""
    lead_group()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    arguments = configure()
    from vllm import LLMEngine

    from vllm_sink.scheduler.capacity import count_streams

    logging.disable(logging.NOTSET)
    engine = LLMEngine.from_engine_args(arguments)
    core = engine.engine_core.engine_core
    sender.send(count_streams(core.vllm_config, core.scheduler.kv_cache_config))
    step_tokens = engine.vllm_config.scheduler_config.max_num_batched_tokens
    for index, prompt in enumerate(prompts):
        token_ids = np.concatenate(prompt.parts).astype(int).tolist()
        engine.add_request(str(index), {"type": "token", "prompt_token_ids": token_ids}, _sampling(prompt))
        remaining = len(prompt)
        while not (outputs := engine.step()):
            sender.send(min(step_tokens, remaining))
            remaining -= min(step_tokens, remaining)
        sender.send(remaining)
        scored = outputs[0].prompt_logprobs
        sender.send(Scores(np.fromiter(scored.logprobs, np.float32), np.fromiter(scored.ranks, int) == 1))


def _sampling(prompt: Prompt) -> Any:
    from vllm import SamplingParams

    return SamplingParams(
        max_tokens=1,
        temperature=0,
        detokenize=False,
        prompt_logprobs=0,
        prompt_logprob_start=len(prompt) - 1 - prompt.num_scored,
        flat_logprobs=True,
        extra_args=None if prompt.pin is None else {PIN_ARG: prompt.pin},
    )

"""The `vllm-sink` command.

A subcommand is a module with `add_arguments(parser)` and `run(args)`; its docstring is its help. It
imports nothing heavy at top level, so that `--help` answers at once.
"""

import argparse
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from vllm_sink.policy import PolicyError
from vllm_sink.tools.errors import UserError

COMMANDS = ("demo", "eval", "inspect", "replay", "plan", "bench")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See {self.prog} --help.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="vllm-sink", description="Try, tune and measure attention sinks on vLLM.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f"vllm_sink.tools.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Whatever follows `--` goes to vLLM, for the commands that call `arguments.add_vllm_flags`."""
    split = argv.index("--") if "--" in argv else len(argv)
    parser = build_parser()
    args = parser.parse_args(argv[:split])
    if vllm_flags := list(argv[split + 1 :]):
        if "vllm_flags" not in args:
            parser.error("this command takes no flags for vLLM")
        args.vllm_flags = vllm_flags
    return args


def main(argv: Sequence[str] | None = None) -> int:
    return run(parse(sys.argv[1:] if argv is None else argv))


def run(args: argparse.Namespace) -> int:
    """Runs a parsed command, and gives its exit status."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        # Unwind as for Ctrl-C, so that servers and temporary files are cleaned up.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        args.run(args)
    except (UserError, PolicyError, OSError) as error:
        print("vllm-sink:", *str(error).split(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0

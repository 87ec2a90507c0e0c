"""Show what each window would do to your logged chats, and the flags to serve with.

It needs the model's config and tokenizer, but no weights and no GPU. The server's own code decides each turn.
"""

import argparse
from dataclasses import asdict
from pathlib import Path

from vllm_sink.tools import arguments
from vllm_sink.tools.errors import UserError
from vllm_sink.tools.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "chats",
        type=Path,
        metavar="CHATS",
        help="OpenAI messages, a batch file or ShareGPT, as JSONL or JSON",
    )
    parser.add_argument(
        "--model", help="a Hugging Face model name or a local folder (default: that of the first chat)"
    )
    arguments.add_windows(parser, "caches that double from 1024 tokens to the model's context")
    parser.add_argument(
        "--max-failed",
        type=arguments.percentage,
        default="0.1%",
        metavar="PERCENT",
        help="turns that the chosen window may refuse or end early (default: %(default)s)",
    )
    parser.add_argument(
        "--min-unchanged",
        type=arguments.percentage,
        default="0%",
        metavar="PERCENT",
        help="turns in which the chosen window must forget nothing (default: %(default)s)",
    )
    parser.add_argument(
        "--last-turn-only",
        action="store_true",
        help="for a log of requests, where each line repeats the turns of earlier lines",
    )
    parser.add_argument("--max-chats", type=arguments.positive, metavar="N", help="replay only the first N")
    parser.add_argument(
        "--skip-malformed", action="store_true", help="count malformed chats and go on, instead of stopping"
    )
    arguments.add_encoding(parser)
    arguments.add_json(parser)
    arguments.add_vllm_flags(parser)


def run(args: argparse.Namespace) -> None:
    from vllm_sink.tools.replay import report, sweep

    if args.chats.exists() and not args.chats.is_file():
        raise UserError(f"{args.chats} must be a regular file, because it is read more than once.")
    result = sweep.replay(args)
    if args.json:
        print_json(asdict(result))
    else:
        report.print_replay(result)

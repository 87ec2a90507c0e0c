"""Count the streams that fit on a GPU, for a few windows and for full attention.

It reads the model's config alone and needs no GPU. The pool is sized by the engine's own code.
"""

import argparse
import re
from dataclasses import asdict
from typing import TYPE_CHECKING

from vllm_sink.policy import Settings
from vllm_sink.tools import arguments
from vllm_sink.tools.output import print_json, print_table, say

if TYPE_CHECKING:
    from vllm_sink.tools.plan.streams import Plan


def size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt])(i?)b", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"expected a size such as 80GiB or 24GB, not {text!r}")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument(
        "--gpu-memory", type=size, required=True, metavar="SIZE", help="of one GPU, as in 80GiB"
    )
    arguments.add_windows(parser, "a few, up to the model's context")
    parser.add_argument(
        "--pin",
        type=arguments.count,
        default=Settings.sink_tokens,
        metavar="N",
        help="tokens that each stream pins of its own, such as its task (default: %(default)s)",
    )
    parser.add_argument(
        "--shared-pin",
        type=arguments.count,
        default=0,
        metavar="N",
        help="tokens before those that all streams pin alike, such as a system prompt and tools",
    )
    parser.add_argument(
        "--stream-length",
        type=arguments.positive,
        metavar="N",
        help="tokens of your streams, to compare with full attention at (default: the model's context)",
    )
    parser.add_argument(
        "--weights", type=size, metavar="SIZE", help="of the whole model (default: counted from its config)"
    )
    parser.add_argument(
        "--reserve",
        type=size,
        metavar="SIZE",
        help="kept on each GPU for activations and CUDA graphs (default: 8%% of its memory)",
    )
    arguments.add_json(parser)
    arguments.add_vllm_flags(parser)


def run(args: argparse.Namespace) -> None:
    from vllm_sink.tools.plan.streams import make_plan

    plan = make_plan(args)
    if args.json:
        print_json(asdict(plan))
    else:
        _print(plan)


def _print(plan: "Plan") -> None:
    full, pin = plan.rows[0].streams, plan.shared_pin + plan.pin
    parks = plan.rows[0].parked_chats is not None
    print_table(
        f"Streams that fit at steady state: {plan.model}, pin {pin:,}",
        ["policy", "tokens in view", "KV a stream", "streams", "against full", "idle chats"]
        + ["parked"] * parks,
        (
            [
                "full attention" if row.window is None else f"window {row.window:,}",
                f"{row.tokens_in_view:,}",
                format_size(row.stream_bytes),
                f"{row.streams:,}" if row.streams else "does not start",
                f"{row.streams / full:.1f}x" if full and row.streams else "-",
                f"{row.idle_chats:,}",
                *[f"{row.parked_chats or 0:,}"] * parks,
            ]
            for row in plan.rows
        ),
    )
    if plan.weight_bytes is None:
        say(f"KV cache on each GPU: {format_size(plan.pool_bytes)}, as given.")
    else:
        say(
            f"KV cache on each GPU: about {format_size(plan.pool_bytes)}, beside "
            f"{format_size(plan.weight_bytes)} of weights. The server's start-up line has the exact count."
        )
    say(
        f"With a window, each worker pins {format_size(plan.rows[-1].host_bytes)} of host memory. "
        "It grows with --max-num-seqs and --kv-stream-limit."
    )
    for row in plan.rows[1:]:
        if pin > (row.default_ceiling or 0):
            say(
                f"With a window of {row.window:,}, a chat may pin only {row.default_ceiling:,} tokens by "
                f"default. Serve with --kv-max-sink-tokens {pin}."
            )
    say(
        f"Streams are counted at {plan.rows[0].tokens_in_view:,} tokens (--stream-length). Idle chats share "
        "the pool with them. Evicted text is forgotten."
    )


def format_size(num_bytes: int) -> str:
    power = min(max(abs(num_bytes).bit_length() - 1, 10) // 10, 4)
    return f"{num_bytes / 1024**power:,.1f} {'KMGT'[power - 1]}iB"

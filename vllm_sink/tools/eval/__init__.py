"""Compare cache policies on your model and text, through the real engine.

With --text: the perplexity that each window loses against full attention, the streams that fit, and the best
sink count. With --recall: which generated facts the model can repeat. With --recall --chat: the same in a
chat, with the server's search of evicted messages on and off.
"""

import argparse
from dataclasses import asdict
from pathlib import Path

from vllm_sink.policy import Settings
from vllm_sink.tools import arguments
from vllm_sink.tools.arguments import count, positive
from vllm_sink.tools.errors import UserError
from vllm_sink.tools.output import print_json

DEFAULT_CACHE = 1024
DEFAULT_MAX_LOSS = 0.05
SWEEP_ONLY = ("windows", "max_loss")
PERPLEXITY_ONLY = (
    "text",
    "encoding",
    "max_tokens",
    "span",
    "recompute_windows",
    "no_full_attention",
    *SWEEP_ONLY,
)
RECALL_ONLY = ("trials", "kv_full_layers", "chat")
TEXT_ONLY = ("kv_full_layers", "plot")
CHAT_ONLY = ("kv_recall_tokens",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument(
        "--cache",
        type=positive,
        metavar="N",
        help=f"sinks plus window, at which sink counts are compared (default: {DEFAULT_CACHE}, or with "
        "--windows the smallest)",
    )
    parser.add_argument(
        "--sinks",
        type=count,
        nargs="+",
        metavar="N",
        help="sink counts to compare with the plain window (default: 1 4 16 64); --recall takes one (16)",
    )
    arguments.add_text(parser, "the text to score", required=False)
    arguments.add_windows(parser, "that of --cache if given, or else caches from 256 to 4096 tokens")
    arguments.add_dtype(parser)
    arguments.add_json(parser)
    arguments.add_plot(parser, "perplexity.png or recall.png")
    arguments.add_vllm_flags(parser)

    group = parser.add_argument_group("perplexity")
    group.add_argument(
        "--max-loss",
        type=arguments.percentage,
        metavar="PERCENT",
        help="recommend a window only if its perplexity is at most this far above full attention's "
        f"(default: {DEFAULT_MAX_LOSS:.0%}%)",
    )
    group.add_argument(
        "--max-tokens", type=positive, metavar="N", help="score only the text's first N tokens"
    )
    group.add_argument(
        "--span",
        type=positive,
        metavar="N",
        help="tokens in a row of the table (default: 4096 where it suits)",
    )
    group.add_argument(
        "--recompute-windows",
        type=count,
        metavar="N",
        help="windows sampled for the recomputed reference; 0 leaves it out (default: 32)",
    )
    group.add_argument(
        "--no-full-attention", action="store_const", const=True, help="leave out the full-attention reference"
    )

    group = parser.add_argument_group("recall")
    group.add_argument("--recall", action="store_true", help="measure recall instead of perplexity")
    group.add_argument(
        "--trials", type=positive, metavar="N", help="facts at each distance (default: 5; with --chat, 20)"
    )
    group.add_argument(
        "--chat",
        action="store_const",
        const=True,
        help="tell the facts in a chat, and compare recall on and off",
    )
    group.add_argument(
        "--kv-recall-tokens",
        type=positive,
        metavar="N",
        help="with --chat (default: a quarter of the window)",
    )
    group.add_argument(
        "--kv-full-layers",
        type=lambda text: [count(layer) for layer in text.split(",")],
        nargs="+",
        metavar="LAYER",
        help="also measure with these layers keeping everything",
    )


def run(args: argparse.Namespace) -> None:
    _refuse_flags(args, PERPLEXITY_ONLY if args.recall else RECALL_ONLY, "--recall", args.recall)
    _refuse_flags(args, TEXT_ONLY if args.chat else CHAT_ONLY, "--chat", args.chat)
    if args.no_full_attention:
        _refuse_flags(args, SWEEP_ONLY, "--no-full-attention", True)
    args.is_cache_given = args.cache is not None
    args.cache = args.cache or (min(args.windows) + Settings.sink_tokens if args.windows else DEFAULT_CACHE)
    if args.recall and args.sinks and len(args.sinks) > 1:
        raise UserError("--recall takes one count after --sinks.")
    if args.sinks and max(args.sinks) >= args.cache:
        raise UserError(f"--sinks {max(args.sinks)} leaves no window in a --cache of {args.cache}.")
    if args.dtype != "auto":
        args.vllm_flags = ["--dtype", args.dtype, *args.vllm_flags]
    if args.chat:
        _run_chat_recall(args)
    elif args.recall:
        _run_recall(args)
    elif args.text:
        _run_perplexity(args)
    else:
        raise UserError("eval needs --text FILE or --recall.")


def _refuse_flags(args: argparse.Namespace, names: tuple[str, ...], mode: str, is_on: bool) -> None:
    for name in names:
        if getattr(args, name) is not None:
            raise UserError(
                f"--{name.replace('_', '-')} {'has no effect with' if is_on else 'needs'} {mode}."
            )


def _run_perplexity(args: argparse.Namespace) -> None:
    from vllm_sink.tools.eval import perplexity_report, schedule, sweep, sweep_report

    runs = schedule.measure(args)
    comparison = runs.comparison
    max_loss = DEFAULT_MAX_LOSS if args.max_loss is None else args.max_loss
    windows = sweep.judge(args.model, args.vllm_flags, runs.chosen, runs.by_window, runs.full, max_loss)
    if args.json:
        print_json(asdict(comparison) | asdict(windows))
    else:
        perplexity_report.print_tables(comparison)
        sweep_report.print_windows(windows)
    perplexity_report.draw(comparison, windows, args.plot or Path("perplexity.png"))
    if not args.json:
        sweep_report.print_recommendation(windows)


def _run_recall(args: argparse.Namespace) -> None:
    from vllm_sink.tools.eval import recall, recall_report

    result = recall.measure(args)
    if args.json:
        print_json(asdict(result))
    else:
        recall_report.print_tables(result)
    recall_report.draw(result, args.plot or Path("recall.png"))


def _run_chat_recall(args: argparse.Namespace) -> None:
    from vllm_sink.tools.eval import chat_recall

    result = chat_recall.measure(args)
    if args.json:
        print_json(asdict(result))
    else:
        chat_recall.print_tables(result)

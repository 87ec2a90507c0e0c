"""Show where a model's attention goes: its sinks, the heads that need them, the layers that look far back.

The model runs on Transformers with full attention, so this describes the model rather than a policy.
"""

import argparse
from dataclasses import asdict
from pathlib import Path

from vllm_sink.tools import arguments
from vllm_sink.tools.arguments import positive
from vllm_sink.tools.importing import lasting_imports
from vllm_sink.tools.loading import quiet_libraries
from vllm_sink.tools.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    arguments.add_text(parser, "the text to read", required=True)
    options = {
        "--max-tokens": (1024, "read the text's first N tokens"),
        "--sinks": (4, "how many first tokens count as sinks"),
        "--top": (8, "rows in each ranking"),
    }
    for flag, (default, meaning) in options.items():
        parser.add_argument(
            flag, type=positive, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )
    parser.add_argument(
        "--window",
        type=positive,
        metavar="N",
        help="attention beyond the last N tokens counts as far (default: a quarter of the tokens)",
    )
    arguments.add_dtype(parser)
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own Python code")
    arguments.add_json(parser)
    arguments.add_plot(parser, "attention.png")


def run(args: argparse.Namespace) -> None:
    from vllm_sink.tools.text import read_pieces

    pieces = read_pieces(args.text, args.encoding)
    quiet_libraries()
    with lasting_imports():
        from vllm_sink.tools.inspect import attention, report

    result = attention.measure(args, pieces)
    if args.json:
        print_json(asdict(result))
    else:
        report.print_tables(result)
    report.draw(result, args.plot or Path("attention.png"))

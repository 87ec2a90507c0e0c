"""Arguments that several commands share."""

import argparse
import re
from pathlib import Path

from vllm_sink.tools.output import NO_MATPLOTLIB, can_draw


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(text)


def positive(text: str) -> int:
    if not count(text):
        raise argparse.ArgumentTypeError("expected at least 1")
    return int(text)


def percentage(text: str) -> float:
    """The sign is required, because 0.5 could mean a half or half a percent."""
    if not re.fullmatch(r"\d*\.?\d+ ?%", text):
        raise argparse.ArgumentTypeError(f"expected a percentage such as 5%, not {text!r}")
    return float(text[:-1]) / 100


def picture_path(text: str) -> Path:
    """Checked now, so that a long measurement is not lost to a typing error."""
    path = Path(text)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text} must end in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {path.parent}")
    if not can_draw():
        raise argparse.ArgumentTypeError(NO_MATPLOTLIB)
    return path


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face model name or a local folder")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON instead of tables")


def add_plot(parser: argparse.ArgumentParser, default: str) -> None:
    """`default` only describes, in the help, where the command draws if `args.plot` is None."""
    parser.add_argument(
        "--plot", type=picture_path, metavar="FILE", help=f"where to save the picture (default: {default})"
    )


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(vllm_flags=[])
    parser.epilog = "Flags after -- go to vLLM, as in: -- --tensor-parallel-size 2"


def add_text(parser: argparse.ArgumentParser, help: str, required: bool) -> None:
    parser.add_argument("--text", type=Path, metavar="FILE", required=required, help=help)
    add_encoding(parser)


def add_encoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--encoding", metavar="NAME", help="the file's encoding, if it is not Unicode; as in cp1252"
    )


def add_windows(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--windows", type=positive, nargs="+", metavar="W", help=f"the windows to try (default: {default})"
    )


def add_dtype(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype",
        choices=("auto", "bfloat16", "float16", "float32"),
        default="auto",
        help="the type of weights and activations (default: auto)",
    )


def sink_flags(sink_tokens: int, window: int) -> list[str]:
    return ["--kv-policy", "sink", "--kv-sink-tokens", str(sink_tokens), "--kv-window", str(window)]

"""Watch a real server stream text or video through its window, in constant memory.

Starts `vllm serve --kv-policy sink` on a small model, on a GPU or else in CPU mode. It continues a story for
several windows, or answers a question about each frame of a video, and the server's own metrics are shown.
"""

import argparse
from pathlib import Path

from vllm_sink.tools import arguments
from vllm_sink.tools.demo import story, video
from vllm_sink.tools.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help=f"default: {story.MODEL}, or for a video {video.MODEL}")
    stream = parser.add_mutually_exclusive_group()
    stream.add_argument(
        "--tokens",
        type=arguments.positive,
        metavar="N",
        help=f"tokens to write (default: {story.GPU_TOKENS} on a GPU, else {story.CPU_TOKENS})",
    )
    stream.add_argument("--video", type=Path, metavar="FILE", help="watch it, or a folder of pictures")
    parser.add_argument("--question", metavar="TEXT", help="what to ask about each frame")
    arguments.add_vllm_flags(parser)


def run(args: argparse.Namespace) -> None:
    if args.question and not args.video:
        raise UserError("--question needs --video.")
    (video if args.video else story).run(args)

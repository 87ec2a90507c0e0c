"""Ask one question of each frame of a video, or of a folder of pictures, and print the answers as they come.

A server with `--kv-session-store` is sent only the new frame. Any other gets the earlier ones again.
"""

import argparse
import base64
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import openai
from openai.types.responses import Response

INSTRUCTIONS = "You are watching a video, one frame at a time. Answer briefly, about the newest frame."
QUESTION = "What does this frame show?"
# In pixels. A model spends tokens by area.
LONGEST_SIDE = 512
# Without a store, the history starts anew after this many frames.
MAX_RESENT_FRAMES = 512

# Its time or file name, and its pixels.
Frame = tuple[str, np.ndarray]


def frames_of(path: Path, seconds: float) -> Iterator[Frame]:
    """A folder's pictures in the order of their numbers, or a video's frames this far apart."""
    frames = _pictures(path) if path.is_dir() else _video_frames(path, seconds)
    if (first := next(frames, None)) is None:
        raise OSError(f"{path} is not a video or a folder of pictures that OpenCV can read.")
    yield first
    yield from frames


def _pictures(folder: Path) -> Iterator[Frame]:
    for file in sorted(
        folder.iterdir(), key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), file.name)
    ):
        if cv2.haveImageReader(str(file)) and (pixels := cv2.imread(str(file))) is not None:
            yield file.name, pixels


def _video_frames(path: Path, seconds: float) -> Iterator[Frame]:
    # As an absolute path, a name cannot pass for a URL.
    video, due = cv2.VideoCapture(str(path.resolve(strict=True)), cv2.CAP_FFMPEG), 0.0
    while video.grab():
        if (time := round(video.get(cv2.CAP_PROP_POS_MSEC) / 1000, 3)) >= due - 1e-6:
            due = max(due + seconds, time)
            yield f"{time:.1f} s", video.retrieve()[1]


def data_url(pixels: np.ndarray) -> str:
    height, width = pixels.shape[:2]
    if (scale := LONGEST_SIDE / max(height, width)) < 1:
        size = max(round(width * scale), 1), max(round(height * scale), 1)
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    return "data:image/jpeg;base64," + base64.b64encode(cv2.imencode(".jpg", pixels)[1].tobytes()).decode()


def watch(
    client: openai.OpenAI, frames: Iterable[Frame], question: str, **request_options: Any
) -> Iterator[tuple[str, Response]]:
    model = client.models.list().data[0].id
    previous_id, unstored = None, list[Any]()
    for name, pixels in frames:
        image = {"type": "input_image", "image_url": data_url(pixels), "detail": "auto"}
        unstored.append({"role": "user", "content": [image, {"type": "input_text", "text": question}]})
        response = client.responses.create(
            model=model,
            instructions=INSTRUCTIONS,
            previous_response_id=previous_id,
            input=unstored,
            # Old frames are meant to go out of view, the first one too.
            truncation="auto",
            extra_body={"vllm_xargs": {"kv_pin": "system"}},
            **request_options,
        )
        yield name, response
        if getattr(response, "store", False):
            previous_id, unstored = response.id, []
            continue
        unstored.append({"role": "assistant", "content": response.output_text})
        if len(unstored) > 2 * MAX_RESENT_FRAMES:
            # Seldom and much, since the next turn is cold.
            del unstored[:-2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="a video file, or a folder of pictures")
    parser.add_argument("question", nargs="?", default=QUESTION)
    parser.add_argument("--every", type=float, default=1.0, metavar="SECONDS", help="of a video; default: 1")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--api-key", default="unused")
    parser.add_argument("--max-tokens", type=int, default=32)
    args = parser.parse_args()
    client, frames = openai.OpenAI(base_url=args.url, api_key=args.api_key), frames_of(args.path, args.every)
    try:
        for name, response in watch(client, frames, args.question, max_output_tokens=args.max_tokens):
            print(f"{name}: {response.output_text.strip()}", flush=True)
    except (OSError, openai.APIError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()

"""The recipe and the demo that watch a video."""

import re
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from media.watching import WINDOW, counting, serve_watcher
from vllm_sink.tools.demo import video as demo
from vllm_sink.tools.demo.serving import BLOCK_SIZE, SINK_TOKENS
from vllm_sink.tools.demo.watch_video import frames_of, watch

RECIPE = Path(__file__).parents[2] / "docs" / "recipes" / "watch_video.py"
# As OpenCV orders the channels.
COLOURS = {"red": (0, 0, 255), "green": (0, 180, 0), "blue": (255, 0, 0), "yellow": (0, 255, 255)}


def circle(colour, number, side=128):
    """Its place follows its number."""
    pixels = np.full((side, side, 3), 255, np.uint8)
    return cv2.circle(
        pixels, (side // 2 + number % 9, side // 2 + number // 9), side // 3, COLOURS[colour], -1
    )


def film(path, colours, frames_a_second=4):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), frames_a_second, (128, 128))
    for number, colour in enumerate(colours):
        for _ in range(frames_a_second):
            writer.write(circle(colour, number))
    writer.release()
    return path


def run_recipe(server, *arguments):
    command = [sys.executable, RECIPE, *arguments, "--url", f"{server.url}/v1", "--max-tokens", "2"]
    return subprocess.run(command, capture_output=True, text=True, errors="replace")


def test_a_video_is_answered_second_by_second(server, tmp_path):
    with counting(server) as counts:
        done = run_recipe(server, film(tmp_path / "a clip.mp4", [*COLOURS] * 2), "So?")
    assert re.findall(r"^(\d)\.0 s: ", done.stdout, re.M) == list("01234567"), done.stderr
    assert counts[0] == 8


def test_a_folders_pictures_come_in_the_order_of_their_numbers(tmp_path):
    for name in ("frame10.png", "frame9.JPG", "frame100.webp"):
        cv2.imwrite(str(tmp_path / name), circle("red", 0))
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    assert [name for name, _ in frames_of(tmp_path, 1)] == ["frame9.JPG", "frame10.png", "frame100.webp"]


@pytest.mark.parametrize("name", ["notes.txt", "missing.mp4", ""])
def test_what_is_no_video_is_named(tmp_path, name):
    (tmp_path / "notes.txt").write_text("Hello")
    with pytest.raises(OSError, match=re.escape(str(tmp_path / name))):
        next(frames_of(tmp_path / name, 1))


@pytest.mark.slow
def test_without_a_store_the_frames_are_sent_again():
    frames = [(str(number), circle("red", number)) for number in range(12)]
    with serve_watcher() as server, counting(server) as counts:
        *_, (_, last) = watch(server.client, frames, "So?", max_output_tokens=2)
    assert counts == [12, 12]
    assert last.usage.kv_evicted_tokens > 4 * WINDOW


@pytest.mark.slow
def test_smolvlm_names_the_newest_colour_twenty_caches_into_a_stream(tmp_path):
    colours, num_new = np.random.default_rng(0).choice(list(COLOURS), 68), 4
    for number, colour in enumerate(colours):
        # Pictures that repeat spare the encoder, which takes seconds for each.
        place = number if number >= len(colours) - num_new else 0
        cv2.imwrite(str(tmp_path / f"{number}.png"), circle(colour, place))
    command = [sys.executable, "-m", "vllm_sink.tools", "demo", "--video", tmp_path]
    command += ["--question", "What colour is the circle?"]
    done = subprocess.run(command, capture_output=True, text=True)
    rows = re.findall(r"evicted +([\d,]+) +most blocks +(\d+) +(.*)", done.stdout)
    assert len(rows) == len(colours), done.stderr
    evicted, blocks, answers = zip(*rows, strict=True)
    cache = SINK_TOKENS + demo.WINDOW
    assert int(evicted[-num_new].replace(",", "")) > 20 * cache
    # So small a model now and then repeats its last answer, as it does in the oracle.
    are_right = [colour in answer.lower() for colour, answer in zip(colours, answers, strict=True)]
    assert all(are_right[-num_new:]) and sum(are_right) > 0.9 * len(colours), done.stdout
    assert cache // BLOCK_SIZE <= int(blocks[20]) <= int(blocks[-1]) < 2 * cache // BLOCK_SIZE

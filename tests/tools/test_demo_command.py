import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
from commands import write_story
from support.tiny import tiny_model

from vllm_sink.tools.demo.story import BLOCK_SIZE, OPENING, SINK_TOKENS, WINDOW

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 600


@contextmanager
def started(*argv):
    command = [sys.executable, "-u", "-m", "vllm_sink.tools", *map(str, argv)]
    # A test runner in the background would pass on an ignored SIGINT.
    options = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), "text": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def tree_after(process, words):
    assert any(words in line for line in process.stdout)
    return psutil.Process(process.pid).children(recursive=True)


def survivors(processes, seconds):
    _, alive = psutil.wait_procs(processes, seconds)
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def test_the_demo_shows_flat_memory_and_cleans_up():
    with started("demo", "--model", tiny_model(), "--tokens", 200) as demo:
        tree = tree_after(demo, "tokens seen")
        printed = demo.stdout.read()
        assert demo.wait(TIMEOUT_SECONDS) == 0, printed
    assert len(tree) >= 2
    assert not survivors(tree, 1)
    summary = re.search(r"(\d+) tokens went through.*at most (\d+) blocks and recycled (\d+)", printed)
    seen, held, recycled = map(int, summary.groups())
    cache_blocks = (SINK_TOKENS + WINDOW) // BLOCK_SIZE
    assert seen == len(OPENING) + 200
    assert cache_blocks <= held <= cache_blocks + 2
    assert recycled == pytest.approx(seen / BLOCK_SIZE - cache_blocks, abs=1.5)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_an_interrupted_demo_leaves_no_process(number):
    with started("demo", "--model", tiny_model(), "--tokens", 100_000) as demo:
        tree = tree_after(demo, "tokens seen")
        demo.send_signal(number)
        assert "Traceback" not in demo.stdout.read()
        assert demo.wait(TIMEOUT_SECONDS) == 128 + number
    assert len(tree) >= 2
    assert not survivors(tree, 1)


def test_a_server_that_cannot_start_gives_its_cause():
    with started("demo", "--model", tiny_model(max_position_embeddings=64)) as demo:
        last_line = demo.stdout.read().splitlines()[-1]
        assert demo.wait(TIMEOUT_SECONDS) == 1
    assert last_line.startswith(
        "vllm-sink: vllm serve did not start: --kv-sink-tokens 16 plus --kv-window 112"
    )


def test_a_killed_evaluation_leaves_no_engine(tmp_path):
    story = write_story(tmp_path)
    story.write_bytes(story.read_bytes() * 100)
    with started("eval", tiny_model(), "--text", story, "--cache", 32) as evaluation:
        assert any("plain window" in line for line in evaluation.stdout)
        while not (tree := psutil.Process(evaluation.pid).children(recursive=True)):
            with pytest.raises(subprocess.TimeoutExpired):
                evaluation.wait(0.2)
        evaluation.kill()
    assert not survivors(tree, 30)

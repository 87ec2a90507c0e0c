"""How often the view holds all the evidence for a question of LoCoMo, with recall off and on."""

import argparse
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

from vllm_sink.cpu_mode import CPU_MODE_VARIABLE
from vllm_sink.tools import cli
from vllm_sink.tools.arguments import positive
from vllm_sink.tools.output import print_json, progress_bars
from vllm_sink.tools.server import Server, serve

# Only its tokenizer and template count, so it gets one small layer of random weights.
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = (
    "--load-format=dummy",
    "--hf-overrides",
    json.dumps({"num_hidden_layers": 1, "intermediate_size": 64}),
)

Question = tuple[list[dict[str, str]], set[int]]


def questions(sample: dict[str, Any]) -> Iterator[Question]:
    """Each with the indices of its evidence. Those with no evidence, or with unknown ids, are left out."""
    chat = sample["conversation"]
    turns = [turn for name, session in chat.items() if re.fullmatch(r"session_\d+", name) for turn in session]
    places = {turn["dia_id"]: index for index, turn in enumerate(turns)}
    messages = [
        {
            "role": "user" if turn["speaker"] == chat["speaker_a"] else "assistant",
            "content": f"{turn['speaker']}: {turn['text']}",
        }
        for turn in turns
    ]
    closing = [{"role": "assistant", "content": "Bye."}] if messages[-1]["role"] == "user" else []
    for item in sample["qa"]:
        if item["evidence"] and all(name in places for name in item["evidence"]):
            asked = {"role": "user", "content": item["question"]}
            yield [*messages, *closing, asked], {places[name] for name in item["evidence"]}


def has_evidence(server: Server, question: Question, recall_tokens: int) -> bool:
    messages, evidence = question
    body = {"messages": messages, "max_tokens": 1, "vllm_xargs": {"kv_recall_tokens": recall_tokens}}
    usage = server.client.post("/v1/chat/completions", json=body).raise_for_status().json()["usage"]
    recalled = usage.get("kv_recalled_messages", ())
    return all(index >= usage["kv_first_visible_message"] or index in recalled for index in evidence)


def run(args: argparse.Namespace) -> None:
    os.environ[CPU_MODE_VARIABLE] = "1"
    asked = [question for sample in json.loads(args.file.read_bytes()) for question in questions(sample)]
    # With no opening pinned, the index and the recalled messages tell all that is in view.
    flags = ("--kv-policy=sink", f"--kv-window={args.window}", "--kv-pin=system", *SMALL)
    with serve(MODEL, *flags) as server, progress_bars() as bars:
        shares = {
            name: mean(has_evidence(server, each, tokens) for each in bars.track(asked, description=name))
            for name, tokens in (("window", 0), ("recall", args.recall_tokens))
        }
    print_json({"questions": len(asked), **shares})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.locomo", description=__doc__)
    parser.add_argument("file", type=Path, help="locomo10.json")
    parser.add_argument("--window", type=positive, default=4096)
    parser.add_argument("--recall-tokens", type=positive, default=1024)
    parser.set_defaults(run=run)
    sys.exit(cli.run(parser.parse_args()))

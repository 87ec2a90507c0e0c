"""The child process of a rehearsal: starts vLLM on the null device, and serves the workload."""

import argparse
import os
from pathlib import Path

from vllm import AsyncEngineArgs, EngineArgs, LLMEngine, SamplingParams
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from null_device import compilers, device, landmarks, stand_ins, workload

NEW_TOKENS = 4


def start(vllm_flags):
    """An engine in this process, with the defaults of `vllm serve`."""
    # Only the asynchronous variant loads the plugins that add flags.
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    arguments = EngineArgs.from_cli_args(parser.parse_args(vllm_flags))
    return LLMEngine.from_engine_args(arguments, UsageContext.OPENAI_API_SERVER)


def make_prompt(engine, case, length, family):
    token_ids = workload.prompt(case, length)
    if not case.images:
        return {"prompt_token_ids": token_ids}
    from support.media_models import FAMILIES, image

    item = engine.get_tokenizer().encode(FAMILIES[family].marks["image"] + "And then? ")
    # The tokenizer's marks are among the higher ids.
    token_ids = [10 + token % 200 for token in token_ids] + item * case.images
    images = [image((case.conversation, number)) for number in range(case.images)]
    return {"prompt_token_ids": token_ids, "multi_modal_data": {"image": images}}


def serve(engine, name, case, family):
    """All requests go on until each has a few new tokens, so that the whole batch decodes together."""
    device.write(f"case {name}")
    params = SamplingParams(
        max_tokens=None,
        ignore_eos=True,
        detokenize=False,
        frequency_penalty=case.penalty,
        extra_args=None if case.pin is None else {"kv_sink_tokens": case.pin},
    )
    lengths = {f"{name} {index}": length for index, length in enumerate(case.lengths)}
    for request_id, length in lengths.items():
        engine.add_request(request_id, make_prompt(engine, case, length, family), params)
    waiting = set(lengths)
    while waiting:
        waiting -= {out.request_id for out in engine.step() if len(out.outputs[0].token_ids) >= NEW_TOKENS}
    engine.abort_request(list(lengths))


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--trace", type=Path, required=True)
    parser.add_argument("--machine-code", action="store_true")
    parser.add_argument("--media")
    args, vllm_flags = parser.parse_known_args()
    stand_ins.install()
    compilers.install(args.machine_code)
    landmarks.install()

    engine = start(vllm_flags)
    device.start_trace(args.trace)
    device.write(f"pinned {device.pinned_bytes()}")
    for layer in landmarks.attention_layers(engine.vllm_config):
        device.write(f"backend {layer.attn_backend.get_name()}")
    has_policy = "kv_policy" in engine.vllm_config.additional_config
    for name, case in workload.cases(args.media).items():
        serve(engine, name, case if has_policy else case.for_stock(), args.media)
    # Shutting down would add to the trace.
    os._exit(0)


if __name__ == "__main__":
    main()

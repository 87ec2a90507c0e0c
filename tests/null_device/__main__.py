"""Rehearse a set-up on the null device, with the policy and without, and compare their decode steps."""

import argparse
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

# Python was given this folder. Its modules are imported as a package, as pytest does.
sys.path.pop(0)
sys.path.insert(0, str(Path(__file__).parents[1]))

from null_device.comparison import compare_decode_steps
from null_device.gpus import GPUS
from null_device.rehearsal import RehearsalFailed, rehearse_policy, rehearse_stock, run_module
from null_device.setups import SETUPS


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python tests/null_device",
        description=__doc__,
        epilog="Other flags go to vLLM.",
        allow_abbrev=False,
    )
    parser.add_argument("setup", choices=SETUPS, metavar="SETUP", help=", ".join(SETUPS))
    parser.add_argument("--gpu", choices=GPUS, help="in place of the set-up's own")
    parser.add_argument("--policy-only", action="store_true", help="leave out stock vLLM and the comparison")
    parser.add_argument("--machine-code", action="store_true", help="compile the policy's run to the end")
    parser.add_argument("--module", help="run this Python module on the set-up's GPU, and no engine")
    return parser.parse_known_args()


def print_findings(trace):
    print(f"Backend {', '.join(sorted(trace.backends))}; {trace.pinned_bytes / 2**20:,.0f} MiB pinned.")
    print(f"{len(trace.events('replay'))} replays of a layer's attention were checked.")
    for word in ("mismatch", "compile", "sync"):
        for details, count in Counter(details for _, details in trace.events(word)).items():
            print(f"{word} {count} x {details[:160]}")


def print_comparison(stock, policy):
    print(f"\n{'Decode step':36}{'kernel':8}{'stock grid':16}{'policy grid':16}launches added a layer")
    for step in compare_decode_steps(stock, policy):
        print(*dict.fromkeys(f"{step.case:36}{describe(layer)}" for layer in step.layers), sep="\n")


def describe(layer):
    ours, theirs = layer.policy_kernel, layer.stock_kernel
    kernel = "same" if ours.kernel == theirs.kernel else "OTHER"
    return f"{kernel:8}{theirs.grid!s:16}{ours.grid!s:16}{layer.added_launches}"


def main():
    args, flags = parse_arguments()
    setup = replace(SETUPS[args.setup], gpu=args.gpu or SETUPS[args.setup].gpu)
    if args.module:
        sys.exit(run_module(args.module, setup.gpu))
    policy = rehearse_policy("by-hand", setup, *flags, machine_code=args.machine_code)
    print(f"The log and the trace are in {policy.trace_path.parent}.")
    print_findings(policy.trace)
    if not args.policy_only:
        print_comparison(rehearse_stock("by-hand", setup, *flags).trace, policy.trace)


try:
    main()
except RehearsalFailed as failure:
    sys.exit(str(failure))

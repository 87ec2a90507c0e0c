"""Compares the installed vLLM with the record, and decides what may run on it."""

import functools
import logging
import re
from pathlib import Path

import vllm

from vllm_sink.compat.record import Difference, Record
from vllm_sink.compat.source import SourceTree
from vllm_sink.cpu_mode import is_cpu_mode
from vllm_sink.policy import PolicyError

# Under vLLM's logger, to take its handlers and level.
logger = logging.getLogger("vllm.sink")

MAX_NAMED = 5


def check_vllm() -> None:
    """Call when the policy is asked for."""
    if refusal := find_refusal():
        raise PolicyError(refusal)
    _warn_of_skipped_patches()


def find_refusal() -> str | None:
    record = Record.load()
    way_out = f"Install 'vllm=={record.vllm_version}', or drop --kv-policy sink."
    series = record.vllm_version.rpartition(".")[0]
    # A nightly is numbered as a pre-release of the last series, but holds the code of the next.
    if not re.fullmatch(re.escape(series) + r"\.\d+(\.post\d+)?(\+.+)?", vllm.__version__):
        return f"vllm-sink needs a release of vLLM {series}, and this is vLLM {vllm.__version__}. {way_out}"
    needed = [
        found for user, changes in _differences().items() if user not in record.optional for found in changes
    ]
    if needed:
        return f"vllm-sink relies on code that differs in vLLM {vllm.__version__}: {_name(needed)}. {way_out}"
    return None


def is_skipped(module: str) -> bool:
    return module in Record.load().optional and module in _differences()


@functools.cache
def _differences() -> dict[str, list[Difference]]:
    """By the module of this package that they affect."""
    by_user: dict[str, list[Difference]] = {}
    for difference in Record.load().differences(SourceTree(Path(vllm.__file__).parents[1])):
        for user in difference.entry.users:
            if is_cpu_mode() or not user.startswith("cpu."):
                by_user.setdefault(user, []).append(difference)
    return by_user


@functools.cache
def _warn_of_skipped_patches() -> None:
    for module in filter(is_skipped, _differences()):
        logger.warning(
            "vllm-sink skips its optional patch %s, because this vLLM differs in %s. Answers are the same.",
            module,
            _name(_differences()[module]),
        )


def _name(differences: list[Difference]) -> str:
    names = list(dict.fromkeys(map(str, differences)))
    more = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return ", ".join(names[:MAX_NAMED]) + more

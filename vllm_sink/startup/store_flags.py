"""The flags of the chat store. They stay out of `additional_config`, which vLLM logs and hashes."""

import argparse
import os
from dataclasses import dataclass
from typing import Any, Self

from pydantic import SecretStr

from vllm_sink.policy import SETTINGS_KEY, PolicyError

# Not VLLM_*: vLLM copies those variables to its workers, and prints them in reports.
URL_VARIABLE = "KV_SESSION_STORE"
DEFAULT_DAYS = 30
MAX_DAYS = 36500


@dataclass(frozen=True)
class StoreSettings:
    url: SecretStr
    days: float

    @classmethod
    def of(cls, args: argparse.Namespace) -> Self | None:
        """None for a server without a store."""
        url = getattr(args, "kv_session_store", None) or SecretStr(os.environ.get(URL_VARIABLE, ""))
        return cls(url, getattr(args, "kv_session_days", DEFAULT_DAYS)) if url else None


def days(text: str) -> float:
    if not 0 < (number := float(text)) <= MAX_DAYS:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most {MAX_DAYS}")
    return number


def add_to(group: Any) -> None:
    """With suppressed defaults, they are also missing from vLLM's log of the arguments that were given."""
    group.add_argument(
        "--kv-session-store",
        default=argparse.SUPPRESS,
        type=SecretStr,
        metavar="URL",
        help="Store the chats of the Responses API in sqlite:///PATH or postgresql://..., for "
        f"previous_response_id and conversations. Default: ${URL_VARIABLE}, or else nothing is stored.",
    )
    group.add_argument(
        "--kv-session-days",
        default=argparse.SUPPRESS,
        type=days,
        metavar="DAYS",
        help=f"A stored chat is deleted this long after its last change. Default: {DEFAULT_DAYS}.",
    )


def check(args: argparse.Namespace) -> None:
    if "kv_session_store" in args:
        policy = args.additional_config.get(SETTINGS_KEY)
        if not isinstance(policy, dict) or policy.get("name") != "sink":
            raise PolicyError("--kv-session-store needs --kv-policy sink.")
    if "kv_session_days" in args and StoreSettings.of(args) is None:
        raise PolicyError("--kv-session-days needs --kv-session-store.")

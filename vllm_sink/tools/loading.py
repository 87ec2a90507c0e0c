"""Loading a model's files, with one clear line where that fails."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm_sink.policy import PolicyError
from vllm_sink.tools.errors import UserError


def quiet_libraries() -> None:
    """Call before they are imported: their logs would bury the progress bars and repeat our errors."""
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore", FutureWarning)


@contextmanager
def loading(model: str) -> Iterator[None]:
    try:
        yield
    except PolicyError:
        raise
    except (OSError, ValueError) as error:
        # vLLM's configs are pydantic models, which wrap the message in a report.
        message = error.errors()[0]["msg"] if hasattr(error, "errors") else str(error)
        cause = message.removeprefix("Value error, ").strip().partition("\n")[0]
        raise UserError(f"Cannot load the model {model}: {cause}") from error


def load_tokenizer(name: str, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """A tokenizer that reads a control token's name in the user's text as ordinary text."""
    from transformers import AutoTokenizer

    with loading(name):
        tokenizer = AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code
        )
    tokenizer.split_special_tokens = True
    return tokenizer

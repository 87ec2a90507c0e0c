"""Logprobs from the paper's own code. tests/golden/README.md says how they were made."""

import json
from pathlib import Path


def load_golden(name):
    return json.loads((Path(__file__).parents[1] / "golden" / f"{name}.json").read_text())

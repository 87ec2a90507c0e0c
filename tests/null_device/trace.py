"""Reads a trace: what the null device was asked to do after start-up, by case and by step.

Each line is a word and its details. docs/null-device.md lists the words.
"""

import math
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Launch:
    kernel: str
    grid: tuple[int, ...]

    @property
    def thread_blocks(self):
        return math.prod(self.grid)


@dataclass
class Attention:
    """One call of a layer's attention. A draft model's layers are called several times in a step."""

    layer: str
    launches: list[Launch] = field(default_factory=list)
    end: int = 0
    """How many launches the step had made when the call returned."""


@dataclass
class Step:
    requests: int
    longest_query: int
    launches: list[Launch] = field(default_factory=list)
    attention: list[Attention] = field(default_factory=list)
    events: dict[str, list[str]] = field(default_factory=dict)
    """The details of all other lines, by their word."""


@dataclass
class Trace:
    pinned_bytes: int = 0
    backends: set[str] = field(default_factory=set)
    cases: dict[str, list[Step]] = field(default_factory=dict)

    @property
    def steps(self):
        return [step for steps in self.cases.values() for step in steps]

    def events(self, word, case=None):
        """The name of the case and the details, for each line that begins with `word`."""
        return [
            (name, details)
            for name, steps in self.cases.items()
            for step in steps
            for details in step.events.get(word, [])
            if case in (None, name)
        ]

    def decode_step(self, case):
        """The case's last step with any requests. By then all have finished their prompts."""
        return [step for step in self.cases[case] if step.requests][-1]


def read_trace(path):
    trace, steps, attention = Trace(), [], None
    for line in path.read_text().splitlines():
        word, _, details = line.partition(" ")
        match word:
            case "pinned":
                trace.pinned_bytes = int(details)
            case "backend":
                trace.backends.add(details)
            case "case":
                # An empty step holds whatever happens while the requests arrive.
                steps = trace.cases[details] = [Step(0, 0)]
            case "step":
                steps.append(Step(*map(int, details.split())))
            case "attention":
                attention = Attention(details)
                steps[-1].attention.append(attention)
            case "end":
                attention.end, attention = len(steps[-1].launches), None
            case "launch":
                grid, _, kernel = details.partition(" ")
                launch = Launch(kernel, tuple(map(int, grid.split(","))))
                steps[-1].launches.append(launch)
                if attention is not None:
                    attention.launches.append(launch)
            case _:
                steps[-1].events.setdefault(word, []).append(details)
    return trace

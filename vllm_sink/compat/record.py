"""The record of the vLLM code that the plugin relies on, and how another vLLM differs from it."""

import functools
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from vllm_sink.compat.source import ABSENT, PRESENT, SourceTree

PATH = Path(__file__).with_name("record.toml")


@dataclass(frozen=True, order=True)
class Entry:
    target: str
    digest: str
    """`PRESENT` for a name that is only imported. `ABSENT` for one that a class must go on inheriting."""
    users: tuple[str, ...]
    """The modules of this package that rely on it."""

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]


@dataclass(frozen=True)
class Difference:
    entry: Entry
    kind: str

    def __str__(self) -> str:
        return f"{self.entry.target} ({self.kind})"


@dataclass(frozen=True)
class Record:
    vllm_version: str
    optional: list[str]
    """The patches that right answers do not need."""
    file_digests: dict[str, str]
    entries: list[Entry]

    @classmethod
    @functools.cache
    def load(cls) -> Self:
        tables = tomllib.loads(PATH.read_text())
        version, optional = tables.pop("version"), tables.pop("optional")
        file_digests = {module: table.pop("-") for module, table in tables.items()}
        entries = [
            Entry(f"{module}:{name}", line.split()[0], tuple(line.split()[1:]))
            for module, table in tables.items()
            for name, line in table.items()
        ]
        return cls(version, optional, file_digests, sorted(entries))

    def differences(self, source: SourceTree) -> list[Difference]:
        # Parsing every file would take seconds, and most are as recorded.
        edited = {name for name, digest in self.file_digests.items() if source.file_digest(name) != digest}
        kinds = ((entry, _compare(entry, source)) for entry in self.entries if entry.module in edited)
        return [Difference(entry, kind) for entry, kind in kinds if kind]


def _compare(entry: Entry, source: SourceTree) -> str | None:
    found = source.digest(entry.target)
    if found == entry.digest or (entry.digest == PRESENT and found != ABSENT):
        return None
    return "gone" if found == ABSENT else "added" if entry.digest == ABSENT else "changed"
